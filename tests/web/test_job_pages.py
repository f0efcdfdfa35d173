"""What the pages and the API say about a job, and about a task's run-time schedules."""

from onbeat.triggers import Every
from tests.web.support import API, refused


def test_an_empty_name_makes_no_job(shop, operator):
    body = {"table": {"every": "1h", "command": "true"}, "create": True}
    for name in ("", "  "):
        refused(operator.put(f"{API}/stored-jobs/-", params={"name": name}, json=body), 400)
    assert shop.admin.stored_jobs() == {}


def test_a_paused_jobs_pages_show_the_windows_that_have_passed(shop, operator):
    shop.advance("61s")
    shop.admin.pause("sync")
    shop.advance("3m")
    assert "with the 2 after it, was skipped" in operator.get("/job?name=sync").text
    assert "3 windows" in operator.get("/jobs").text
    shop.admin.resume("sync")
    shop.advance("2s")
    for path in ("/job?name=sync", "/jobs"):
        assert "3 windows, the last at" in (text := operator.get(path).text)
        assert "the last at 2030-" not in text


def test_a_viewer_gets_no_key_of_a_schedule(shop, operator, viewer):
    shop.charge.schedule(Every("1h"), key="secret-1", args=[1])
    shop.charge.schedule(Every("1h"), key="secret-2", args=[2])
    for action in ("pause", "resume", "pause"):
        assert operator.write(f"jobs/charge/schedules/{action}", key="secret-1")["changed"]
    operator.write("jobs/charge/schedules", method="DELETE", key="secret-2")
    assert operator.audit()[-1] == ("unschedule", "charge", "secret-2")
    for path in ("/schedules?name=charge", "/job?name=charge", "/audit", f"{API}/changes"):
        assert "secret-1" in operator.get(path).text
        assert "secret-" not in viewer.get(path).raise_for_status().text
    (schedule,) = viewer.items("jobs/charge/schedules")
    assert (schedule["key"], schedule["version"], schedule["paused"]) == ("", "", True)
    for path in ("/schedules?name=charge&prefix=s", f"{API}/jobs/charge/schedules?prefix=s"):
        assert viewer.get(path).status_code == 403


def test_no_link_leads_to_a_job_that_does_not_exist(shop, cluster, operator):
    shop.admin.put_job("first", {"after": ["ghost", "sync"], "command": "true"})
    shop.admin.put_job("second", {"after": "first", "command": "true"})
    for name in ("first", "second"):
        text = operator.get(f"/job?name={name}").text
        assert "does not exist</span>" in text
        assert ("/job?name=sync" in text, "/job?name=ghost" in text) == (True, False)
    cluster.app().task(name="later")(lambda: None).schedule(Every("1h"), key="a")
    assert "/job?name=later" not in operator.get("/schedules?name=later").raise_for_status().text

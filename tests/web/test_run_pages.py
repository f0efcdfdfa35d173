"""What the pages about runs and the audit log say, without a browser."""

import pytest

from tests.support.waiting import wait_for
from tests.web.support import API, refused
from tests.web.test_pages import crawl


def test_a_viewer_neither_sees_nor_finds_a_key_in_the_audit_log(shop, operator, viewer):
    shop.admin.cancel(shop.admin.enqueue("charge", "[1]", key="ana-4111", delay="1h"))
    assert [each["key"] for each in operator.items("changes", search="4111")] == ["ana-4111"]
    assert [each["key"] for each in viewer.items("changes", search="cancel")] == [None]
    assert viewer.read("changes", search="ana-4111") == viewer.read("changes", search="ana-5222")
    assert "ana-4111" not in viewer.get("/audit").text


def test_an_outdated_version_is_a_conflict(shop, operator):
    run = shop.admin.run(shop.admin.enqueue("charge", "[1]"))
    shop.advance("2s")
    response = operator.delete(f"{API}/runs/{run.id}", params={"version": run.version})
    assert "its state is now failed" in refused(response, 409)


@pytest.mark.slow
def test_no_link_leads_to_a_deleted_job_or_a_discarded_run(shop, cluster, operator):
    app = cluster.app(node_name="b", allow_commands=True)
    shop.admin.discard(shop.failures(1)[0])
    app.every("1s", name="gone")(lambda: 1 / 0)
    node = cluster.start(app)
    shop.advance("3s")
    node.begin_stop()
    shop.advance("20m")
    shop.admin.delete("gone", force=True)
    assert shop.admin.activity().deleted == ["gone"]
    pages = crawl(operator, most=45)
    assert ("/runs?job=gone" in pages, "/job?name=gone" in pages["/"]) == (True, False)


def test_a_finding_about_an_undeclared_task_leads_to_its_queue(shop, cluster, operator):
    cluster.app().task(name="later")(lambda: None).enqueue()
    page = wait_for(
        lambda: "job-orphaned" in (text := operator.get("/").text) and text, "the doctor"
    )
    assert ("/queue?job=later" in page, "/job?name=later" in page) == (True, False)

"""The commands that steer jobs, runs and nodes, and how the listings show what they did."""

from datetime import UTC, datetime

import pytest

from onbeat import Admin, Scheduler, StoreError, current_run
from onbeat.admin import ChangeRecord, ScheduleRecord
from onbeat.triggers import Cron
from tests.support.waiting import wait_for

AWKWARD = "[bold]ann[/nothing] :smile:"
in_memory = pytest.mark.parametrize("any_store_url", ["memory"], indirect=True)


@pytest.fixture
def app(any_store_url, namespace, monkeypatch, declare):
    """Its jobs are in the store, and none is due."""
    monkeypatch.setenv("ONBEAT_STORE", any_store_url)
    monkeypatch.setenv("ONBEAT_NAMESPACE", namespace)
    app = Scheduler(node_name="web-1", timezone="Asia/Tokyo")
    app.cron("0 8 1 1 *", name="report", group="mail")(lambda: None)
    app.task(name="remind", group="mail")(lambda: None)

    @app.job()
    def export():
        current_run().progress(3, 1000)
        current_run().sleep("1h")

    with app.admin:
        declare(app)
        yield app


@pytest.fixture
def node(app):
    with app:
        wait_for(app.admin.nodes, "the node")
        yield
        for run in app.admin.runs(state="running"):
            app.admin.cancel(run.id)


def line_of(result, word):
    (line,) = [line for line in result.out.splitlines() if word in line.split()]
    return " ".join(line.split())


def paused(app):
    return [job.name for job in app.admin.jobs() if job.state == "paused"]


@in_memory
@pytest.mark.parametrize(
    ("what", "names", "note"),
    [
        ("report", ["report"], "; paused by"),
        ("--group mail", ["remind", "report"], "its group was paused by"),
        ("--all", ["export", "remind", "report"], "everything was paused by"),
    ],
)
def test_pause_and_resume(onbeat, app, what, names, note):
    assert onbeat("pause", *what.split(), "--by", AWKWARD).out.startswith("Paused ")
    assert paused(app) == names
    line = line_of(onbeat("jobs"), "report")
    assert line.startswith("report paused mail")
    assert f"{note} {AWKWARD} at 2" in line
    assert "already paused, so nothing changed" in onbeat("pause", *what.split()).out
    result = onbeat("resume", *what.split())
    assert (result.status, result.err, paused(app)) == (0, "", [])
    assert "nothing changed" in onbeat("resume", *what.split()).out


@in_memory
def test_resume_names_the_pause_that_is_left(onbeat, app):
    app.admin.pause("report")
    app.admin.pause(group="mail")
    app.admin.pause(everything=True)
    assert "`onbeat resume --all`" in onbeat("resume", "export").err
    assert "2 jobs are still" in onbeat("resume", "--all").err
    assert "`onbeat resume --group mail`" in onbeat("resume", "remind").err
    assert "`onbeat resume report`" in onbeat("resume", "--group", "mail").err


def test_pausing_an_empty_namespace_gets_a_warning(onbeat):
    assert "has no jobs" in onbeat("pause", "--all", "--store", "memory://").err


@in_memory
def test_override_and_clear(onbeat, app):
    done, schedule, following = onbeat("override", "report", "0 9 1 1 *").out.splitlines()
    assert (done, schedule.endswith("Asia/Tokyo")) == ("Overrode 'report'.", True)
    assert following.endswith("-01-01 09:00:00+09:00")
    assert "nothing changed" in onbeat("override", "report", "0 9 1 1 *").out
    assert "(its code says 0 8 1 1 *)" in line_of(onbeat("jobs"), "report")
    flags = "--dialect", "Quartz", "--timezone", "Europe/Berlin"
    assert "Monday, Europe/Berlin" in onbeat("override", "report", "0 0 8 ? * 2", *flags).out
    app.admin.pause("report")
    result = onbeat("override", "report", "--every", "1h")
    assert ("every hour" in result.out, "is paused" in result.err) == (True, True)
    assert onbeat("override", "report", "--clear").out.startswith("Cleared ")
    assert "overridden" not in onbeat("jobs").out
    assert "nothing changed" in onbeat("override", "report", "--clear").out


@pytest.mark.slow
def test_a_run_is_started_watched_and_cancelled(onbeat, app, node):
    assert "onbeat run-now" in onbeat("runs", "--job", "export").err
    run_id = onbeat("run-now", "export", "--by", "ann").out.removesuffix("\n")
    wait_for(lambda: [run for run in app.admin.runs() if run.done], "its progress")
    line = line_of(onbeat("runs"), run_id)
    assert "export running 3/1,000 1 web-1" in line
    assert line.endswith("run now by ann")

    assert "waits its turn" in onbeat("run-now", "export", "--by", "bob").err
    assert line_of(onbeat("jobs"), "export").endswith("run now by bob")
    assert onbeat("backfill", "export", "--stop").out.startswith("Dropped ")

    assert onbeat("drain", "web-1", "--by", "ann").status == 0
    line = line_of(onbeat("nodes"), "web-1")
    assert (line.startswith("web-1 draining"), "drained by ann at" in line) == (True, True)
    told = onbeat("cancel", run_id, "--by", "cy")
    assert told == (0, f"Told run {run_id} of 'export' to stop.\n", "")
    wait_for(lambda: app.admin.runs(state="cancelled"), "the run to stop")
    assert line_of(onbeat("runs"), run_id).endswith("cancelled by cy")
    assert "web-1  standby" in onbeat("nodes").out


@in_memory
def test_cancel_goes_on_past_a_refusal(onbeat, app):
    ended, pending = (app.admin.enqueue("remind", delay="1h") for _ in "12")
    app.admin.cancel(ended)
    result = onbeat("cancel", "nonesuch", ended, pending)
    assert (result.status, result.out) == (1, f"Cancelled run {pending} of 'remind'.\n")
    unknown, refused = result.err.splitlines()
    assert "there is no run 'nonesuch'" in unknown
    assert "it has ended, as cancelled" in refused


@in_memory
@pytest.mark.slow
def test_backfill(onbeat, app, node):
    span = "--from", "2020-01-01T08:00+09:00", "--to", "2022-01-01T08:00+09:00"
    assert onbeat("backfill", "report", *span) == (0, "Asked for 2 windows of 'report'.\n", "")
    wait_for(lambda: len(app.admin.runs(state="succeeded")) == 2, "both windows")
    assert app.admin.runs()[0].due == datetime(2020, 12, 31, 23, tzinfo=UTC)
    assert "nothing changed" in onbeat("backfill", "export", *span).out

    app.stop()
    assert "no live node" in onbeat("backfill", "report", *span).err
    assert "2 to go" in onbeat("jobs").out
    assert onbeat("backfill", "report", "--stop").out.startswith("Dropped ")
    assert "to go" not in onbeat("jobs").out
    assert "nothing changed" in onbeat("backfill", "report", "--stop").out


@in_memory
def test_a_change_that_was_made_is_not_reported_as_a_failure(onbeat, app, monkeypatch):
    def away(_):
        raise StoreError("the store is away")

    monkeypatch.setattr(Admin, "jobs", away)
    result = onbeat("run-now", "report")
    assert result == (0, f"{app.admin.runs()[0].id}\n", "")


@in_memory
def test_drain_and_undrain(onbeat, app, node):
    assert "takes no more" in onbeat("drain", app.admin.nodes()[0].id).out
    assert "nothing changed" in onbeat("drain", "web-1").out
    assert "takes work again" in onbeat("undrain", "web-1").out
    assert "web-1  alive" in onbeat("nodes").out
    assert "nothing changed" in onbeat("undrain", "web-1").out


@pytest.mark.slow
@in_memory
def test_delete(onbeat, app, node):
    run_id = app.admin.enqueue("remind", delay="1h")
    app.stop()
    with Scheduler(retire_after="1ms", node_timeout="1s"):
        wait_for(lambda: {job.state for job in app.admin.jobs()} == {"retired"}, "retirement")
    assert line_of(onbeat("jobs"), "report").startswith("report retired")
    assert onbeat("delete", "report") == (0, "Deleted job 'report'.\n", "")
    assert "pending runs" in onbeat("delete", "remind").refusal()
    assert onbeat("delete", "remind", "--force", "--by", "ann").status == 0
    assert [job.name for job in app.admin.jobs()] == ["export"]
    assert line_of(onbeat("runs"), run_id).endswith("deleted by ann")


@in_memory
def test_changes(onbeat, app):
    assert "no changes" in onbeat("changes").refusal(status=0)
    run_id = app.admin.enqueue("remind")
    for command in ["cancel", "retry", "cancel", "discard"]:
        assert onbeat(command, run_id, "--by", AWKWARD).status == 0
    onbeat("pause", "report")
    latest, *earlier = onbeat("changes", "--json").json()
    assert tuple(latest) == ChangeRecord.__struct_fields__
    assert (latest["action"], "@" in latest["by"]) == ("pause", True)
    assert [change["by"] for change in earlier] == [AWKWARD] * 4
    table = onbeat("changes", "--limit", "2")
    assert len(table.out.splitlines()) == 3
    assert line_of(table, "discard").endswith(f"{AWKWARD} discard remind {run_id}")


@in_memory
def test_schedules(onbeat, app):
    @app.task
    def greet(text: str) -> None: ...

    for key in ["a", "b c", "d"]:
        greet.schedule(Cron("0 7 1 1 *"), key=key, args=["[red]\x9b2J"])
    page = onbeat("schedules", "greet", "--limit", "2")
    assert page.out.count(r'07:00:00+09:00  {"text":"[red]\x9b2J"}') == 2
    assert page.err.endswith("--after 'b c'\n")
    rest = onbeat("schedules", "greet", "--after", "b c", "--json")
    (last,) = rest.json()
    assert tuple(last) == ScheduleRecord.__struct_fields__
    assert (last["key"], last["arguments"], rest.err) == ("d", {"text": "[red]\x9b2J"}, "")
    assert rest.out.isascii()
    assert "no schedules of 'remind'" in onbeat("schedules", "remind").refusal(status=0)


@in_memory
def test_bad_usage_changes_nothing(onbeat, app, write):
    write("notes.txt")
    for arguments, expected in {
        "pause": "--group NAME",
        "pause report --all": "--group NAME",
        "pause reprot": "did you mean 'report'?",
        "pause --group mial": "'mail'",
        "pause report --by=": "--by",
        "pause report --by=\x1b[2J": r"\x1b[2J",
        "resume --group mial": "no job is in the group",
        "override report": "--every",
        "override report @daily --clear": "--every",
        "override report --clear --timezone UTC": "go with a cron expression",
        "override report --every 30": "--every",
        "override report @daily --timezone Mars": "Mars",
        "override report 0 8 notes.txt notes.txt notes.txt": "in quotes",
        "override remind @daily": "is a task",
        "run-now remind": "enqueue it",
        "backfill report": "--from",
        "backfill report --stop --to 2020-01-01T00:00Z": "--from",
        "backfill report --from 2020-01-01": "has no offset",
        "backfill report --from 2021-01-01T00:00Z --to 2020-01-01T00:00Z": "before it starts",
        "cancel": "RUN_ID",
        "delete report --force": "is not retired",
        "drain web-2": "there is no node",
        "undrain web-2": "there is no node",
        "schedules remnd": "did you mean 'remind'?",
        "schedules remind --limit 0": "--limit",
        "changes --limit 0": "--limit",
    }.items():
        assert expected in onbeat(*arguments.split()).refusal(), arguments
    assert app.admin.changes() == []

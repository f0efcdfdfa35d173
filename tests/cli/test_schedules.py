"""Changing a task's run-time schedules from the command line."""

from onbeat import Scheduler
from onbeat.triggers import Every


def test_a_schedule_is_found_paused_resumed_and_deleted(onbeat, namespace, monkeypatch, declare):
    monkeypatch.setenv("ONBEAT_STORE", f"memory://{namespace}")
    app = Scheduler()
    task = app.task(lambda: None, name="remind")
    declare(app)
    for key in ("order-1", "user-1"):
        task.schedule(Every("1h"), key=key)
    assert onbeat("pause", "remind", "--key", "user-1").out.startswith("Paused schedule 'user-1'")
    (row,) = onbeat("schedules", "remind", "--prefix", "user").out.splitlines()[1:]
    assert (row.split()[0], row.split()[-1]) == ("user-1", "paused")
    assert app.admin.job("remind").state == "active"
    assert onbeat("resume", "remind", "--key", "user-1").status == 0
    assert onbeat("unschedule", "remind", "order-1").status == 0
    assert [(each.key, each.paused) for each in task.schedules()] == [("user-1", False)]
    assert "no schedule with the key" in onbeat("unschedule", "remind", "order-1").err
    assert "one task" in onbeat("pause", "--all", "--key", "user-1").refusal()

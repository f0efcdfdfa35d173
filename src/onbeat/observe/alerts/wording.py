"""What is said of runs and conditions."""

from onbeat.model.words import counted
from onbeat.observe.alerts.records import Notice
from onbeat.observe.alerts.signs import Condition, Mishap

_ONE = {"failed": "failed", "lost": "lost a run", "slow": "is running long"}
_MANY = {"failed": "failed", "lost": "lost", "slow": "slow"}


def of_mishap(mishap: Mishap, runs: int, *, again: bool) -> Notice:
    if runs == 1:
        what = _ONE[mishap.kind] + (" again" if again else "")
    else:
        what = f"had {_runs(mishap, runs, more=again)}"
    detail = _latest(mishap, runs)
    return Notice(mishap.incident.at, mishap.kind, f"Job {mishap.job} {what}", detail)


def of_mishaps_end(mishap: Mishap, untold: int, now: int) -> Notice:
    what = "is no longer running long" if mishap.kind == "slow" else "has succeeded again"
    before = f"Before that it had {_runs(mishap, untold, more=True)}. {_latest(mishap, untold)}"
    return Notice(now, "recovered", f"Job {mishap.job} {what}", before if untold else "")


def of_condition(condition: Condition, now: int, *, again: bool) -> Notice:
    headline = f"Reminder: {condition.headline}" if again else condition.headline
    return Notice(now, condition.kind, headline, condition.detail)


def _runs(mishap: Mishap, count: int, *, more: bool) -> str:
    return counted(count, f"{'more ' if more else ''}{_MANY[mishap.kind]} run")


def _latest(mishap: Mishap, runs: int) -> str:
    incident = mishap.incident
    return f"{'Run' if runs == 1 else 'The latest is run'} {incident.run}: {incident.reason}"

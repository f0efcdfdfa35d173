"""Reports failed runs to Sentry, and checks in for scheduled jobs. It needs `onbeat[sentry]`.

Add it where the program sets Sentry up:

    sentry_sdk.init(dsn=..., integrations=[OnbeatIntegration()])
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from hashlib import sha256
from typing import Any

import sentry_sdk
from sentry_sdk.crons import MonitorStatus, capture_checkin
from sentry_sdk.integrations import Integration
from sentry_sdk.integrations.logging import ignore_logger
from sentry_sdk.scope import use_isolation_scope

from onbeat._core.definitions import Definition, decode, encode, fingerprint
from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.records import Run, node_name
from onbeat._core.time import MINUTE, from_epoch
from onbeat._engine.observers import OnEnd, observers
from onbeat._engine.outcomes import run_log
from onbeat._policy.run_meta import read_meta, shard_of
from onbeat._runner.failures import describe
from onbeat.triggers.cron.dialects import read_cron
from onbeat.triggers.cron.pattern import Pattern

__all__ = ["OnbeatIntegration"]

# Sentry's limits on a monitor: the characters of its slug, and the minutes of a run.
_LONGEST_SLUG = 50
_LONGEST_RUNTIME = 28 * 24 * 60


class OnbeatIntegration(Integration):
    """Gives Sentry each run that fails for good, and a check-in for each window of a job.

    It serves every scheduler in the process. Each attempt has a scope of its own, so whatever is
    reported from it has the tags `onbeat.job`, `onbeat.run` and `onbeat.attempt`.

    For a job with shards, the first shard checks in, and any other only if it fails before that one
    has ended. Sentry gets a traceback as text if the run was isolated, or if its exception shows a
    URL's password.

    Args:
        monitors: Which scheduled jobs check in: all of them, none, or those with these names. A
            job that fires more often than once a minute never does, since Sentry would drop most.

    Raises:
        ConfigError: `monitors` is neither a switch nor a list of names.
    """

    identifier = "onbeat"

    def __init__(self, *, monitors: bool | Collection[str] = True) -> None:
        if isinstance(monitors, str) or not isinstance(monitors, bool | Collection):
            raise ConfigError(
                f"monitors={short_repr(monitors)} is not allowed; "
                "give True, False or a list of jobs' names"
            )
        self._monitors = monitors if isinstance(monitors, bool) else frozenset(monitors)
        # A run has a fresh context, which would lack the tags that the program sets as it starts.
        self._program_scope = sentry_sdk.get_isolation_scope()

    @staticmethod
    def setup_once() -> None:
        """Start following runs. `sentry_sdk.init` calls this."""
        # Or each failure would be reported a second time, as a line of the log.
        ignore_logger(run_log.name)
        observers.append(_observe)

    def _monitors_run(self, run: Run, definition: Definition) -> bool:
        chosen = self._monitors
        is_chosen = chosen if isinstance(chosen, bool) else run.job in chosen
        # An operator's extra run says nothing about the schedule.
        return is_chosen and bool(definition.schedule) and not read_meta(run.meta).request

    @contextmanager
    def _scope_of(self, run: Run) -> Iterator[None]:
        scope = self._program_scope.fork()
        scope.clear_breadcrumbs()
        scope.set_new_propagation_context()
        scope.set_tags({"onbeat.job": run.job, "onbeat.run": run.id, "onbeat.attempt": run.attempt})
        due, node = from_epoch(run.due).isoformat(), node_name(run.node or "")
        scope.set_context("onbeat", {"due": due, "node": node, "shard": shard_of(run)})
        with use_isolation_scope(scope):
            sentry_sdk.get_current_scope().set_transaction_name(run.job, source="task")
            yield


def _observe(run: Run, definition: Definition, is_starting: bool) -> OnEnd | None:
    integration = sentry_sdk.get_client().get_integration(OnbeatIntegration)
    if not isinstance(integration, OnbeatIntegration):
        return None
    until_end = ExitStack()
    until_end.enter_context(integration._scope_of(run))
    is_monitored = integration._monitors_run(run, definition)
    # No one run knows how its whole window went. So the first shard speaks for it, and the others
    # only if they fail.
    speaks_for_window = is_monitored and shard_of(run) == 0 and not read_meta(run.meta).hook
    if speaks_for_window and is_starting:
        _check_in(run, definition, MonitorStatus.IN_PROGRESS)

    def on_end(outcome: Run | None, error: BaseException | None) -> None:
        with until_end:
            state = outcome.state if outcome else "succeeded"
            if state in ("failed", "lost") or (error is not None and not outcome):
                _report(run.job, outcome, error)
            if is_monitored and state in ("failed", "lost", "cancelled"):
                _check_in(run, definition, MonitorStatus.ERROR)
            elif speaks_for_window and state != "pending":
                _check_in(run, definition, MonitorStatus.OK)

    return on_end


def _report(job: str, outcome: Run | None, error: BaseException | None) -> None:
    """Send the exception itself if it is why the run failed, and may be shown. Else send text."""
    failure = None if error is None else describe(error)
    reason = outcome.reason if outcome else failure and failure.summary
    if error is not None and failure and failure.loggable and failure.summary == reason:
        with sentry_sdk.new_scope() as scope:
            scope.add_event_processor(_as_unhandled)
            scope.capture_exception(error)
        return
    traceback = failure.traceback if failure else ""
    sentry_sdk.capture_event(
        {
            "message": f"{job}: {reason}",
            "level": "error",
            "extra": {"traceback": traceback} if traceback else {},
            # Or the SDK would attach this stack, whose variables have the exception.
            "threads": {"values": []},
        }
    )


def _as_unhandled(event: Any, _hint: object) -> Any:
    last = event["exception"]["values"][-1]
    last["mechanism"] = {**(last.get("mechanism") or {}), "type": "onbeat", "handled": False}
    return event


def _check_in(run: Run, definition: Definition, status: str) -> None:
    if (config := _monitor_config(encode(definition))) is not None:
        # The same for every attempt and shard, on any node, so that a window is one check-in.
        check_in_id = sha256(f"{run.job} {run.due}".encode()).hexdigest()[:32]
        capture_checkin(_slug(run.job), check_in_id, status, monitor_config=config)


def _slug(job: str) -> str:
    """The job's name as Sentry takes it. One that would lose letters or be cut gets a hash too."""
    slug = re.sub(r"[^a-z0-9_-]+", "-", job.lower()).strip("-")
    if job.isascii() and len(slug) <= _LONGEST_SLUG and re.search("[a-z]", slug):
        return slug
    return f"{slug[: _LONGEST_SLUG - 9] or 'job'}-{fingerprint(job)[:8]}"


@lru_cache(maxsize=1024)
def _monitor_config(encoded: str) -> Any:
    """What makes Sentry create the job's monitor. None means that the job cannot check in.

    It is empty for a schedule that Sentry cannot express, whose monitor must be made by hand.
    """
    definition = decode(encoded, Definition)
    config = _timing(definition.schedule)
    if config and definition.jitter:
        config["checkin_margin"] = math.ceil(definition.jitter / MINUTE) + 1
    if config and definition.timeout and not definition.retries:
        config["max_runtime"] = min(math.ceil(definition.timeout / MINUTE) + 1, _LONGEST_RUNTIME)
    return config


def _timing(schedule: dict[str, Any]) -> dict[str, Any] | None:
    # With any of these, Sentry would expect windows that the job does not have.
    has_limits = not schedule.keys().isdisjoint(("start", "end", "times", "exclude"))
    if interval := schedule.get("interval_ms"):
        if interval < MINUTE:
            return None
        if schedule.get("mode") == "grid" and not (interval % MINUTE or has_limits):
            return {"schedule": {"type": "interval", "value": interval // MINUTE, "unit": "minute"}}
    if schedule["kind"] == "cron":
        pattern = read_cron(schedule["expression"], schedule["dialect"]).pattern
        if len(pattern.times.seconds) > 1:
            return None
        if not has_limits and (crontab := _crontab(pattern)):
            timing = {"type": "crontab", "value": crontab}
            return {"schedule": timing, "timezone": schedule["timezone"]}
    return {}


def _crontab(pattern: Pattern) -> str | None:
    """The pattern as five plain fields, which every cron reads alike, if it can be."""
    days = pattern.days
    if pattern.years or any(each.nth for each in days.weekdays):
        return None
    if any(each.day < 0 or each.nearest_workday for each in days.month_days):
        return None
    month_days = _field((each.day for each in days.month_days), 31)
    weekdays = _field((each.weekday for each in days.weekdays), 7)
    if "*" not in (month_days, weekdays) and not days.either:
        return None
    if "*" in (month_days, weekdays) and days.either:
        month_days = weekdays = "*"
    times = _field(pattern.times.minutes, 60), _field(pattern.times.hours, 24)
    return " ".join([*times, month_days, _field(pattern.months, 12), weekdays])


def _field(values: Iterable[int], count_of_all: int) -> str:
    chosen = sorted(set(values))
    return "*" if len(chosen) == count_of_all else ",".join(map(str, chosen))

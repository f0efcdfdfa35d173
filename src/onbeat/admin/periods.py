"""From the hours that nodes have tallied to the periods of a chart."""

from collections import Counter
from collections.abc import Mapping

from onbeat.admin.insights import ActivityRecord, PeriodRecord
from onbeat.model.durations import DAY, MINUTE, Duration, to_millis
from onbeat.model.errors import ConfigError, shown
from onbeat.model.instants import from_epoch
from onbeat.model.tallies import Hour, Minute
from onbeat.policies.tallies import add_minute, leaders

_LONGEST = 7 * DAY
# In minutes. Each divides a day, so that periods begin at round times.
_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 180)
_MOST_PERIODS = 72
_LEADERS = 10


def checked_span(span: Duration) -> int:
    if (millis := to_millis(span, "span", at_least=MINUTE)) > _LONGEST:
        raise ConfigError(f"span={shown(span)} is longer than activity is kept; use 7d or less")
    return millis


def first_minute(span: int, now: int) -> int:
    """In minutes since the epoch, where the first period starts."""
    step = _step(span)
    return (now // MINUTE // step + 1 - -(-span // (step * MINUTE))) * step


def activity_record(hours: Mapping[int, Hour], span: int, now: int) -> ActivityRecord:
    step, first = _step(span), first_minute(span, now)
    sums = {start: Minute() for start in range(first, now // MINUTE + 1, step)}
    slowest: dict[str, int] = {}
    failing = Counter[str]()
    for number, hour in hours.items():
        for within, minute in hour.minutes.items():
            if total := sums.get((number * 60 + within) // step * step):
                add_minute(total, minute)
        failing.update(hour.failing)
        slowest |= {job: max(took, slowest.get(job, 0)) for job, took in hour.slowest.items()}
    return ActivityRecord(
        step=step * 60,
        periods=[_period(start, total) for start, total in sums.items()],
        slowest=[(job, took / 1000) for job, took in leaders(slowest, _LEADERS).items()],
        failing=failing.most_common(_LEADERS),
    )


def _step(span: int) -> int:
    return next(step for step in _STEPS if step * MINUTE * _MOST_PERIODS >= span)


def _period(start: int, total: Minute) -> PeriodRecord:
    return PeriodRecord(
        start=from_epoch(start * MINUTE),
        succeeded=total.succeeded,
        failed=total.failed,
        retried=total.retried,
        skipped=total.skipped,
        mean_lateness=total.lateness / total.timed / 1000 if total.timed else None,
        worst_lateness=total.worst_lateness / 1000 if total.timed else None,
    )

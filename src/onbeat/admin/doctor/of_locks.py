"""Findings about locks: from their records, Java's too, and from what the nodes have counted."""

from collections.abc import Iterator, Sequence

from onbeat.admin import health
from onbeat.admin.doctor import findings
from onbeat.admin.insights import FindingRecord
from onbeat.locks import LockRecord
from onbeat.model.durations import DAY, MINUTE
from onbeat.model.instants import to_epoch
from onbeat.model.tallies import OTHER_LOCKS, Totals

# More than clocks usually drift, and less than any two zones differ.
_TOLERANCE = 5 * MINUTE
_STREAK = 20


def of_lock_records(held: Sequence[LockRecord], now: int) -> Iterator[FindingRecord]:
    for record in held:
        name, stuck = record.name, f"Lock {record.name} seems stuck"
        taken = to_epoch(record.locked_at, "locked_at") if record.locked_at else now
        by = f"{record.holder} took it" if record.holder else "it was taken"
        if not record.lock_until:
            cause = f"{by} with no readable deadline, so it never opens by itself"
            yield findings.LOCK_STUCK.found(name, stuck, cause, error=True)
        elif taken > now + _TOLERANCE:
            lead = health.span(round((taken - now) / MINUTE) * MINUTE)
            yield findings.LOCK_ZONE.found(
                name,
                f"The deadline of lock {name} suggests a time-zone mismatch",
                f"{by} {lead} in the future, so its clients disagree about the zone or the time; "
                "some are shut out, and two can hold it together",
                error=True,
            )
        elif (left := to_epoch(record.lock_until, "lock_until") - now) > DAY:
            yield findings.LOCK_STUCK.found(name, stuck, f"{by} for {health.span(left)} more")
        elif now - taken > DAY:
            yield findings.LOCK_STUCK.found(name, stuck, f"{by} {health.span(now - taken)} ago")


def of_lock_tallies(totals: Totals, now: int) -> Iterator[FindingRecord]:
    starved = dict(health.always_skipped(totals, now))
    for name, tally in starved.items():
        lasted = health.span(now - (tally.starved_since or now))
        cause = f"no node has got it in {tally.starved:,} tries over {lasted}"
        cause += f"; {tally.holder} held it last" if tally.holder else ""
        yield findings.LOCK_SKIPPED.found(name, f"Lock {name} is always skipped", cause)
    for name, tally in sorted(totals.locks.items()):
        is_current = now - (tally.last_acquired or 0) <= DAY and name not in starved
        if is_current and name != OTHER_LOCKS and min(tally.streak, tally.rivals) >= _STREAK:
            yield findings.LOCK_ONE_HOLDER.found(
                name,
                f"Lock {name} is always held by {tally.taker}",
                f"it took the lock the last {tally.streak:,} times, while others were skipped "
                f"{tally.rivals:,} times; usually its clock is ahead",
            )

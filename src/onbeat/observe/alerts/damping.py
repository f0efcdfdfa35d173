"""When trouble is announced, repeated and declared over. All of it is pure."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from onbeat.model.durations import HOUR, MINUTE
from onbeat.observe.alerts import wording
from onbeat.observe.alerts.records import Entry, Notice
from onbeat.observe.alerts.signs import Condition, Ending, Mishap

# How often to tell of further runs, and of a condition that lasts.
_REPEAT, _REMIND = HOUR, 6 * HOUR
# How long trouble must stay away to be over. If it soon came back before, that takes longer.
_SETTLE, _FLAP = MINUTE, HOUR
# The very first look tells only of runs this recent.
_FRESH = 5 * MINUTE
_BLANK = Entry()

Step: TypeAlias = tuple[Entry, Notice | None]


class Review(NamedTuple):
    entries: dict[str, Entry]
    notices: list[Notice]


def review(
    entries: Mapping[str, Entry],
    mishaps: Iterable[Mishap],
    conditions: Iterable[Condition],
    ending_of: Callable[[str, str], Ending],
    now: int,
) -> Review:
    """The entries after one look, and what there is to say."""
    steps = {each.key: _on_mishap(entries.get(each.key, _BLANK), each, now) for each in mishaps}
    for each in conditions:
        steps[each.key] = _on_condition(entries.get(each.key, _BLANK), each, now)
    for key, entry in entries.items():
        if key not in steps and entry.open and entry.kind:
            steps[key] = _on_absence(entry, ending_of(key, entry.kind), now)
        elif key not in steps and _was_just_closed(entry, now):
            steps[key] = Entry(told_at=entry.told_at), None
    return Review(
        {key: entry for key, (entry, _) in steps.items() if entry != _BLANK},
        [notice for _, notice in steps.values() if notice],
    )


def first_entries(mishaps: Iterable[Mishap], now: int) -> dict[str, Entry]:
    """Turning alerts on does not dig up a cluster's past."""
    return {
        each.key: Entry(counted=each.incident.count - (each.incident.at > now - _FRESH))
        for each in mishaps
    }


def may_close(entry: Entry | None, mishap: Mishap, now: int) -> bool:
    return bool(entry and entry.open and mishap.over and _settled(entry, mishap.incident.at, now))


def _on_mishap(entry: Entry, mishap: Mishap, now: int) -> Step:
    count = mishap.incident.count
    # A count that fell has started again from nothing.
    untold = count - entry.counted if count >= entry.counted else count
    if untold and (not entry.open or _has_passed(_REPEAT, entry.told_at, now)):
        notice = wording.of_mishap(mishap, untold, again=entry.open)
        return replace(_told(entry, now), counted=count), notice
    if may_close(entry, mishap, now):
        return Entry(told_at=now, counted=count), wording.of_mishaps_end(mishap, untold, now)
    return entry, None


def _on_condition(entry: Entry, condition: Condition, now: int) -> Step:
    if entry.open and not _has_passed(_REMIND, entry.told_at, now):
        return replace(entry, kind=condition.kind, gone_since=0), None
    # Just after an outage or a restart everything looks wrong, for a moment.
    if not (entry.open or entry.suspected or condition.certain):
        return replace(entry, suspected=True), None
    notice = wording.of_condition(condition, now, again=entry.open)
    return replace(_told(entry, now), kind=condition.kind), notice


def _on_absence(entry: Entry, ending: Ending, now: int) -> Step:
    if ending.in_doubt:
        return replace(entry, gone_since=0), None
    since = entry.gone_since or now
    if not _settled(entry, since, now):
        return replace(entry, gone_since=since), None
    notice = Notice(since, "recovered", ending.headline) if ending.headline else None
    return Entry(told_at=now), notice


def _told(entry: Entry, now: int) -> Entry:
    flapping = entry.flapping if entry.open else _was_just_closed(entry, now)
    return Entry(open=True, told_at=now, flapping=flapping)


def _was_just_closed(entry: Entry, now: int) -> bool:
    return bool(entry.told_at) and not _has_passed(_FLAP, entry.told_at, now)


def _settled(entry: Entry, since: int, now: int) -> bool:
    return _has_passed(_FLAP if entry.flapping else _SETTLE, since, now)


def _has_passed(span: int, since: int, now: int) -> bool:
    """Either way, so that a clock that was set back silences nothing for long."""
    return abs(now - since) >= span

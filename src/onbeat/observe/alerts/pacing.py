"""When the cluster is looked at, and when a channel is sent to. All of it is pure."""

from collections.abc import Iterable

from msgspec.structs import replace

from onbeat.model.durations import DAY, MINUTE, SECOND
from onbeat.observe.alerts.records import Cursor, Turn

PAUSE = 10 * SECOND
_LONGEST_PAUSE = 2 * MINUTE
# A pause lasts this many times as long as the look before it took.
_THRIFT = 50
# How long others leave a look, or a send, to the watcher that began it.
LOOK_HOLD, SEND_HOLD = MINUTE, 2 * MINUTE
_FIRST_RETRY, _LAST_RETRY = 10 * SECOND, 5 * MINUTE
# A channel may get this many messages in a row, and then one in each interval.
_BURST, _INTERVAL = 10, 5 * MINUTE
_TOUCH_EVERY, _FORGET_AFTER = DAY, 7 * DAY


def until_look(turn: Turn, now: int) -> int:
    return _until(turn.next_look, now, _LONGEST_PAUSE)


def pause_after(cost: int) -> int:
    return min(max(PAUSE, cost * _THRIFT), _LONGEST_PAUSE)


def kept_up(cursor: Cursor | None, others: Iterable[Cursor], serial: int, now: int) -> Cursor:
    """A new channel gets what no other has had, so that a mended URL loses nothing."""
    if cursor is None:
        sent = max((each.sent for each in others), default=0)
        return Cursor(min(sent, serial), touched=now)
    if cursor.sent > serial:  # The letters' numbers have started again.
        return Cursor(touched=now)
    return replace(cursor, touched=now) if now - cursor.touched >= _TOUCH_EVERY else cursor


def is_abandoned(cursor: Cursor, now: int) -> bool:
    return now - cursor.touched >= _FORGET_AFTER


def may_send(cursor: Cursor, serial: int, now: int) -> bool:
    allowed_at = cursor.rested_at - (_BURST - 1) * _INTERVAL
    waits = _until(cursor.not_before, now, _LAST_RETRY) or _until(allowed_at, now, _INTERVAL)
    return cursor.sent < serial and not waits


def claimed(cursor: Cursor, now: int) -> Cursor:
    return replace(cursor, not_before=now + SEND_HOLD, tries=cursor.tries + 1)


def refused(cursor: Cursor, now: int) -> Cursor:
    wait = min(_FIRST_RETRY * 2 ** min(cursor.tries - 1, 10), _LAST_RETRY)
    return replace(cursor, not_before=now + wait)


def delivered(cursor: Cursor, serial: int, now: int) -> Cursor:
    if cursor.sent >= serial:
        return cursor
    rested_at = min(max(cursor.rested_at, now) + _INTERVAL, now + _BURST * _INTERVAL)
    return Cursor(serial, rested_at=rested_at, touched=now)


def _until(instant: int, now: int, longest: int) -> int:
    """A wait that is longer than any that is ever set means that the clock was set back."""
    return instant - now if 0 < instant - now <= longest else 0

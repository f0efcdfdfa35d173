"""Walking a trigger's firings, for tests that compare lists."""

from datetime import datetime
from itertools import islice, takewhile

at = datetime.fromisoformat


def firings(trigger, after):
    instant = at(after)
    while instant := trigger.next_after(instant):
        yield instant


def upcoming(trigger, after, count):
    return [instant.isoformat() for instant in islice(firings(trigger, after), count)]


def between(trigger, after, before):
    return list(takewhile(lambda instant: instant < at(before), firings(trigger, after)))

"""Formats times, durations, counts and lists for the pages. The functions are template filters."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo

import msgspec

from onbeat._core.errors import ConfigError
from onbeat.admin import RunRecord
from onbeat.triggers.inputs import read_zone

_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))


@dataclass(frozen=True)
class PageTimes:
    """Formats instants in one zone, as seen at one moment on the store's clock."""

    now: datetime
    zone: tzinfo = UTC

    def in_zone(self, name: str) -> "PageTimes":
        """Return a copy for the zone of that name, or this one if there is no such zone."""
        try:
            return PageTimes(self.now, read_zone(name))
        except ConfigError:
            return self

    def moment(self, instant: datetime) -> str:
        """Format a time, with as much of the date as differs from today's."""
        local, today = self.local(instant), self.local(self.now)
        year = "" if local.year == today.year else f" {local.year}"
        day = "" if local.date() == today.date() else f"{local.day} {local:%b}{year} "
        return f"{day}{local:%H:%M:%S} {self.zone_at(instant)}"

    def full(self, instant: datetime) -> str:
        """Format a time with its weekday and its whole date."""
        local = self.local(instant)
        return f"{local:%a} {local.day} {local:%b %Y, %H:%M:%S} {self.zone_at(instant)}"

    def tick(self, instant: datetime, reach: float) -> str:
        """Format a label for an axis that covers `reach` seconds."""
        local = self.local(instant)
        if reach > 2 * 86_400:
            return f"{local.day} {local:%b}"
        return f"{local:%H:%M}" if reach > 600 else f"{local:%H:%M:%S}"

    def zone_at(self, instant: datetime) -> str:
        """Return the zone's abbreviation at that instant, such as `CET` or `UTC+04`."""
        name = self.local(instant).tzname() or "UTC"
        return f"UTC{name}" if name[0] in "+-" else name

    def since(self, instant: datetime) -> float:
        return (self.now - instant).total_seconds()

    def age(self, instant: datetime) -> str:
        """Say how far an instant is from now, such as `5 min ago` or `in 3 h`."""
        seconds = self.since(instant)
        for unit, size in _UNITS:
            # "90 min" says more than "1 h".
            threshold = 2 * size if size > 60 else size
            if abs(seconds) >= threshold:
                amount = f"{int(abs(seconds) // size):,} {unit}"
                return f"{amount} ago" if seconds > 0 else f"in {amount}"
        return "now"

    def local(self, instant: datetime) -> datetime:
        try:
            return instant.astimezone(self.zone)
        except OverflowError:  # A lock may be held until the last day of the year 9999.
            return instant


def duration(seconds: float) -> str:
    """Format a duration in at most two units, such as `250 ms` or `2 min 10 s`."""
    if seconds < 0:
        return f"-{duration(-seconds)}"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{round(seconds, 1):g} s"
    parts: list[str] = []
    left = round(seconds)
    for unit, size in _UNITS:
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count:,} {unit}" if count else "")
    return " ".join(parts[:2]).strip()


def number(count: int, capped: bool = False) -> str:
    """Format a count. A `capped` one is a lower bound, and gets a plus sign."""
    return f"{count:,}{'+' if capped else ''}"


def pluralize(count: int, noun: str, capped: bool = False) -> str:
    is_one = count == 1 and not capped
    return f"{number(count, capped)} {noun}{'' if is_one else 'es' if noun.endswith('ch') else 's'}"


def sentence(text: str) -> str:
    """Make a sentence of one of onbeat's messages, which have no capital and no full stop."""
    first = text.partition(" ")[0]
    # An option or a name keeps its case.
    begun = text[:1].upper() + text[1:] if first.rstrip(":,").isalpha() else text
    return begun if begun.endswith((".", "?", "!")) else f"{begun}."


def listed(names: list[str], most: int = 3) -> str:
    """Join names with commas and "and". Those beyond the first `most` are only counted."""
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def run_name(run: RunRecord, times: PageTimes) -> str:
    """Name a run so that it can be told from its neighbours, as in a question about it."""
    if run.key:
        which = f" with the key {run.key},"
    elif run.hook:
        which = f", {run.hook} hook,"
    else:
        which = f", shard {run.shard}," if run.shards > 1 else ""
    return f"the run of {run.job}{which} due {times.moment(run.due)}"


def selector(labels: dict[str, list[str]]) -> str:
    """Format a selector of nodes, such as `zone=a,b; disk=ssd`."""
    return "; ".join(f"{label}={','.join(values)}" for label, values in labels.items())


def plain(value: object) -> str:
    """Return text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def indented(text: str) -> str:
    """Indent JSON text. Anything else is returned as it is."""
    try:
        return msgspec.json.format(text, indent=2)
    except (msgspec.DecodeError, RecursionError):
        return text

"""What the readers produce, and the check of each entry against the library that it came from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import islice
from keyword import iskeyword
from typing import Any

from onbeat._app.scheduler import Scheduler
from onbeat._convert.literals import literal
from onbeat._core.errors import ConfigError
from onbeat._core.secrets import without_passwords
from onbeat._core.time import from_epoch, to_epoch
from onbeat._core.validation import LONGEST_NAME
from onbeat.triggers import Trigger
from onbeat.triggers.inputs import read_zone
from onbeat.triggers.schedule import Schedule, schedule_of

COMPARED = 100
# Triggers keep whole milliseconds, and the libraries microseconds.
_TOLERANCE = timedelta(milliseconds=1)


@dataclass(frozen=True)
class Reference:
    """An object that the printed module imports. `path` may have dots, as in `Reports.send`."""

    module: str
    path: str

    @property
    def is_valid(self) -> bool:
        """Whether Python source can spell it."""
        words = f"{self.module}.{self.path}".split(".")
        return all(word.isidentifier() and not iskeyword(word) for word in words)


@dataclass(frozen=True)
class Call:
    """The body of a job: a call of `function`, and then of the result's method `then`, if any."""

    function: Reference
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    then: str | None = None
    is_async: bool = False


@dataclass
class Entry:
    """One schedule of the other library, as a job."""

    name: str
    triggers: list[Trigger]
    call: Call
    # The times to come, as the library itself computes them.
    original_times: Iterator[datetime]
    options: dict[str, Any] = field(default_factory=dict)
    # Why the job is declared without its triggers, if it is.
    off: str | None = None
    differences: list[str] = field(default_factory=list)


@dataclass
class Conversion:
    """All that was read from one application."""

    library: str
    now: datetime
    entries: list[Entry] = field(default_factory=list)
    # What could not be converted, each with the reason.
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # A function for the module to call when it is imported, and a comment that says why.
    setup: tuple[Reference, str] | None = None
    # Whether the module must set Django up before it imports the application's functions.
    needs_django: bool = False
    _names: set[str] = field(default_factory=set)

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """List a failure of the block, which may run any of the application's code, and go on."""
        try:
            yield
        except ConfigError as error:
            self.failures.append(f"{what}: {error}")
        except Exception as error:
            first_line = without_passwords(str(error)).partition("\n")[0]
            self.failures.append(f"{what}: reading it raised {type(error).__name__}: {first_line}")

    def add(self, entry: Entry) -> None:
        """Check that the entry can be declared, and compare its times. May raise `ConfigError`."""
        literal([entry.call.args, entry.call.kwargs])
        name = self._free_name(entry.name)
        if name != entry.name:
            entry.differences.append(f"its name was {entry.name!r}, which is taken or not allowed")
            entry.name = name
        ours: list[datetime] = []
        zone: tzinfo = UTC
        if entry.triggers:
            schedule = schedule_of(entry.triggers, "UTC")
            ours, zone = list(islice(_firings(schedule, self.now), COMPARED)), schedule.zone
        if ours:
            declare: Callable[..., Any] = Scheduler("memory://").job
            declare(entry.triggers, name=name, **entry.options)(lambda: None)
        elif not entry.off:
            entry.off = "It has no time left"
            entry.differences.append("it has no time left; if a run is still owed, use run-now")
        theirs = [each.astimezone(UTC) for each in islice(entry.original_times, COMPARED)]
        if difference := self._difference(theirs, ours, zone):
            entry.differences.append(difference)
        self._names.add(name)
        self.entries.append(entry)

    def _free_name(self, wanted: str) -> str:
        printable = "".join(char if char.isprintable() else " " for char in wanted)
        name = stem = printable[:LONGEST_NAME] if printable.strip() else "job"
        number = 1
        while name in self._names:
            number += 1
            name = f"{stem[: LONGEST_NAME - 10]}-{number}"
        return name

    def _difference(self, theirs: list[datetime], ours: list[datetime], zone: tzinfo) -> str | None:
        # One extra time moves the end of a full list, which is no further difference.
        ends = [times[-1] + _TOLERANCE for times in (theirs, ours) if len(times) == COMPARED]
        parts = []
        for who, times, others in ((self.library, theirs, ours), ("onbeat", ours, theirs)):
            alone = [time for time in _unmatched(times, others) if not ends or time <= min(ends)]
            if alone:
                shown = ", ".join(time.astimezone(zone).isoformat(" ") for time in alone[:3])
                more = f" and {len(alone) - 3} more" if len(alone) > 3 else ""
                parts.append(f"only {who} fires at {shown}{more}")
        return f"of the next {COMPARED} times, {'; '.join(parts)}" if parts else None


def zone_of(zone: tzinfo) -> str:
    """The IANA name of a library's zone, which may be one of pytz."""
    try:
        return read_zone(str(zone)).key
    except ConfigError:
        raise ConfigError(
            f"its zone {str(zone)!r} has no IANA name; give it one, such as Europe/Berlin"
        ) from None


def _firings(schedule: Schedule, now: datetime) -> Iterator[datetime]:
    firing = schedule.next_after(to_epoch(now, "now"))
    while firing is not None:
        yield from_epoch(firing)
        firing = schedule.next_after(firing)


def _unmatched(times: list[datetime], others: list[datetime]) -> list[datetime]:
    return [time for time in times if all(abs(time - other) > _TOLERANCE for other in others)]

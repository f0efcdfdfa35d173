"""What the concrete triggers share: a rhythm of their own, cut down by the common limits."""

from abc import abstractmethod
from dataclasses import dataclass
from datetime import datetime

from onbeat.model.instants import from_epoch
from onbeat.triggers.base import Rhythm, Schedule, Trigger
from onbeat.triggers.bounded import BoundedSchedule
from onbeat.triggers.exclusions.base import Exclusion
from onbeat.triggers.limits import NO_LIMITS, Limits


@dataclass(frozen=True, init=False, repr=False)
class LimitedTrigger(Trigger):
    timezone: str | None
    _limits: Limits

    def __init__(self, limits: Limits, timezone: str | None = None, **fields: object) -> None:
        for name, value in {"timezone": timezone, "_limits": limits, **fields}.items():
            object.__setattr__(self, name, value)

    @property
    def start(self) -> datetime | None:
        return None if self._limits.start is None else from_epoch(self._limits.start)

    @property
    def end(self) -> datetime | None:
        return None if self._limits.end is None else from_epoch(self._limits.end)

    @property
    def times(self) -> int | None:
        return self._limits.times

    @property
    def exclude(self) -> tuple[Exclusion, ...]:
        return self._limits.exclude

    def describe(self) -> str:
        rhythm = self._rhythm(self.timezone or "UTC")
        return self._limits.words(rhythm.phrase, self.timezone, includes_end=rhythm.includes_end)

    def _schedule(self, default_timezone: str) -> Schedule:
        timezone = self.timezone or default_timezone
        rhythm = self._rhythm(timezone)
        if self._limits == NO_LIMITS:
            return rhythm
        return BoundedSchedule(rhythm, self._limits.settled(timezone))

    def _call(self, *arguments: object, **keywords: object) -> str:
        """A repr with these arguments, then the zone and the limits."""
        keywords |= {"timezone": self.timezone, **self._limits.arguments}
        given = [f"{name}={value!r}" for name, value in keywords.items() if value is not None]
        return f"{type(self).__name__}({', '.join([*map(repr, arguments), *given])})"

    @abstractmethod
    def _rhythm(self, timezone: str) -> Rhythm: ...

"""The `Cron` trigger."""

from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any, Self

from onbeat.triggers.base import Rhythm
from onbeat.triggers.cron.dialects import Reading, read_cron
from onbeat.triggers.cron.fields import Dialect
from onbeat.triggers.cron.schedule import CronSchedule
from onbeat.triggers.inputs import Instant
from onbeat.triggers.limited import LimitedTrigger
from onbeat.triggers.limits import Exclude, Limits, stored_limits
from onbeat.triggers.zones import read_zone, zone_name


@dataclass(frozen=True, init=False, repr=False)
class Cron(LimitedTrigger):
    """Fires at the times that a Unix, Spring or Quartz cron expression matches.

    `dialect` is "unix", "spring" or "quartz", and is detected if left out. `timezone` is an IANA
    name or a `ZoneInfo`; without one, a job's trigger is read in its scheduler's zone.

        Cron("0 8 * * MON-FRI", timezone="Europe/Berlin")
        Cron("0 0 9 LW * ?", dialect="quartz")
    """

    expression: str
    dialect: Dialect
    _reading: Reading = field(compare=False)

    def __init__(
        self,
        expression: str,
        dialect: str | None = None,
        timezone: str | tzinfo | None = None,
        *,
        start: Instant | None = None,
        end: Instant | None = None,
        times: int | None = None,
        exclude: Exclude = None,
    ) -> None:
        reading = read_cron(expression, dialect)
        super().__init__(
            Limits.read(start, end, times, exclude),
            zone_name(timezone),
            expression=reading.expression,
            dialect=reading.dialect,
            _reading=reading,
        )

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> Self:
        limits = stored_limits(data, expression=str, dialect=str, timezone=str)
        return cls(data["expression"], data["dialect"], data["timezone"], **limits)

    def __repr__(self) -> str:
        return self._call(self.expression, dialect=self.dialect)

    def _rhythm(self, timezone: str) -> Rhythm:
        return CronSchedule(self._reading, read_zone(timezone))

"""The `Cron` trigger."""

from dataclasses import dataclass, field
from datetime import tzinfo

from onbeat.triggers.base import Schedule, Trigger
from onbeat.triggers.cron.dialects import Reading, read_cron
from onbeat.triggers.cron.fields import Dialect
from onbeat.triggers.cron.schedule import CronSchedule
from onbeat.triggers.zones import read_zone


@dataclass(frozen=True, init=False, repr=False)
class Cron(Trigger):
    """Fires at the times that a Unix, Spring or Quartz cron expression matches.

    `dialect` is "unix", "spring" or "quartz", and is detected if left out. `timezone` is an IANA
    name or a `ZoneInfo`; without one, a job's trigger is read in its scheduler's zone.

        Cron("0 8 * * MON-FRI", timezone="Europe/Berlin")
        Cron("0 0 9 LW * ?", dialect="quartz")
    """

    expression: str
    dialect: Dialect
    timezone: str | None
    _reading: Reading = field(compare=False)

    def __init__(
        self, expression: str, dialect: str | None = None, timezone: str | tzinfo | None = None
    ) -> None:
        reading = read_cron(expression, dialect)
        object.__setattr__(self, "expression", reading.expression)
        object.__setattr__(self, "dialect", reading.dialect)
        object.__setattr__(self, "timezone", None if timezone is None else read_zone(timezone).key)
        object.__setattr__(self, "_reading", reading)

    def __repr__(self) -> str:
        zone = f", timezone={self.timezone!r}" if self.timezone else ""
        return f"Cron({self.expression!r}, dialect={self.dialect!r}{zone})"

    def _schedule(self, default_timezone: str) -> Schedule:
        return CronSchedule(self._reading, read_zone(self.timezone or default_timezone))

"""Instants: aware datetimes for users, whole epoch milliseconds everywhere else."""

from datetime import UTC, datetime, timedelta, tzinfo

from onbeat.model.errors import ConfigError, shown

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def to_epoch(instant: datetime, option: str) -> int:
    """Epoch milliseconds, rounded down. `option` names the argument in errors."""
    if not isinstance(instant, datetime):
        raise ConfigError(f"{option}={shown(instant)} is not an instant; give an aware datetime")
    if instant.utcoffset() is None:
        raise ConfigError(
            f"{option}={instant.isoformat()} has no time zone; "
            "give an aware datetime, such as datetime.now(UTC)"
        )
    return (instant - _EPOCH) // _MILLISECOND


def from_epoch(millis: int, zone: tzinfo = UTC) -> datetime:
    return (_EPOCH + timedelta(milliseconds=millis)).astimezone(zone)

"""Checks on a schedule's stored form, which another release or a person may have written."""

from typing import Any

from onbeat.model.errors import ConfigError, shown


def check_fields(data: dict[str, Any], **types: type) -> None:
    """Require exactly these fields besides `kind`, each of its type."""
    subject = f"the stored {data['kind']} schedule"
    for name in data:
        # Ignoring a later release's field, such as an end date, would fire at the wrong times.
        if name != "kind" and name not in types:
            raise ConfigError(
                f"{subject} has the unknown field {shown(name)}; "
                "upgrade onbeat if a later release wrote it"
            )
    for name, expected in types.items():
        if name not in data:
            raise ConfigError(f"{subject} has no {name!r}; declare the job again")
        value = data[name]
        if type(value) is not expected:
            raise ConfigError(
                f"{subject} has {name}={shown(value)}, which is not of type {expected.__name__}; "
                "declare the job again"
            )
        if isinstance(value, int) and value.bit_length() > 63:
            raise ConfigError(f"{subject} has {name} beyond 64 bits; declare the job again")

"""What travels with a call beside its arguments: its `meta`, and the carried context variables.

Both are kept in the run's metadata, as JSON.
"""

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any, TypeAlias
from uuid import UUID

import msgspec

from onbeat._core import values
from onbeat._core.errors import ConfigError, short_repr
from onbeat._policy.run_meta import CarriedValue

Carry: TypeAlias = tuple[ContextVar[Any], ...]

# In bytes. A run's metadata is written again with each attempt.
_LARGEST = 4096
_MOST_VARIABLES = 32
_UNSET = object()


def checked_carry(carry: object) -> Carry:
    """Read a scheduler's `carry=`, or raise `ConfigError`."""
    given = tuple(carry) if isinstance(carry, Iterable) else (carry,)
    if len(given) > _MOST_VARIABLES:
        raise ConfigError(f"carry= has {len(given):,} variables; give up to {_MOST_VARIABLES}")
    if wrong := [each for each in given if not isinstance(each, ContextVar)]:
        raise ConfigError(f"carry= has {short_repr(wrong[0])}; give a list of ContextVars")
    by_name: dict[str, ContextVar[Any]] = {}
    for variable in given:
        if by_name.setdefault(variable.name, variable) is not variable:
            raise ConfigError(
                f"two variables in carry= are named {variable.name!r}; their values travel by "
                "name, so rename one"
            )
    return tuple(by_name.values())


def capture(carry: Carry) -> tuple[CarriedValue, ...]:
    """The values of those variables that are set in the caller's context."""
    captured = []
    for variable in carry:
        if isinstance(value := variable.get(_UNSET), UUID):
            captured.append(CarriedValue(variable.name, f'"{value}"', is_uuid=True))
        elif value is not _UNSET:
            text = _as_json(value, f"the carried variable {variable.name!r}")
            captured.append(CarriedValue(variable.name, text))
    return tuple(captured)


def restore(carry: Carry, captured: Iterable[CarriedValue]) -> None:
    """Set the variables. The caller's context must be one run's own, as nothing resets them."""
    by_name = {variable.name: variable for variable in carry}
    for each in captured:
        if variable := by_name.get(each.name):
            value = msgspec.json.decode(each.text)
            variable.set(UUID(value) if each.is_uuid else value)


def checked_meta(meta: object) -> str | None:
    """A call's `meta=` as JSON, or None if it is empty."""
    if meta is not None and not isinstance(meta, Mapping):
        raise ConfigError(f"meta={short_repr(meta)} is not allowed; give a dict")
    return _as_json(dict(meta), "meta") if meta else None


def _as_json(value: object, subject: str) -> str:
    try:
        encoded = values.encode_plain(value, _LARGEST, "it")
        if len(encoded) > _LARGEST:
            raise values.TooLarge(f"{len(encoded):,} bytes")
        values.check_nesting(encoded, subject)
    except RecursionError:
        raise values.recursion_error(subject) from None
    except values.TooLarge as size:
        raise ConfigError(
            f"the {size} of {subject} are over the limit of {_LARGEST:,}; keep only an id there"
        ) from None
    except ConfigError:
        raise
    except values.FAULTS as error:
        raise ConfigError(f"{subject} cannot be kept as JSON: {error}") from None
    return encoded.decode()

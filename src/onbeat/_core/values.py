"""An application's values as JSON: each comes back the same, or is refused.

JSON has fewer types than Python, and a model may hide or rename its fields. So a value is encoded,
decoded again, and compared with the original before it is stored.
"""

import dataclasses
import functools
import json
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from itertools import accumulate
from operator import getitem
from typing import Any, TypeVar

import msgspec

from onbeat._core.errors import ConfigError, short_repr

T = TypeVar("T")

DEFAULT_MAX_PAYLOAD = 1024 * 1024
# How deep JSON may be, so that what one process stores, any other can read. This is half of
# Python's recursion limit, which the depth of a value shares with its reader's own calls.
DEEPEST = 500
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGES = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)

# What encoding or decoding raises for a value or a text that does not fit.
FAULTS = (msgspec.MsgspecError, TypeError, ValueError, OverflowError, RecursionError)

# Stored beside a Pydantic model's fields: those that were left to their defaults, by the path of
# each model within it. A model that is not a JSON object has its value under the second key.
_UNSET, _ROOT = "$unset", "$root"
# Marks a model whose fields are stored by name, although it reads them under aliases.
_BY_NAME = "$by_name"

_SCALARS = frozenset({str, int, bool, type(None)})
_SHORT = frozenset({bool, float, type(None)})
_COLLECTIONS = (list, tuple, set, frozenset)
# An object makes its own, and they hold no data.
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


def _once_for_each_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    return functools.lru_cache(1024)(function)


class TooLarge(ValueError):
    """A value is so far over its limit that it was not encoded."""


class RoundTripError(TypeError):
    """A value would not come back from JSON as it went."""

    def __init__(self, path: str, fault: str) -> None:
        super().__init__(f"{path} {fault}")


def encode(value: object, limit: int) -> bytes:
    """A value as JSON. One of over twice `limit` bytes raises `TooLarge` before it is encoded.

    The caller checks the exact size.
    """
    if _exceeds(value, 2 * limit):
        raise TooLarge(f"more than {2 * limit:,} bytes")
    return _encode(value)


def encode_plain(value: object, limit: int, name: str) -> bytes:
    """Encode a value that has no annotation to be rebuilt from, and so must be plain JSON data."""
    encoded = encode(value, limit)
    if len(encoded) <= limit:
        check_same(value, msgspec.json.decode(encoded), name, annotated=False)
    return encoded


def encode_untyped(value: object, limit: int) -> bytes:
    """Encode a value for a reader whose types are unknown. NaN would arrive as None, so raises."""
    encoded = encode(value, limit)
    if b"null" in encoded:
        json.dumps(msgspec.to_builtins(value, enc_hook=_dump_model, str_keys=True), allow_nan=False)
    return encoded


def decoder_of(kind: Any) -> msgspec.json.Decoder[Any]:
    """A decoder for an annotation. It raises `TypeError` if JSON cannot be decoded as that."""
    return msgspec.json.Decoder(kind, dec_hook=_load_model)


def check_rebuildable(kind: Any) -> None:
    """Raise `TypeError` if no value at all could be rebuilt as `kind`."""
    found = msgspec.inspect.type_info(kind)
    if isinstance(found, msgspec.inspect.Metadata):
        found = found.type
    custom = found.cls if isinstance(found, msgspec.inspect.CustomType) else object
    if custom is not object and not _is_model_class(custom):
        raise _unsupported(custom)


def check_same(given: object, rebuilt: object, name: str, *, annotated: bool = True) -> bool:
    """Raise `RoundTripError` unless `rebuilt` has the types of `given`, and behaves the same.

    Return False if a whole number has become another kind of number, which is allowed.
    The message names the part that differs. It never shows a value, which may be a secret.
    """
    # A stack, because a value may be nested deeper than Python may recurse.
    pending: list[tuple[Any, Any, str]] = [(given, rebuilt, name)]
    compared: set[tuple[int, int]] = set()
    is_exact = True
    while pending:
        old, new, path = pending.pop()
        if old is new or (id(old), id(new)) in compared:
            continue
        if type(old) is not type(new):
            if not _is_widened(old, new):
                raise RoundTripError(path, _change_of_type(old, new, annotated))
            is_exact = False
        elif (pairs := _paired_parts(old, new, path)) is not None:
            # An object's attributes may lead back to it.
            if not isinstance(new, (*_COLLECTIONS, dict)):
                compared.add((id(old), id(new)))
            pending += pairs
        elif fault := _change_of_value(old, new):
            raise RoundTripError(path, fault)
    return is_exact


def _paired_parts(old: Any, new: Any, path: str) -> list[tuple[Any, Any, str]] | None:
    """The parts that are still to be compared, or None if the value has no parts."""
    if isinstance(old, Enum):
        return None
    if isinstance(old, (*_COLLECTIONS, dict)) and len(old) != len(new):
        raise RoundTripError(
            path, "would come back with another length; pass it as it is to arrive"
        )
    if isinstance(old, list | tuple):
        items = enumerate(zip(old, new, strict=True))
        return [
            (was, now, f"{path}[{index}]")
            for index, (was, now) in items
            if not _is_same_scalar(was, now)
        ]
    if isinstance(old, set | frozenset):
        equals = {each: each for each in new}
        altered = iter(new - old)
        return [
            (each, equals[each] if each in equals else next(altered), f"an item of {path}")
            for each in old
        ]
    if isinstance(old, dict):
        pairs = []
        # A TypedDict may come back in another order.
        keys = {key: key for key in new}
        for key, in_its_place in zip(old, new, strict=True):
            new_key = keys.get(key, in_its_place)
            if not _is_same_scalar(old[key], new[new_key]):
                pairs.append((old[key], new[new_key], f"{path}[{short_repr(key)}]"))
            if not _is_same_scalar(key, new_key):
                pairs.append((key, new_key, f"a key of {path}"))
        return pairs
    if _field_names(type(old)) is None:
        return None
    before, after = _attributes_of(old), _attributes_of(new)
    if lost := before.keys() - after.keys():
        raise RoundTripError(
            f"{path}.{min(lost)}", "is not a field, so it would be lost; make it one"
        )
    return [
        (value, after[name], f"{path}.{name}")
        for name, value in before.items()
        if not _is_same_scalar(value, after[name])
    ]


def _is_same_scalar(old: object, new: object) -> bool:
    return type(old) is type(new) and type(old) in _SCALARS and old == new


def _is_widened(old: object, new: object) -> bool:
    """A whole number stands for any number, as `amount: float = 0` does."""
    return type(old) is int and type(new) in (float, Decimal) and old == new


def _change_of_type(old: object, new: object, annotated: bool) -> str:
    """The fault, and its remedy, for a value that would come back as another type."""
    was, becomes = type(old).__name__, type(new).__name__
    remedy = f"convert it to {becomes} yourself" if new is not None else "leave it out"
    if annotated:
        remedy = f"annotate it as {was}, or {remedy}"
    return f"is of type {was}, but would come back as a different {becomes}; {remedy}"


def _change_of_value(old: Any, new: Any) -> str | None:
    """How a value without parts would come back changed, or None if it is the same."""
    if isinstance(old, datetime | time) and old.tzinfo and old.tzinfo.utcoffset(None) is None:
        return (
            f"is in the zone {old.tzinfo}, of which JSON keeps only the offset; "
            "convert it with .astimezone(UTC), and pass the zone's name too if it is needed"
        )
    # `==` overlooks trailing zeros, the sign of zero, offsets and `fold`, and fails for NaN.
    if isinstance(old, float | Decimal):
        is_same = str(old) == str(new)
    elif isinstance(old, datetime | time):
        is_same = old.isoformat() == new.isoformat() and (bool(old.tzinfo) or old.fold == new.fold)
    else:
        is_same = old == new
    if is_same:
        return None
    if hasattr(old, "get_secret_value"):
        return "is a secret, which onbeat does not store; pass an id, and look the secret up there"
    return (
        "would come back with another value, as a field does that is excluded, private, "
        "or changed by a serializer or validator; make it a plain field, or pass it separately"
    )


def _fields_of(value: Any) -> dict[str, Any] | None:
    """The stored fields of a dataclass, attrs class, msgspec struct or Pydantic model."""
    if (names := _field_names(type(value))) is None:
        return None
    extra = getattr(value, "__pydantic_extra__", None) or {}
    return {name: getattr(value, name, None) for name in names} | extra


@_once_for_each_class
def _field_names(kind: Any) -> tuple[str, ...] | None:
    if _is_model_class(kind):
        return tuple(kind.model_fields)
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if issubclass(kind, msgspec.Struct):
        return tuple(kind.__struct_fields__)
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    return None


def _attributes_of(value: Any) -> dict[str, Any]:
    """An object's fields and whatever else was set on it, but for locks and cached properties."""
    others = getattr(value, "__dict__", {}) | (getattr(value, "__pydantic_private__", None) or {})
    cached = functools.cached_property  # noqa: TID251
    fields = _fields_of(value) or {}
    return {
        name: each
        for name, each in others.items()
        if name not in fields and not name.startswith("__") and not isinstance(each, _LOCKS)
        if not isinstance(getattr(type(value), name, None), cached)
    } | fields


def _exceeds(value: object, size: int) -> bool:
    """Whether a value's JSON is sure to have over `size` bytes.

    It looks at `size` parts at most.
    """
    levels: list[Iterator[Any]] = [iter([value])]
    while levels and size >= 0:
        for each in levels[-1]:
            kind = type(each)
            if kind is int:
                size -= each.bit_length() // 4
            elif isinstance(each, str | bytes | bytearray | memoryview):
                size -= len(each)
            elif kind not in _SHORT and (parts := _parts_of(each)):
                size -= len(parts)
                levels.append(_with_keys(parts) if isinstance(parts, dict) else iter(parts))
                break
        else:
            levels.pop()
        if len(levels) > 2 * DEEPEST:
            raise RecursionError
    return size < 0


def _parts_of(value: Any) -> Any:
    if isinstance(value, (*_COLLECTIONS, dict)):
        return value
    fields = _fields_of(value)
    return fields and list(fields.values())


def _with_keys(mapping: dict[Any, Any]) -> Iterator[Any]:
    yield from mapping
    yield from mapping.values()


def _is_model_class(kind: Any) -> bool:
    """Whether it is a Pydantic model. Pydantic is no dependency, so they are known by a method."""
    return hasattr(kind, "model_validate_json")


def _dump_model(value: Any) -> Any:
    """msgspec's hook for types that it does not know: a Pydantic model as plain data."""
    if not _is_model_class(type(value)):
        raise TypeError(
            f"a {type(value).__name__} cannot be stored as JSON; "
            "pass plain data, a dataclass or an id"
        )
    models = list(_models_in(value))
    kinds = {type(model) for _, model in models}
    by_alias = all(map(_reads_what_it_writes, kinds))
    data = value.model_dump(mode="json", by_alias=by_alias, round_trip=True, warnings=False)
    marks: dict[str, Any] = {}
    # For `exclude_unset`. Leaving the fields out would have the worker make its own defaults.
    if unset := {
        path: names
        for path, model in models
        if (names := sorted({*(_field_names(type(model)) or ())} - model.model_fields_set))
    }:
        marks[_UNSET] = unset
    fields = (field for kind in kinds for field in kind.model_fields.values())
    if not by_alias and any(field.validation_alias for field in fields):
        marks[_BY_NAME] = True
    if not marks:
        return data
    return (data if isinstance(data, dict) else {_ROOT: data}) | marks


@_once_for_each_class
def _reads_what_it_writes(kind: Any) -> bool:
    """Whether a model has the same aliases for input as for output."""
    return all(
        each.serialization_alias == each.validation_alias for each in kind.model_fields.values()
    )


def _load_model(kind: Any, data: Any) -> Any:
    """msgspec's hook for types that it does not know: the reverse of `_dump_model`."""
    if kind is object:
        return data
    if not _is_model_class(kind):
        raise _unsupported(kind)
    unset, options = {}, {}
    if isinstance(data, dict):
        unset = data.pop(_UNSET, {})
        if data.pop(_BY_NAME, False):
            options = {"by_name": True, "by_alias": False}
        if unset or options:
            data = data.get(_ROOT, data)
    rebuilt = _validated(kind, data, options, {name for each in unset.values() for name in each})
    if unset:
        for path, model in _models_in(rebuilt):
            model.model_fields_set.difference_update(unset.get(path, ()))
    return rebuilt


def _validated(kind: Any, data: Any, options: dict[str, bool], unset: set[str]) -> Any:
    """A model built from `data`. `unset` has the fields that were left to their defaults."""
    try:
        return kind.model_validate_json(_encode(data), **options)
    except ValueError as error:
        if not hasattr(error, "errors"):
            raise
        faults = error.errors()
    # Pydantic does not check defaults, so `note: str = None` is a common way to say "optional".
    defaults = [
        fault["loc"]
        for fault in faults
        if fault["input"] is None and unset.intersection(fault["loc"][-1:])
    ]
    if len(defaults) == len(faults):
        with suppress(LookupError, TypeError):
            for *steps, name in defaults:
                del functools.reduce(getitem, steps, data)[name]
            return _validated(kind, data, options, set())
    # Not the error itself, which shows the values.
    where = ".".join(map(str, (kind.__name__, *faults[0]["loc"])))
    raise ValueError(f"{where} is not valid: {faults[0]['msg']}")


def _models_in(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each Pydantic model within a value, with its path."""
    if _field_names(type(value)) is not None and _is_model_class(type(value)):
        yield path, value
    parts: Iterable[tuple[object, Any]]
    if isinstance(value, list | tuple | dict):
        parts = enumerate(value.values() if isinstance(value, dict) else value)
    else:
        parts = (_fields_of(value) or {}).items()
    for step, part in parts:
        if type(part) not in _SCALARS:
            yield from _models_in(part, f"{path}.{step}")


def _unsupported(kind: Any) -> TypeError:
    return TypeError(
        f"a {getattr(kind, '__name__', kind)} cannot be rebuilt from JSON; "
        "use plain data, a dataclass or an id"
    )


_encode = msgspec.json.Encoder(enc_hook=_dump_model).encode


def check_nesting(json: bytes, what: str, *, wrapped: bool = False) -> None:
    """Raise `ConfigError` if `json` is nested too deeply. `what` names it in the error.

    `wrapped` says that the outermost level only holds the values that count.
    """
    if json.count(b"[") + json.count(b"{") <= DEEPEST:
        return
    marks = json.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _ALL_BUT_STRUCTURE)
    outside_strings = b"".join(marks.split(b'"')[::2])
    depth = max(accumulate(map(_DEPTH_CHANGES.__getitem__, outside_strings)), default=0)
    if wrapped:
        depth -= 1
    if depth > DEEPEST:
        raise _too_deep(what, f"is nested {depth:,} levels deep")


def recursion_error(what: str) -> ConfigError:
    """The error to raise in place of a `RecursionError` from encoding `what`."""
    return _too_deep(what, "contains itself, or is nested beyond Python's recursion limit")


def _too_deep(what: str, fault: str) -> ConfigError:
    return ConfigError(f"{what} {fault}; flatten it to {DEEPEST} levels or fewer")

"""Encodes a task's arguments and result as JSON, by its annotations, and a run's state too.

A payload is a JSON object by parameter name, or an array of positional arguments. A decorator can
tell how its arguments were passed, so the object of a decorated task starts with one space for each
that came by position. To every other reader of the payload, those spaces mean nothing.
"""

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from inspect import Parameter
from typing import Any, NamedTuple, Self, get_args, get_origin

import msgspec
from msgspec.structs import asdict

from onbeat._core import values
from onbeat._core.errors import ConfigError, RunFailed
from onbeat._core.runtime import cached_property
from onbeat._core.signatures import (
    POSITIONAL,
    VARIADIC,
    accepted_by,
    is_decorated,
    is_required,
    most_positional,
    possible_bindings,
    resolve_annotation,
    returns_nothing,
)
from onbeat._core.values import check_nesting, recursion_error
from onbeat._core.verdicts import FailForGood

_LARGEST_STATE = 1024 * 1024
# The attribute in which a wrapper that hides a function's signature names that function.
RESULT_FROM = "_onbeat_result_from"


class Encoded(NamedTuple):
    """A result that another process has encoded, or else why it could not."""

    text: str
    refused: bool = False


class _Types(NamedTuple):
    """The decoders that a task's annotations give."""

    arguments: msgspec.json.Decoder[Any]
    result: msgspec.json.Decoder[Any]
    # The parameters for which no value can be stored, each with the reason.
    unusable: dict[str, str]


class Codec:
    """Encodes the calls and results of one task, and refuses any that would not arrive the same."""

    def __init__(self, function: Callable[..., Any], task: str, limit: int) -> None:
        self._function = function
        self._task = task
        self._limit = limit
        self._by_limit: dict[int, Self] = {}
        self._is_decorated = is_decorated(function)
        self._signature = accepted_by(function)
        self._most_positional = most_positional(function)
        parameters = self._signature.parameters.values()
        self._positional = tuple(each.name for each in parameters if each.kind in POSITIONAL)
        self._takes_names_only = all(
            each.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
            for each in parameters
        )
        # A decorator may supply any of them, so there only the call itself can tell.
        self._required = {
            each.name for each in parameters if is_required(each) and not self._is_decorated
        }
        self._optional = tuple(each.name for each in parameters if each.name not in self._required)

    def limited_to(self, limit: int) -> Self:
        """The same codec, with this limit on the bytes of a call or a result."""
        if limit == self._limit:
            return self
        if limit not in self._by_limit:
            self._by_limit[limit] = type(self)(self._function, self._task, limit)
        return self._by_limit[limit]

    def parameters(self) -> tuple[tuple[str, bool], ...] | None:
        """Each parameter's name and whether it is required, or None if it takes any arguments."""
        if any(each.kind in VARIADIC for each in self._signature.parameters.values()):
            return None
        return tuple((name, name in self._required) for name in self._signature.parameters)

    def check(self) -> None:
        """Raise `ConfigError` if the task can never be enqueued."""
        for name, reason in self._types.unusable.items():
            if name in self._required:
                raise ConfigError(f"task {self._task!r} cannot be enqueued: {reason}")

    def encode(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
        """The payload of a call.

        It raises `ConfigError` unless the task would get the same back.
        """
        try:
            payload = self._payload_of(args, kwargs)
        except RecursionError:
            raise recursion_error(f"an argument of task {self._task!r}") from None
        except values.TooLarge as error:
            raise _too_large(str(error), self._limit, self._task) from None
        except values.FAULTS as error:
            raise ConfigError(f"these arguments do not fit task {self._task!r}: {error}") from None
        text = checked_arguments(payload, self._limit, self._task)
        if self._is_decorated:
            return "{" + " " * min(len(args), len(self._positional)) + text[1:]
        return text

    def decode(self, payload: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments in a payload. A misfit raises `FailForGood`."""
        given, by_position = self._decode_by_name(payload)
        if self._takes_names_only and not self._is_decorated:
            return (), given
        if by_position is None:
            # The spaces after the opening brace.
            by_position = len(payload) - len(payload[1:].lstrip(" ")) - 1
        return self._as_call(given, min(by_position, self._most_positional))

    def arguments(self, payload: str) -> dict[str, Any]:
        """The arguments in a payload by parameter name, and the defaults of the others."""
        given, _ = self._decode_by_name(payload)
        return {
            name: given.get(name, each.default)
            for name, each in self._signature.parameters.items()
            if name in given or each.default is not Parameter.empty
        }

    def encode_result(self, value: object) -> str:
        """A result as JSON. It raises `ConfigError` unless the caller would get the same back."""
        if isinstance(value, Encoded):
            if value.refused:
                raise ConfigError(value.text)
            return value.text
        try:
            encoded = values.encode(value, self._limit)
            text = _checked_size(encoded, self._limit, self._task)
            check_nesting(encoded, "it")
            values.check_same(value, self._types.result.decode(encoded), "result")
        except RecursionError:
            raise recursion_error("its result was not kept: it") from None
        except values.TooLarge as error:
            reason = _too_large(str(error), self._limit, self._task)
            raise ConfigError(f"its result was not kept: {reason}") from None
        except Exception as error:  # Encoding can run the value's own code.
            raise ConfigError(f"its result was not kept: {error}") from None
        return text

    @cached_property
    def has_result(self) -> bool:
        """Whether the task may return anything but None."""
        return not returns_nothing(getattr(self._function, RESULT_FROM, self._function))

    def decode_result(self, text: str) -> Any:
        """A stored result, as its annotation says. A misfit raises `RunFailed`."""
        try:
            return self._types.result.decode(text)
        except values.FAULTS as error:
            raise RunFailed(f"the result does not fit the task's annotation: {error}") from None

    def _decode_by_name(self, payload: str) -> tuple[dict[str, Any], int | None]:
        """With the arguments comes their number, if the payload is an array."""
        try:
            if payload[:1] != "[":
                return self._decode_arguments(payload), None
            positional = msgspec.json.decode(payload, type=list[msgspec.Raw])
            named = self._payload_of(tuple(positional), {}, raw=True)
            return self._decode_arguments(named), len(positional)
        except values.FAULTS as error:
            raise FailForGood(f"its stored arguments no longer decode: {error}") from None

    def _payload_of(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, raw: bool = False
    ) -> bytes:
        """Encode the first binding of the arguments that survives a round trip.

        `raw` arguments are JSON already, so there is nothing to compare them with.
        """
        bindings = self._bindings(args, kwargs)
        faults, widened = [], []
        for given in bindings:
            payload = values.encode(given, self._limit)
            if len(payload) > self._limit and not raw:
                return payload
            try:
                rebuilt = self._decode_arguments(payload)
                # False where a number would arrive as another type, such as 1 as 1.0.
                exact = [
                    values.check_same(given[name], rebuilt[name], name) for name in given if not raw
                ]
            except values.FAULTS as fault:
                faults.append(fault)
                continue
            if all(exact):
                return payload
            widened.append((given, payload))
        # A number is converted only if it is certain which parameter will get it.
        if widened and widened[0][0] is bindings[0] and len(widened) == 1:
            return widened[0][1]
        if faults:
            raise faults[0]
        raise TypeError("its decorator hides which parameter gets each number; pass them by name")

    def _bindings(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> list[Mapping[str, Any]]:
        """The ways to name a call's arguments, the likeliest first."""
        gives_all_by_position = (
            len(args) == len(self._positional) == len(self._signature.parameters)
        )
        if gives_all_by_position and not kwargs:
            # The usual call, for which `bind` would take longer than all the rest.
            return [dict(zip(self._positional, args, strict=True))]
        if not self._is_decorated:
            return [self._signature.bind(*args, **kwargs).arguments]
        return list(possible_bindings(self._signature, args, kwargs, self._can_take))

    def _can_take(self, parameter: Parameter, _: object) -> bool | None:
        """Whether a stored value may go to this parameter, or None if it has no annotation."""
        if parameter.annotation is Parameter.empty:
            return None
        return parameter.name not in self._types.unusable

    def _decode_arguments(self, payload: bytes | str) -> dict[str, Any]:
        types = self._types
        given = asdict(types.arguments.decode(payload))
        for name in self._optional:
            if given[name] is msgspec.UNSET:
                del given[name]
        for name in types.unusable:
            if name in given:
                raise TypeError(types.unusable[name])
        return given

    def _as_call(
        self, given: dict[str, Any], by_position: int
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Split named values into `args` and `kwargs`, the first `by_position` going in `args`."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        parameters = self._signature.parameters
        # Whatever precedes such an argument can only be passed by position too.
        kinds = Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL
        order = {name: place for place, name in enumerate(parameters)}
        last = max((order[name] for name in given if parameters[name].kind in kinds), default=-1)
        for name, parameter in parameters.items():
            if name not in given:
                if order[name] < last and parameter.default is not Parameter.empty:
                    args.append(parameter.default)
            elif parameter.kind is Parameter.VAR_POSITIONAL:
                args += given[name]
            elif parameter.kind is Parameter.VAR_KEYWORD:
                kwargs |= given[name]
            elif parameter.kind in POSITIONAL and (order[name] <= last or len(args) < by_position):
                args.append(given[name])
            else:
                kwargs[name] = given[name]
        return tuple(args), kwargs

    @cached_property
    def _types(self) -> _Types:
        """The decoders, built on first use, when the names in the annotations have been defined."""
        signature = accepted_by(self._function)
        fields: list[Any] = []
        unusable = {}
        for name, parameter in signature.parameters.items():
            try:
                kind = self._type_of(parameter.annotation, f"the parameter {name!r}")
            except ConfigError as error:
                kind, unusable[name] = Any, str(error)
            if parameter.kind is Parameter.VAR_POSITIONAL:
                kind = tuple[kind, ...]  # type: ignore[valid-type]
            elif parameter.kind is Parameter.VAR_KEYWORD:
                kind = dict[str, kind]  # type: ignore[valid-type]
            fields.append((name, kind) if name in self._required else (name, kind, msgspec.UNSET))
        record = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
        try:
            result = self._type_of(signature.return_annotation, "the result")
        except ConfigError:
            result = Any  # Plain data still comes back the same, and any other is refused.
        return _Types(values.decoder_of(record), values.decoder_of(result), unusable)

    def _type_of(self, annotation: Any, subject: str) -> Any:
        try:
            kind = resolve_annotation(annotation, self._function)
            # A plain function may return what its run goes on to await.
            if get_origin(kind) in (Awaitable, Coroutine):
                kind = get_args(kind)[-1]
        except Exception as error:  # An annotation is code.
            raise _unreadable(subject, error) from None
        try:
            values.decoder_of(kind)
            values.check_rebuildable(kind)
        except NameError as error:  # In the annotation of a dataclass's field.
            raise _unreadable(subject, error) from None
        except TypeError as error:
            raise ConfigError(f"{subject} has a type that JSON cannot keep: {error}") from None
        return kind


def encode_state(state: dict[str, Any]) -> str:
    """A run's state as JSON. It raises `ConfigError` unless the next run would get the same."""
    try:
        encoded = values.encode_plain(state, _LARGEST_STATE, "state")
        if len(encoded) > _LARGEST_STATE:
            raise values.TooLarge(f"{len(encoded):,} bytes")
        check_nesting(encoded, "it")
    except RecursionError:
        raise recursion_error("the run's state") from None
    except values.TooLarge as size:
        raise ConfigError(
            f"the run's state cannot be kept as JSON: its {size} are over the limit of "
            f"{_LARGEST_STATE:,}; keep the data elsewhere, and only its id here"
        ) from None
    except values.FAULTS as error:
        raise ConfigError(f"the run's state cannot be kept as JSON: {error}") from None
    return encoded.decode()


def checked_arguments(payload: bytes, limit: int, task: str, *, adjustable: bool = True) -> str:
    """A payload as text, or `ConfigError` if it is too large or too deeply nested.

    `adjustable` says whether the error may suggest raising `max_payload`.
    """
    text = _checked_size(payload, limit, task, adjustable)
    check_nesting(payload, f"an argument of task {task!r}", wrapped=True)
    return text


def _checked_size(payload: bytes, limit: int, task: str, adjustable: bool = True) -> str:
    if len(payload) > limit:
        raise _too_large(f"{len(payload):,} bytes", limit, task, adjustable)
    return payload.decode()


def _too_large(size: str, limit: int, task: str, adjustable: bool = True) -> ConfigError:
    return ConfigError(
        f"{size} of JSON for task {task!r} are over the limit of {limit:,}; "
        "pass an id or a file's name in place of the data"
        + (", or raise max_payload" if adjustable else "")
    )


def _unreadable(subject: str, error: Exception) -> ConfigError:
    return ConfigError(
        f"the annotation of {subject} cannot be read: {error}; "
        "import that type at the top of its module, outside TYPE_CHECKING"
    )

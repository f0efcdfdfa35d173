"""Lock names, and templates that make them from a function's arguments."""

import re
from collections.abc import Callable
from inspect import Parameter
from numbers import Number
from string import Formatter
from typing import Any

from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.signatures import accepted_by, is_decorated, possible_bindings, resolve_annotation
from onbeat._core.validation import checked_name

_MAX_LENGTH = 255
_DEFAULT_REPR = re.compile(r" at 0x[0-9a-fA-F]+>")


def checked_lock_name(name: object) -> str:
    """Return the name, or raise `ConfigError` if no store could keep it whole."""
    text = checked_name(name, "name", _MAX_LENGTH)
    if text.endswith(" "):
        raise ConfigError(
            f"name={short_repr(name)} ends with a space, which MySQL and MariaDB ignore; remove it"
        )
    return text


def checked_prefix(prefix: object) -> str:
    return checked_name(prefix, "prefix", _MAX_LENGTH)


def fixed_name(text: str) -> str | None:
    """The lock that a text names, or None if it has fields to fill in."""
    if "{" not in text and "}" not in text:
        return text
    try:
        return None if _fields(text) else text.format()
    except ValueError:
        # No decorator takes an unpaired brace, so it can have no other meaning.
        return text


def escaped(name: str) -> str:
    """The text that names this very lock."""
    return name.replace("{", "{{").replace("}", "}}")


def _fields(text: str) -> list[str]:
    parts = [part for part in Formatter().parse(text) if part[1] is not None]
    for *_, conversion in parts:
        # It raises `ValueError` for one that Python does not have.
        Formatter().convert_field("", conversion)
    return [field or "" for _, field, _, _ in parts]


class NameTemplate:
    """A lock's name, such as "order-{order.id}", to be filled in from a function's arguments."""

    def __init__(self, text: str, function: Callable[..., Any], what: str = "lock name") -> None:
        """`what` is the errors' word for the name, since a task's partition is made so too."""
        self._text = text
        self._subject = f"the {what} {short_repr(text)}"
        self._what = what
        try:
            fields = _fields(text)
        except ValueError as error:
            raise self._template_error(f"is not a template ({error})") from None
        self._fixed = None if fields else text.format()
        if not fields:
            return
        self._function = function
        self._is_decorated = is_decorated(self._function)
        self._signature = accepted_by(self._function)
        self._fields = {re.split(r"[.\[]", field)[0] for field in fields}
        for field in sorted(self._fields):
            if field not in self._signature.parameters:
                known = ", ".join(self._signature.parameters) or "none"
                raise self._template_error(
                    f"uses {{{field}}}, but the function's parameters are {known}"
                )

    def fill(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """The name of the lock that a call with these arguments takes."""
        if self._fixed is not None:
            return self._fixed
        arguments = self._arguments_by_name(args, kwargs)
        try:
            name = self._text.format_map(arguments)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ConfigError(f"{self._subject} does not fit these arguments: {error}") from error
        if _DEFAULT_REPR.search(name):
            raise ConfigError(
                f"the {self._what} {short_repr(name)} holds a memory address, so each process "
                "would make a different one; use a field of that object, such as {order.id}"
            )
        return name

    def _arguments_by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if not self._is_decorated:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return bound.arguments
        # A decorator may add arguments in front, so a call can fit the signature in several ways.
        defaults = self._signature.bind_partial()
        defaults.apply_defaults()
        bindings = possible_bindings(self._signature, args, kwargs, self._could_take)
        candidates = [defaults.arguments | each for each in bindings]
        complete = [each for each in candidates if self._fields <= each.keys()]
        first, *others = complete or candidates[:1]
        for field in sorted(self._fields):
            if any(each[field] is not first[field] for each in others):
                raise ConfigError(
                    f"{self._subject} cannot tell which argument is "
                    f"{field}, as a decorator may add some in front; pass {field}= by name, or "
                    "annotate the parameters before it"
                )
        return first

    def _could_take(self, parameter: Parameter, value: object) -> bool | None:
        """Whether the value suits the parameter's annotation, or None if that cannot be told."""
        if parameter.name in ("self", "cls"):
            return True
        try:
            kind = resolve_annotation(parameter.annotation, self._function)
            if kind is Any:
                return None
            # A number, or text, often stands in for another type. A connection has no stand-in.
            is_plain = not isinstance(kind, type) or issubclass(kind, Number | str)
            return is_plain or isinstance(value, kind)
        except Exception:  # An annotation is code, and not every class allows `isinstance`.
            return None

    def _template_error(self, what: str) -> ConfigError:
        return ConfigError(f"{self._subject} {what}; write {{{{ and }}}} for plain braces")

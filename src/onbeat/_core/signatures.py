"""What an application's callable accepts, whatever decorators and partials stand around it."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from inspect import Parameter, Signature
from itertools import pairwise, takewhile
from types import CodeType, NoneType, SimpleNamespace
from typing import Any, get_type_hints

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # By default every name in an annotation must be defined already.
    _LENIENTLY: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _LENIENTLY: dict[str, Any] = {}

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

_MOST_LAYERS = 100
_ANYTHING = Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> Signature:
    """`inspect.signature`, but it allows annotations that name what is not defined yet."""
    return inspect.signature(function, follow_wrapped=follow_wrapped, **_LENIENTLY)


def layers_of(function: Any) -> Iterator[Callable[..., Any]]:
    """The callable, and then each one that it stands for, down to the code that does the work."""
    for _ in range(_MOST_LAYERS):
        yield function
        if isinstance(function, partial):
            function = function.func
        elif inner := getattr(function, "__func__", None) or getattr(function, "__wrapped__", None):
            function = inner
        elif inspect.isfunction(type(function).__call__) and not inspect.isclass(function):
            function = type(function).__call__
        else:
            return


def is_decorated(function: Callable[..., Any]) -> bool:
    """Whether any layer of the callable wraps another, as `functools.wraps` marks it."""
    return any(hasattr(layer, "__wrapped__") for layer in layers_of(function))


def accepted_by(function: Callable[..., Any]) -> Signature:
    """What a call may give: the parameters that a decorator names, then those it passes on."""
    inner = _signature_or_anything(function, follow_wrapped=True)
    if not is_decorated(function):
        return inner
    if not inspect.ismethod(function) and (wrapped := getattr(function, "__wrapped__", None)):
        inner = accepted_by(wrapped)
    own = _signature_or_anything(function, follow_wrapped=False).parameters
    named = {name: each for name, each in own.items() if each.kind not in VARIADIC}
    for name in named.keys() & inner.parameters.keys():
        if named[name].annotation is Parameter.empty:
            named[name] = named[name].replace(annotation=inner.parameters[name].annotation)
    # The wrapper has *args or **kwargs, through which it passes the rest on.
    if len(named) < len(own):
        named |= {name: each for name, each in inner.parameters.items() if name not in named}
    # Sorted by kind. A default may precede a parameter with none, which a decorator may supply.
    return Signature(
        sorted(named.values(), key=lambda each: each.kind),
        return_annotation=inner.return_annotation,
        __validate_parameters__=False,
    )


def most_positional(function: Callable[..., Any]) -> int:
    """How many arguments its outermost layer takes by position."""
    own = _signature_or_anything(function, follow_wrapped=False).parameters.values()
    kinds = [each.kind for each in own]
    if Parameter.VAR_POSITIONAL in kinds:
        return sys.maxsize
    return sum(kind in POSITIONAL for kind in kinds)


def possible_bindings(
    signature: Signature,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    takes: Callable[[Parameter, Any], bool | None],
) -> Iterator[dict[str, Any]]:
    """The ways to name the arguments of a call to a decorated function, the likeliest first.

    A decorator may put arguments of its own in front, and nothing shows whether it does. `takes`
    says whether a value can be meant for a parameter, or None if there is no telling.
    """
    parameters = list(signature.parameters.values())
    has_var_args = any(each.kind is Parameter.VAR_POSITIONAL for each in parameters)
    while True:
        rest = Signature(parameters, __validate_parameters__=False)
        given = rest.bind_partial(*args, **kwargs).arguments
        by_position = list(
            takewhile(lambda each: each.kind in POSITIONAL and each.name not in kwargs, parameters)
        )
        has_room = len(by_position) > (0 if has_var_args else len(args))
        if not (args and has_room and is_required(by_position[0])):
            yield given
            return
        is_meant = takes(by_position[0], args[0])
        if is_meant is not False:
            yield given
        if is_meant and all(each.name in given for each in parameters if is_required(each)):
            return
        # Try again, supposing that a decorator supplies the first parameter.
        del parameters[0]


def is_required(parameter: Parameter) -> bool:
    """Whether a call must give this parameter a value."""
    return parameter.default is Parameter.empty and parameter.kind not in VARIADIC


def resolve_annotation(annotation: Any, function: Callable[..., Any]) -> Any:
    """The type that one of the function's annotations stands for. It may raise any exception."""
    if annotation is Parameter.empty:
        return Any
    *_, body = layers_of(function)
    module = sys.modules.get(getattr(body, "__module__", None) or "")
    names = getattr(body, "__globals__", None) or getattr(module, "__dict__", {})
    type_parameters = {each.__name__: each for each in getattr(body, "__type_params__", ())}
    holder = SimpleNamespace(__annotations__={"value": annotation})
    return get_type_hints(holder, names, type_parameters, include_extras=True)["value"]


def returns_nothing(function: Callable[..., Any]) -> bool:
    """Whether its annotation, or else the code beneath its decorators, shows that it gives None."""
    with suppress(Exception):  # An annotation is code.
        if resolve_annotation(accepted_by(function).return_annotation, function) is NoneType:
            return True
    *_, body = layers_of(function)
    code = getattr(body, "__code__", None)
    return isinstance(code, CodeType) and all(
        _returns_none(before, each)
        for before, each in pairwise(dis.get_instructions(code))
        if each.opname.startswith("RETURN_") and each.opname != "RETURN_GENERATOR"
    )


def _returns_none(before: dis.Instruction, returning: dis.Instruction) -> bool:
    if returning.opname == "RETURN_CONST":
        return returning.argval is None
    # A jump may bring another value.
    is_constant = before.opname == "LOAD_CONST"
    return is_constant and before.argval is None and not returning.is_jump_target


def _signature_or_anything(function: Callable[..., Any], *, follow_wrapped: bool) -> Signature:
    try:
        return signature_of(function, follow_wrapped=follow_wrapped)
    except ValueError:  # Some built-in functions have none.
        return _ANYTHING

"""Reading a request's values into structs, and writing a reply's JSON."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from msgspec import Raw, Struct, inspect
from starlette.datastructures import QueryParams

from onbeat.model.errors import ConfigError, shown
from onbeat.model.options import refuse_unknown
from onbeat.web.refusals import Refusal

S = TypeVar("S", bound=Struct)

_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)
_WANTED: dict[type, str] = {
    inspect.StrType: "text",
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.BoolType: "true or false",
    inspect.DateTimeType: "an instant with its zone, such as 2030-01-31T08:00:00Z",
    inspect.DictType: "an object",
}

_fields = cache(msgspec.structs.fields)


def json_reply(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def read_body(request: Request, most: int) -> bytes:
    """It stops reading at the limit, whatever length was announced."""
    too_large = Refusal(
        413,
        f"the request's body is too large; send at most {most:,} bytes",
        {"Connection": "close"},
    )
    announced = request.headers.get("content-length", "")
    if announced.isdecimal() and float(announced) > most:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        if len(body) + len(chunk) > most:
            raise too_large
        body += chunk
    return bytes(body)


def from_body(body: bytes, shape: type[S]) -> S:
    """No body is the same as `{}`."""
    try:
        given = msgspec.json.decode(body.decode().strip() or "{}", type=dict[str, Raw])
    except _UNREADABLE as error:
        raise ConfigError(f"the body cannot be read ({error}); send one JSON object") from None
    texts = {name: bytes(raw).decode() for name, raw in given.items()}
    return _built(shape, texts, lambda text, kind: msgspec.json.decode(text, type=kind))


def from_query(query: QueryParams, shape: type[S]) -> S:
    """An empty value is the same as none. A list is given with commas, or by repeating its name."""
    lists = {each.name for each in _fields(shape) if _is_list(each.type)}
    for name in query.keys() - lists:
        if len(query.getlist(name)) > 1:
            raise ConfigError(f"{shown(name)} is in the query more than once; give it once")

    def convert(text: str, kind: Any) -> Any:
        if kind in (str, str | None):
            return text  # Even if it is "null".
        return msgspec.convert(text.split(",") if _is_list(kind) else text, kind, strict=False)

    texts = {name: ",".join(filter(None, query.getlist(name))) for name in query}
    return _built(shape, {name: text for name, text in texts.items() if text}, convert)


def _built(shape: type[S], texts: Mapping[str, str], convert: Callable[[str, Any], Any]) -> S:
    fields, values = {each.name: each for each in _fields(shape)}, {}
    if texts and not fields:
        raise ConfigError(f"there is no option {shown(next(iter(texts)))}; send no body")
    refuse_unknown((name[:80] for name in texts), fields)
    for name, field in fields.items():
        if name in texts:
            try:
                values[name] = convert(texts[name], field.type)
            except _UNREADABLE:
                given = name if name == "token" else f"{name}={shown(texts[name])}"
                raise ConfigError(f"{given} is not allowed; use {_wanted(field.type)}") from None
        elif field.required:
            raise ConfigError(f"{name} is missing; give {_wanted(field.type)}")
    return shape(**values)


@cache
def _is_list(kind: Any) -> bool:
    return isinstance(inspect.type_info(kind), inspect.VarTupleType)


def _wanted(kind: Any) -> str:
    return _in_words(inspect.type_info(kind))


def _in_words(kind: inspect.Type) -> str:
    match kind:
        case inspect.Metadata():
            return _in_words(kind.type)
        case inspect.UnionType():
            choices = [each for each in kind.types if not isinstance(each, inspect.NoneType)]
            return " or ".join(map(_in_words, choices))
        case inspect.LiteralType():
            return " or ".join(map(repr, kind.values))
        case inspect.IntType(ge=int(least), le=int(most)):
            return f"a whole number from {least:,} to {most:,}"
        case inspect.ListType(item_type=inspect.AnyType()):
            return "a list"
        case inspect.VarTupleType():
            return f"{_in_words(kind.item_type)}, or several with commas between"
        case inspect.ListType():
            return f"a list of {_in_words(kind.item_type)}"
    return _WANTED.get(type(kind), "another value")

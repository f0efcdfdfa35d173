"""Turns typed functions into REST operations, and describes them in an OpenAPI document.

A function's first parameter is the `Visitor`. Then come the values in the path, by name, and
`body`. Its keyword-only parameters are the query. The same msgspec types read the request, write
the reply and give the schemas, so the document cannot drift from the code.

The document shows the functions' docstrings, and the names and docstrings of their structs.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version
from typing import Annotated, Any, TypeAlias, TypeVar
from urllib.parse import unquote

import msgspec
from msgspec import Meta, Struct
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response

from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.operations import RunPosition
from onbeat.admin.access import LARGEST_PAGE, cut_page, read_page_token
from onbeat.admin.records import Page
from onbeat.web.access import CSRF_HEADER, admit
from onbeat.web.http import (
    API,
    Problem,
    from_body,
    from_query,
    json_reply,
    read_body,
    run_in_thread,
)

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_LIMIT = 100
# Room for the largest arguments, even as JSON text within JSON.
MOST_BYTES = 3 * 1024 * 1024

Limit: TypeAlias = Annotated[int, Meta(ge=1, le=LARGEST_PAGE, description="The most items.")]
After: TypeAlias = Annotated[str, Meta(description="The `next` of the page before.")]
AwareDatetime: TypeAlias = Annotated[datetime, Meta(tz=True)]
_NamespaceParameter = Annotated[str, Meta(description="By default, the console's own.")]
_NameParameter = Annotated[str, Meta(description="The name, if the path has `-` in its place.")]

_ERRORS = {
    "400": "A value is wrong.",
    "401": "The token is missing or wrong.",
    "403": f"The token's role may not do this. With a session, a write also needs {CSRF_HEADER}.",
    "404": "There is no such job, run, node or namespace.",
    "409": "It is no longer as you read it, or its name is taken. Nothing was changed.",
    "413": f"The body has more than {MOST_BYTES:,} bytes.",
    "429": "Too many wrong tokens came from this address. See Retry-After.",
    "503": "The store did not answer. The outcome of a write is unknown.",
    "default": "Another error.",
}


class Changed(Struct, frozen=True):
    """False if it was so already, or could no longer be done."""

    changed: bool


class Counted(Struct, frozen=True):
    """How many runs or windows it applied to."""

    changed: bool
    count: int


class Created(Struct, frozen=True):
    """The id of the run."""

    id: str


def count_reply(count: int) -> Counted:
    """Return the reply for an action that applied to `count` runs or windows."""
    return Counted(count > 0, count)


def paged(
    records: Iterable[T], position_of: Callable[[T], RunPosition], after: str, limit: int
) -> Page[T]:
    """Return one page of a listing that `Admin` returns whole."""
    ordered = sorted(records, key=position_of)
    beyond = read_page_token(after or None)
    rest = [each for each in ordered if not beyond or position_of(each) > beyond]
    items, following = cut_page(rest, limit, position_of)
    return Page(items=items, next=following, total=len(ordered))


class NoBody(Struct, frozen=True):
    """The type of the body of an operation that takes none."""


@dataclass(frozen=True)
class Operation:
    """One method on one path, with the function that handles it."""

    method: str
    path: str
    handler: Callable[..., Any]
    for_operators: bool
    # The types of the path's values, the query, the body and the reply.
    path_values: type[Struct]
    query: type[Struct]
    body: type[Struct]
    reply: Any

    async def answer(self, request: Request) -> Response:
        """Admit the visitor, read the request, and call the handler on a thread."""
        visitor = await admit(request, "operator" if self.for_operators else "viewer")
        body = b"" if self.method == "GET" else await read_body(request, MOST_BYTES)
        return await run_in_thread(
            lambda: json_reply(self.handler(visitor, **self._arguments(request, body)))
        )

    def _arguments(self, request: Request, body: bytes) -> dict[str, Any]:
        """Return the handler's keyword arguments, from the query, the path and the body."""
        query = msgspec.structs.asdict(from_query(request.query_params, self.query))
        path_values = {part: unquote(text) for part, text in request.path_params.items()}
        # `admit` has used it already.
        del query["namespace"]
        # A name such as ".." cannot be in a path, so the query may give it in place of "-".
        if name := query.pop("name", None):
            if path_values["name"] != "-":
                raise ConfigError(
                    f"the path names {short_repr(path_values['name'])} "
                    f"and the query {short_repr(name)}; write - in the path"
                )
            path_values["name"] = name
        elif path_values.get("name") == "-" and "name" in request.query_params:
            raise ConfigError("the name is empty; give some text")
        from_path = from_query(QueryParams(path_values), self.path_values)
        arguments = query | msgspec.structs.asdict(from_path)
        content = from_body(body, self.body)
        return arguments if self.body is NoBody else arguments | {"body": content}


class OperationGroup:
    """The operations on one kind of thing, which share a tag in the OpenAPI document."""

    def __init__(self, tag: str) -> None:
        self.tag = tag
        self.operations: list[Operation] = []

    def read(self, path: str, *, for_operators: bool = False) -> Callable[[F], F]:
        """Register a GET operation, which viewers may call too unless it is `for_operators`."""
        return lambda handler: self._add("GET", path, handler, for_operators)

    def write(self, path: str, method: str = "POST") -> Callable[[F], F]:
        """Register an operation that changes something, which only operators may call."""
        return lambda handler: self._add(method, path, handler, True)

    def _add(self, method: str, path: str, handler: F, for_operators: bool) -> F:
        self.operations.append(_read_signature(method, path, handler, for_operators))
        return handler


def _read_signature(
    method: str, path: str, handler: Callable[..., Any], for_operators: bool
) -> Operation:
    """Build an operation from its handler's signature."""
    signature = inspect.signature(handler)
    given = signature.parameters
    path_values = [(name, given[name].annotation) for name in re.findall(r"{(\w+)}", path)]
    query: list[tuple[str, Any, Any]] = [
        (name, each.annotation, msgspec.NODEFAULT if each.default is each.empty else each.default)
        for name, each in given.items()
        if each.kind is each.KEYWORD_ONLY
    ]
    if "{name}" in path:
        query.append(("name", _NameParameter, ""))
    query.append(("namespace", _NamespaceParameter, ""))
    return Operation(
        method,
        path,
        handler,
        for_operators,
        path_values=msgspec.defstruct("PathValues", path_values),
        query=msgspec.defstruct("Query", query, kw_only=True),
        body=given["body"].annotation if "body" in given else NoBody,
        reply=signature.return_annotation,
    )


def openapi_document(groups: Sequence[OperationGroup]) -> dict[str, Any]:
    """Return the OpenAPI document, without the server's address."""
    operations = [(group.tag, each) for group in groups for each in group.operations]
    used = [kind for _, each in operations for kind in (each.reply, each.body)]
    kinds = [kind for kind in dict.fromkeys([Problem, *used]) if kind is not NoBody]
    found, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    contents = {
        kind: {"application/json": {"schema": schema}}
        for kind, schema in zip(kinds, found, strict=True)
    }
    paths: dict[str, dict[str, Any]] = {}
    for tag, each in operations:
        methods = paths.setdefault(API + each.path, {})
        methods[each.method.lower()] = _describe_operation(each, tag, contents)
    return {
        "openapi": "3.1.0",
        "info": {"title": "onbeat", "version": version("onbeat")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {
                status: {"description": text, "content": contents[Problem]}
                for status, text in _ERRORS.items()
            },
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe_operation(operation: Operation, tag: str, contents: dict[Any, Any]) -> dict[str, Any]:
    """Return an operation's entry in the document. `contents` has the media type of each struct."""
    has_body = operation.method != "GET"
    success = {"description": "Done.", "content": contents[operation.reply]}
    errors = {
        status: {"$ref": f"#/components/responses/{status}"}
        for status in _ERRORS
        if has_body or status not in ("409", "413")
    }
    described: dict[str, Any] = {
        "operationId": operation.handler.__name__,
        "summary": inspect.getdoc(operation.handler),
        "tags": [tag],
        "parameters": [
            *_describe_parameters(operation.path_values, "path"),
            *_describe_parameters(operation.query, "query"),
        ],
        "responses": {"200": success} | errors,
    }
    if operation.body is not NoBody:
        required = any(each.required for each in msgspec.structs.fields(operation.body))
        described["requestBody"] = {"required": required, "content": contents[operation.body]}
    return described


def _describe_parameters(shape: type[msgspec.Struct], place: str) -> Iterator[dict[str, Any]]:
    _, components = msgspec.json.schema_components([shape])
    described = components[shape.__name__]
    for name, schema in described["properties"].items():
        # A query cannot say null; it leaves the parameter out.
        choices = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
        yield {
            "name": name,
            "in": place,
            "required": name in described["required"],
            "schema": choices[0] if len(choices) == 1 else schema,
        }

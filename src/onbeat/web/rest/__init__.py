"""The REST API.

`jobs`, `runs`, `batches` and `cluster` have the operations, each a typed function. `operations`
turns those into routes and into the OpenAPI document. These modules may import the rest of
`onbeat.web`, except for `console`, `serving` and `pages`.
"""

from functools import cache
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from onbeat.web.access import admit
from onbeat.web.http import API, json_reply, prefix
from onbeat.web.rest import batches, cluster, jobs, runs
from onbeat.web.rest.operations import openapi_document

_GROUPS = (jobs.api, runs.api, batches.api, jobs.stored_api, cluster.api)


async def _serve_document(request: Request) -> Response:
    await admit(request, "viewer")
    return json_reply(_document() | {"servers": [{"url": prefix(request.scope) or "/"}]})


@cache
def _document() -> dict[str, Any]:
    return openapi_document(_GROUPS)


ROUTES = [
    *(
        Route(API + operation.path, operation.answer, methods=[operation.method])
        for group in _GROUPS
        for operation in group.operations
    ),
    Route(f"{API}/openapi.json", _serve_document),
]

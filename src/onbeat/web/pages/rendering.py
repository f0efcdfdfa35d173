"""What all pages share: their routes, their links and their templates' common values.

The pages that need no visitor, for logging in and for errors, are here too.
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, unquote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from onbeat.web.access import Visitor, admit
from onbeat.web.http import HttpError
from onbeat.web.pages import formatting
from onbeat.web.pages.formatting import PageTimes
from onbeat.web.tokens import Role
from onbeat.web.wording import reword

# The pages' script sets both.
_THEME_COOKIE = "onbeat_theme"
_ZONE_COOKIE = "onbeat_zone"
# The script sends this with each call to the REST API.
_SCRIPT_HEADER = "X-Onbeat-Console"
# A page's address remembers the pages before it, as far as fits in this many characters.
_LONGEST_TRAIL = 1500

_ERROR_TITLES = {
    400: "That request is not valid",
    401: "Sign in first",
    403: "That is not allowed",
    404: "Not found",
    422: "That request is not valid",
    429: "Too many attempts",
    503: "The store is not answering",
}


@pass_context
def _sentence(context: Context, message: str) -> str:
    """Show one of onbeat's messages. Every template does so through this filter."""
    return formatting.sentence(reword(str(message), context["times"].full))


_templates = Environment(
    loader=PackageLoader("onbeat.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(
    duration=formatting.duration,
    indented=formatting.indented,
    listed=formatting.listed,
    number=formatting.number,
    plain=formatting.plain,
    pluralize=formatting.pluralize,
    run_name=formatting.run_name,
    selector=formatting.selector,
    sentence=_sentence,
)


class Links:
    """Builds addresses that stay under the console's prefix, and in the visitor's namespace."""

    def __init__(self, request: Request) -> None:
        root_path: str = request.scope.get("root_path", "")
        self.root = quote(root_path.rstrip("/"))
        self._query = dict(request.query_params)
        self.namespace = self._query.get("namespace") or None

    def to(self, path: str, /, **query: object) -> str:
        """Return the address of a page.

        Names go in the query, because browsers and proxies rewrite a path with `/` or `..`.
        """
        return f"{self.root}{path}{_query_text({'namespace': self.namespace} | query)}"

    def here(self, **changes: object) -> str:
        """Return this page's address, with those parts of its query changed. None removes one."""
        return _query_text(self._query | changes) or "?"

    def next_page(self, token: str) -> str:
        """Return the address of the following page. Its `back` has the tokens of those before."""
        trail = self._trail()
        if after := self._query.get("after"):
            trail.append(quote(after, safe=""))
        while len(",".join(trail)) > _LONGEST_TRAIL:
            del trail[0]
        return self.here(after=token, back=",".join(trail))

    def previous_page(self) -> str | None:
        """Return the address of the page before, unless that is the first or is forgotten."""
        if not (trail := self._trail()):
            return None
        return self.here(after=unquote(trail[-1]), back=",".join(trail[:-1]))

    def _trail(self) -> list[str]:
        return [each for each in self._query.get("back", "").split(",") if each]

    def job(self, name: str) -> str:
        return self.to("/job", name=name)

    def run(self, run_id: str) -> str:
        return self.to("/run", id=run_id)

    def api(self, path: str, /, **query: object) -> str:
        return self.to(f"/api/v1/{path}", **query)

    def static(self, name: str) -> str:
        return f"{self.root}/static/{name}"


def _query_text(query: dict[str, object]) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"?{urlencode(given)}" if given else ""


def page_route(
    path: str, build: Callable[[Request, Visitor], Response], role: Role = "viewer"
) -> Route:
    """Build the route of a page that needs `role`. `build` runs on a thread, so it may block."""

    async def endpoint(request: Request) -> Response:
        visitor = replace(await admit(request, role), format_time=_local_times(request).full)
        return await run_in_threadpool(build, request, visitor)

    return Route(path, endpoint)


def required_parameter(request: Request, name: str) -> str:
    """Return a value of the query that the page cannot do without."""
    if (value := request.query_params.get(name)) is None:
        raise HttpError(400, f"{name}: Field required")
    return value


def times_of(request: Request, now: datetime) -> PageTimes:
    """Return a `PageTimes` for the browser's zone, or for UTC until the browser has named one."""
    return PageTimes(now).in_zone(unquote(request.cookies.get(_ZONE_COOKIE, "UTC")))


def typed_parameter(request: Request, name: str) -> str:
    """Return what was typed into a filter, without any spaces that were pasted around it."""
    return request.query_params.get(name, "").strip()


def worded_for(request: Request, message: str) -> str:
    """Return a message of the REST API, reworded if a page's script is going to show it."""
    is_for_page = _SCRIPT_HEADER in request.headers
    return reword(message, _local_times(request).full) if is_for_page else message


def _local_times(request: Request) -> PageTimes:
    """Return a `PageTimes` that goes by this host's clock, and so needs no store."""
    return times_of(request, datetime.now(UTC))


def page(
    request: Request, visitor: Visitor, template: str, times: PageTimes | None = None, **values: Any
) -> HTMLResponse:
    """Render a page for a visitor. `times` defaults to the store's time in the browser's zone."""
    return _render(
        request,
        template,
        visitor=visitor,
        namespace=visitor.admin.namespace,
        namespaces=visitor.namespaces(),
        times=times or times_of(request, visitor.admin.now()),
        **values,
    )


def login_page(request: Request) -> Response:
    return _render(request, "login.html")


def error_page(request: Request, status: int, message: str) -> Response:
    """Render the page for an error, with the visitor's menus if they had been admitted."""
    message = reword(message, _local_times(request).full)
    title = _ERROR_TITLES.get(status, "Something went wrong")
    visitor: Visitor | None = getattr(request.state, "visitor", None)
    who = {"visitor": visitor, "namespace": visitor.admin.namespace} if visitor else {}
    return _render(request, "error.html", status, title=title, message=message, **who)


def _render(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    """Render a template. It asks nothing of the store, so it works while that is down."""
    links = Links(request)
    theme = request.cookies.get(_THEME_COOKIE)
    visitor = values.get("visitor")
    common: dict[str, Any] = {
        "links": links,
        "query": request.query_params,
        "theme": theme if theme in ("light", "dark") else "system",
        "visitor": None,
        "may_write": visitor is not None and visitor.role == "operator",
        "namespace": links.namespace,
        "namespaces": [],
        "times": _local_times(request),
        "status": status,
    }
    return HTMLResponse(_templates.get_template(template).render(common | values), status)

"""Works out who sent a request and what they may do, and logs people in and out.

A program sends a bearer token. A browser exchanges the token for a session's cookie. Every route
that is not public begins with `admit`. A framework with a login of its own names a `HostUser`.
"""

import hashlib
import hmac
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from onbeat._core.errors import OnbeatError, StoreError
from onbeat._core.runtime import cached_property
from onbeat._core.validation import checked_name
from onbeat.admin import Admin
from onbeat.admin.records import FindingRecord
from onbeat.web.http import (
    HttpError,
    from_body,
    json_reply,
    local_redirect_target,
    prefix,
    read_body,
    run_in_thread,
)
from onbeat.web.namespaces import CachedCall, Namespaces, OpenNamespace
from onbeat.web.tokens import LIFETIME, LoginSession, Logouts, Role, Sessions, TokenThrottle, log
from onbeat.web.wording import TimeFormat

CSRF_HEADER = "X-CSRF-Token"
# The key of a `HostUser` in the ASGI scope, which no client can set.
HOST_USER = "onbeat.user"
_CHALLENGE = {"WWW-Authenticate": 'Bearer realm="onbeat"'}
_ONLY_METRICS = "the metrics token reads only /metrics; use $ONBEAT_TOKEN or $ONBEAT_VIEWER_TOKEN"
_NO_TOKEN = "this needs a token; log in, or send the header `Authorization: Bearer TOKEN`"
_MAX_LOGIN_BYTES = 16 * 1024
_LONGEST_NAME = 60


@dataclass(frozen=True)
class ConsoleState:
    """What all the requests to one console share."""

    throttle: TokenThrottle
    sessions: Sessions
    logouts: Logouts
    namespaces: Namespaces
    # True hides them from everyone, False from nobody, and None from viewers.
    hide_arguments: bool | None
    stalled: Callable[[], Sequence[str]]
    store_answers: CachedCall[bool]


def state_of(request: Request) -> ConsoleState:
    """Return the state of the console that is answering `request`."""
    return cast(ConsoleState, request.app.state.console)


class HostUser(NamedTuple):
    """Somebody whom the hosting application has logged in, and whose CSRF token it has checked."""

    role: Role
    name: str
    # What the pages are to send back with each write.
    csrf: str


@dataclass(frozen=True)
class Visitor:
    """The sender of one request, once their token or session has been verified."""

    role: Role
    # The name given at login. Without one it is "console", or "api" for a bearer token.
    name: str
    # Empty with a bearer token, which needs none.
    csrf: str = field(repr=False)
    # Who the audit log says made the visitor's changes.
    _recorded_as: str
    _console: ConsoleState = field(repr=False)
    _namespace: OpenNamespace = field(repr=False)
    # Whether the login is the hosting application's, which the console cannot end.
    is_hosted: bool = False
    # How a page writes a time. None for the REST API, which leaves messages as they are.
    format_time: TimeFormat | None = None

    @cached_property
    def admin(self) -> Admin:
        """The `Admin` of the request's namespace. Its changes are recorded as this visitor's."""
        return self._namespace.admin.acting_as(self._recorded_as)

    @property
    def hide_arguments(self) -> bool:
        """Whether to hide arguments, results, output and the messages of errors."""
        chosen = self._console.hide_arguments
        return self.role != "operator" if chosen is None else chosen

    @property
    def hide_keys(self) -> bool:
        """Whether to hide keys, shards' parameters and the data in locks' names.

        An operator always sees these, because they are needed to control jobs.
        """
        return self.hide_arguments and self.role != "operator"

    def namespaces(self) -> list[str]:
        return self._console.namespaces.names()

    def findings(self, wait: float | None) -> list[FindingRecord] | None:
        """Return the doctor's latest findings, or None if it has none after `wait` seconds."""
        return self._namespace.findings.latest(wait)


async def admit(request: Request, needed: Role) -> Visitor:
    """Return the request's visitor, in the namespace that `?namespace=` names.

    Raise an `HttpError` unless the visitor has the `needed` role or a higher one.
    """
    console = state_of(request)
    visitor = (
        _hosted_visitor(request) or _bearer_visitor(request) or await _session_visitor(request)
    )
    if visitor.role == "metrics" and needed != "metrics":
        raise HttpError(403, _ONLY_METRICS)
    if needed == "operator" and visitor.role != "operator":
        remedy = (
            "ask for permission to operate" if visitor.is_hosted else "use the operator's token"
        )
        raise HttpError(403, f"a viewer may not do this; {remedy}")
    requested = request.query_params.get("namespace", "")
    namespace = console.namespaces.get_if_open(requested) or await run_in_thread(
        lambda: console.namespaces.open(requested)
    )
    # For the page that tells of an error.
    request.state.visitor = visitor = replace(visitor, _namespace=namespace)
    return visitor


def _hosted_visitor(request: Request) -> Visitor | None:
    if not (user := request.scope.get(HOST_USER)):
        return None
    console, recorded_as = state_of(request), f"{user.name} (console)"
    home = console.namespaces.home
    return Visitor(user.role, user.name, user.csrf, recorded_as, console, home, is_hosted=True)


async def _session_visitor(request: Request) -> Visitor:
    console, session = state_of(request), _checked_session(request)
    name = session.name or "console"
    recorded_as = f"{name} (console)" if session.name else name
    visitor = Visitor(
        session.role, name, session.csrf, recorded_as, console, console.namespaces.home
    )
    try:
        has_ended = await run_in_thread(lambda: console.logouts.has(session))
    except StoreError:
        # So that the page which tells of the outage can still sign out.
        request.state.visitor = visitor
        raise
    if has_ended:
        raise HttpError(401, _NO_TOKEN, _CHALLENGE)
    return visitor


def _bearer_visitor(request: Request) -> Visitor | None:
    """Return the visitor that a bearer token proves, or None if the request has no such token."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    # Any other scheme is meant for a proxy in front.
    if scheme.lower() != "bearer":
        return None
    console = state_of(request)
    # A scraper that repeats an old token is not guessing, and should not shut out its neighbours.
    if role := console.throttle.role_of(
        token.encode("latin-1"), _address_of(request), count_repeats=False
    ):
        return Visitor(role, "api", "", "api", console, console.namespaces.home)
    remedy = "use $ONBEAT_TOKEN, $ONBEAT_VIEWER_TOKEN or, for /metrics, $ONBEAT_METRICS_TOKEN"
    raise HttpError(401, f"the token is wrong; {remedy}", _CHALLENGE)


class Login(Struct, frozen=True):
    """The body of a request to log in. `next` is the page to go to afterwards."""

    token: str
    name: str | None = None
    next: str | None = None


async def log_in(request: Request) -> Response:
    """Exchange a token for a session's cookie."""
    _refuse_other_sites(request)
    console = state_of(request)
    login = from_body(await read_body(request, _MAX_LOGIN_BYTES), Login)
    if name := (login.name or "").strip() or None:
        checked_name(name, "name", _LONGEST_NAME)
    role = console.throttle.role_of(login.token.encode(), _address_of(request), count_repeats=True)
    if not role:
        raise HttpError(401, "that token is wrong; check it and try again", _CHALLENGE)
    if role == "metrics":
        raise HttpError(403, _ONLY_METRICS)
    session, cookie = console.sessions.begin(role, name)
    target = local_redirect_target(request.scope, login.next)
    response = json_reply({"role": role, "name": name, "csrf": session.csrf, "next": target})
    response.set_cookie(
        _cookie_name(request), cookie, max_age=LIFETIME, **_cookie_attributes(request)
    )
    return response


async def log_out(request: Request) -> Response:
    """End the session in every process, and have the browser drop its cookie."""
    console, session = state_of(request), _checked_session(request)
    console.sessions.end(session)
    try:
        await run_in_thread(lambda: console.logouts.add(session))
    except OnbeatError as error:
        # The browser must lose its cookie all the same.
        log.warning("a logout holds in this process only, as it was not stored: %s", error)
    response = json_reply({"changed": True})
    response.delete_cookie(_cookie_name(request), **_cookie_attributes(request))
    return response


def _refuse_other_sites(request: Request) -> None:
    """Refuse a login that another site has sent.

    There is no CSRF token yet. But a form cannot send JSON, and the browser lets another site's
    script do so only after a CORS preflight, which the console never grants.
    """
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise HttpError(403, "another site may not log you in; use the console's own login page")
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HttpError(415, "a login must be JSON; send it with `Content-Type: application/json`")


def _cookie_attributes(request: Request) -> dict[str, Any]:
    # Behind a proxy that ends TLS, only a header shows it. A false one harms none but its sender.
    schemes = (
        request.scope.get("scheme"),
        *map(request.headers.get, ("origin", "x-forwarded-proto")),
    )
    return {
        "path": prefix(request.scope) or "/",
        "secure": any(scheme and scheme.startswith("https") for scheme in schemes),
        "httponly": True,
        # Not "strict", or a link in an alert would always lead to the login page.
        "samesite": "lax",
    }


def _checked_session(request: Request) -> LoginSession:
    """Return the session in the request's cookie. A write must also carry its CSRF token."""
    session = state_of(request).sessions.read(request.cookies.get(_cookie_name(request), ""))
    if not session:
        raise HttpError(401, _NO_TOKEN, _CHALLENGE)
    is_write = request.method not in ("GET", "HEAD")
    offered = request.headers.get(CSRF_HEADER, "").encode()
    if is_write and not hmac.compare_digest(offered, session.csrf.encode()):
        raise HttpError(403, f"the header {CSRF_HEADER} is missing or out of date; reload the page")
    return session


def _cookie_name(request: Request) -> str:
    """Name the cookie for this console, as browsers send a host's cookies to all of its ports."""
    after_ipv6_address = request.headers.get("host", "").rpartition("]")[2]
    port = after_ipv6_address.partition(":")[2]
    digest = hashlib.sha256(f"{port} {prefix(request.scope)}".encode()).hexdigest()
    return f"onbeat_{digest[:8]}"


def _address_of(request: Request) -> str:
    return request.client.host if request.client else ""


ROUTES = [Route("/login", log_in, methods=["POST"]), Route("/logout", log_out, methods=["POST"])]

"""Who is asking, and what they may do."""

import hashlib
import hmac
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from onbeat.admin import Admin
from onbeat.admin.insights import FindingRecord
from onbeat.web.namespaces import Namespace
from onbeat.web.paths import prefix
from onbeat.web.refusals import Refusal
from onbeat.web.sessions import Session
from onbeat.web.site import Site, site_of
from onbeat.web.tokens import Role
from onbeat.web.workers import off_the_loop

CSRF_HEADER = "X-CSRF-Token"
CHALLENGE = {"WWW-Authenticate": 'Bearer realm="onbeat"'}


@dataclass(frozen=True)
class Visitor:
    role: Role
    # As given at login. Else "console", or "api" with a bearer token.
    name: str
    # Empty with a bearer token, which needs none.
    csrf: str = field(repr=False)
    # For the request's `?namespace=`. Its changes are recorded as this visitor's.
    admin: Admin
    hide_arguments: bool
    _site: Site = field(repr=False)
    _namespace: Namespace = field(repr=False)

    def namespaces(self) -> list[str]:
        return self._site.namespaces.names()

    def findings(self, wait: float | None) -> list[FindingRecord] | None:
        """The doctor's latest, or None if it has none after `wait` seconds."""
        return self._namespace.findings.latest(wait)


async def _viewer(request: Request) -> Visitor:
    return await _admit(request, "viewer")


async def _operator(request: Request) -> Visitor:
    return await _admit(request, "operator")


Viewer = Annotated[Visitor, Depends(_viewer)]
Operator = Annotated[Visitor, Depends(_operator)]


def cookie_name(request: Request) -> str:
    """Browsers send a host's cookies to all of its ports, so each console needs its own name."""
    port = request.headers.get("host", "").rpartition("]")[2].partition(":")[2]
    return f"onbeat_{hashlib.sha256(f'{port} {prefix(request.scope)}'.encode()).hexdigest()[:8]}"


def address_of(request: Request) -> str:
    return request.client.host if request.client else ""


def session_of(request: Request) -> Session | None:
    return site_of(request).sessions.read(request.cookies.get(cookie_name(request), ""))


def checked_session(request: Request) -> Session:
    if not (session := session_of(request)):
        message = "this needs a token; log in, or send the header `Authorization: Bearer TOKEN`"
        raise Refusal(401, message, CHALLENGE)
    offered = request.headers.get(CSRF_HEADER, "").encode()
    if request.method not in ("GET", "HEAD") and not hmac.compare_digest(
        offered, session.csrf.encode()
    ):
        raise Refusal(403, f"the header {CSRF_HEADER} is missing or out of date; reload the page")
    return session


async def _admit(request: Request, needed: Role) -> Visitor:
    site = site_of(request)
    if role := _bearers_role(request):
        name, recorded_as, csrf = "api", "api", ""
    else:
        session = checked_session(request)
        role, name, csrf = session.role, session.name or "console", session.csrf
        recorded_as = f"{name} (console)" if session.name else name
    if needed == "operator" and role != "operator":
        raise Refusal(403, "a viewer may not do this; use the operator's token")
    wanted = request.query_params.get("namespace", "")
    namespace = site.namespaces.opened(wanted) or await off_the_loop(
        lambda: site.namespaces.open(wanted)
    )
    admin = namespace.admin.acting_as(recorded_as)
    visitor = Visitor(role, name, csrf, admin, site.hide_arguments, site, namespace)
    # For the page that tells of an error.
    request.state.visitor = visitor
    return visitor


def _bearers_role(request: Request) -> Role | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    # Any other scheme is meant for a proxy in front.
    if scheme.lower() != "bearer":
        return None
    # A scraper that repeats an old token is not guessing, and should not shut out its neighbours.
    if role := site_of(request).throttle.role_of(
        token.encode("latin-1"), address_of(request), count_repeats=False
    ):
        return role
    raise Refusal(401, "the token is wrong; use $ONBEAT_TOKEN or $ONBEAT_VIEWER_TOKEN", CHALLENGE)

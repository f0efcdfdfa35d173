"""`Console`, which puts all the routes in one ASGI application, and how it answers errors."""

import sys
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Literal
from urllib.parse import quote, urlencode

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from onbeat._app.scheduler import Scheduler
from onbeat._core.errors import ConfigError, NotFound, OnbeatError, Outdated, StoreError, short_repr
from onbeat._core.validation import checked_switch
from onbeat.admin import Admin
from onbeat.stores import StoreTarget
from onbeat.web import access, pages, probes, rest
from onbeat.web.access import ConsoleState
from onbeat.web.http import (
    HttpError,
    Problem,
    console_scope,
    inner_path,
    json_reply,
    prefix,
    run_in_thread,
    with_security_headers,
)
from onbeat.web.namespaces import CachedCall, Namespaces
from onbeat.web.token_notice import token_notice
from onbeat.web.tokens import Logouts, Sessions, Tokens, TokenThrottle

# Under these paths an error is answered with JSON, and elsewhere with a page.
_JSON_PATHS = ("/api/", "/metrics/", "/healthz/", "/readyz/", "/logout/")
_STATUSES = ((NotFound, 404), (Outdated, 409), (ConfigError, 400), (StoreError, 503))


class Console:
    """The web console, the REST API, the health probes and the metrics, as an ASGI application.

    Serve it with any ASGI server, or mount it under any prefix in FastAPI or Starlette. It works
    from the store alone, and building it opens no connection.

    With several worker processes, set the token, or each generates its own. A proxy can pass the
    mount's prefix on unchanged. If it takes a prefix off, tell the ASGI server, as with Uvicorn's
    `--root-path`.

    A viewer gets null for arguments, results and output, and an error's type and frames without its
    message. Keys, partitions, steps' names and shards' parameters are left out, and a search by key
    is refused with 403. A lock is shown by its template once a node has counted it, and else with
    `*` for an e-mail address. Of a command or a URL a viewer sees only the program or the origin,
    and never a stored job's table. For operators, a listed command is cut off at what looks like a
    secret, such as `--password=`. That is a guess, so keep secrets in references. No route shows a
    job's state.

    After ten wrong tokens in a minute, an address gets 429 for the rest of that minute, even with
    the right one. One stale bearer token counts once. A browser exchanges a token for a 12-hour
    cookie at `POST /login`, and sends the reply's `csrf` as `X-CSRF-Token` with each write.
    Changing a token ends its sessions, and logging out ends one for every console that was started
    on that namespace.

    >>> from starlette.applications import Starlette
    >>> from onbeat import Scheduler
    >>> from onbeat.web import Console
    >>> app = Scheduler("memory://")
    >>> console = Console(app, token="a-long-and-random-secret")
    >>> site = Starlette()
    >>> site.mount("/ops/onbeat", console)
    >>> console.close()

    Args:
        source: A `Scheduler`, an `Admin`, or a store as `Admin` takes it, such as a URL. The
            default is `$ONBEAT_STORE`.
        token: The operator's token, which may read and change everything. The default is
            `$ONBEAT_TOKEN`, or else a random one: see `generated_token`.
        viewer_token: A token that may only read. The default is `$ONBEAT_VIEWER_TOKEN`.
        metrics_token: A token that may read only `/metrics`. The default is
            `$ONBEAT_METRICS_TOKEN`.
        hide_arguments: By default, viewers see no arguments, results, output or keys. `False`
            shows these to viewers, and `True` hides all but the keys from operators too.
        namespaces: The namespaces that a token reaches, as a list, or "all" for all of the store's.
            By default, that is the own namespace of a `Scheduler` or an `Admin`, and all of them
            if `source` is a store. Locks belong to no namespace, so every console shows them all.
        stalled: A function that names whatever has stalled, for `/healthz`. It must not block.
            If `source` is a `Scheduler`, the default is its `stalled` method.

    Raises:
        ConfigError: An argument is not valid, or two roles have the same token.
    """

    def __init__(
        self,
        source: "Scheduler | Admin | StoreTarget | None" = None,
        *,
        token: str | None = None,
        viewer_token: str | None = None,
        metrics_token: str | None = None,
        hide_arguments: bool | None = None,
        namespaces: Sequence[str] | Literal["all"] | None = None,
        stalled: Callable[[], Sequence[str]] | None = None,
    ) -> None:
        if not (stalled is None or callable(stalled)):
            raise ConfigError(
                f"stalled={short_repr(stalled)} is not a function; give `app.stalled`"
            )
        if hide_arguments is not None:
            checked_switch(hide_arguments, "hide_arguments")
        if isinstance(source, Scheduler):
            stalled = stalled or source.stalled
            source = source.admin
        admin = source if isinstance(source, Admin) else Admin(source)
        tokens = Tokens(token, viewer_token, metrics_token)
        self._generated_token = self._unseen_token = tokens.generated
        self._token_file = ExitStack()
        if namespaces is None:
            # An application's tokens say nothing of another application's jobs.
            namespaces = [admin.namespace] if admin is source else "all"
        self._namespaces = Namespaces(admin, namespaces, owned=admin is not source)
        home = self._namespaces.home.admin
        self._app = self._build_app(
            ConsoleState(
                throttle=TokenThrottle(tokens),
                sessions=Sessions(tokens),
                logouts=Logouts(home),
                namespaces=self._namespaces,
                hide_arguments=hide_arguments,
                stalled=stalled or (list),
                store_answers=CachedCall(
                    lambda: probes.store_answers(home), "onbeat-console-probe"
                ),
            )
        )

    @property
    def generated_token(self) -> str | None:
        """The operator's token if the console generated it, and else None.

        Unless this has been read by then, the console tells of it on stderr when a server first
        calls it. A terminal gets the token. Anything else may be a log, and gets the path of a
        temporary file that holds it, which only the process's user can read.
        """
        self._unseen_token = None
        return self._generated_token

    def close(self) -> None:
        """Close the connections that the console opened. A later request opens new ones.

        A `Scheduler` or an `Admin` that was given stays open.
        """
        self._namespaces.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one ASGI call."""
        if token := self._unseen_token:
            self._unseen_token = None
            self._announce(token)
        if scope["type"] == "http":
            send = with_security_headers(send, inner_path(scope))
            scope = console_scope(scope)
        await self._app(scope, receive, send)

    def _announce(self, token: str) -> None:
        words = self._token_file.enter_context(token_notice(token, "ONBEAT_TOKEN", sys.stderr))
        # A console that is mounted gets no lifespan, so its file goes at exit.
        weakref.finalize(self, self._token_file.close)
        # Not through logging, which may ship it elsewhere.
        notice = f"onbeat: $ONBEAT_TOKEN is not set, so log in with {words}"
        print(notice, file=sys.stderr, flush=True)

    def _build_app(self, state: ConsoleState) -> Starlette:
        static = Mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
        # Only what falls to `Exception` is raised again afterwards, for the server to log.
        errors = (HttpError, OnbeatError, HTTPException, ClientDisconnect, Exception)
        app = Starlette(
            routes=[*probes.ROUTES, *access.ROUTES, *rest.ROUTES, *pages.ROUTES, static],
            exception_handlers=dict.fromkeys(errors, _answer_error),
            lifespan=self._lifespan,
        )
        app.router.redirect_slashes = False
        app.state.console = state
        return app

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        with self._token_file:
            yield
        await run_in_thread(self.close)


async def _answer_error(request: Request, error: Exception) -> Response:
    """Answer an error with JSON for a program, and with a page or the login for a person."""
    http_error = _as_http_error(request, error)
    path = inner_path(request.scope)
    is_read = request.method in ("GET", "HEAD")
    if f"{path}/".startswith(_JSON_PATHS) or (path == "/login" and not is_read):
        details = getattr(error, "__notes__", []) if isinstance(error, ConfigError) else []
        message, *details = (
            pages.worded_for(request, each) for each in [str(http_error), *details]
        )
        response = json_reply(Problem(message, details), http_error.status)
    elif http_error.status == 401 and is_read and "text/html" in request.headers.get("accept", ""):
        return _redirect_to_login(request)
    else:
        response = pages.error_page(request, http_error.status, str(http_error))
    response.headers.update(http_error.headers)
    return response


def _as_http_error(request: Request, error: Exception) -> HttpError:
    """Choose the status and the message for any error."""
    match error:
        case HttpError():
            return error
        case HTTPException(status_code=404, detail="Not Found"):
            path = short_repr(inner_path(request.scope))
            return HttpError(404, f"there is nothing at {path}; check the address")
        case HTTPException(status_code=405):
            message = (
                f"this address takes no {request.method}; /api/v1/openapi.json lists what does"
            )
            return HttpError(405, message, error.headers)
        case HTTPException():
            return HttpError(error.status_code, str(error.detail), error.headers)
        case ClientDisconnect():
            return HttpError(400, "the request was cut short; send it again")
    for kind, status in _STATUSES:
        if isinstance(error, kind):
            return HttpError(status, str(error))
    # The server hangs up after an exception, which would break a client's next request.
    return HttpError(500, "the console failed; its log has the traceback", {"Connection": "close"})


def _redirect_to_login(request: Request) -> Response:
    root = prefix(request.scope)
    query = request.scope["query_string"].decode("latin-1")
    target = root + quote(inner_path(request.scope)) + (f"?{query}" if query else "")
    return RedirectResponse(f"{root}/login?{urlencode({'next': target})}", 303)

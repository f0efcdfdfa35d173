"""The console and its REST API, behind Django's login.

    urlpatterns = [path("jobs/", include("onbeat.integrations.django.urls"))]

One plain view serves WSGI and ASGI alike. It checks the user, the permission and the CSRF token,
and then passes the request to the console.

The console shows only the project's namespace, and the audit log records the user's name. Link to
it with `{% url "onbeat:console" %}`.
"""

import asyncio
import secrets
from functools import lru_cache
from typing import Any
from urllib import parse

from asgiref.sync import async_to_sync
from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.db import transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, JsonResponse
from django.middleware.csrf import get_token
from django.urls import path
from django.views.decorators.csrf import csrf_exempt, csrf_protect

from onbeat.integrations.django.models import OPERATE_PERMISSION, VIEW_PERMISSION
from onbeat.integrations.django.scheduler import project_scheduler
from onbeat.web import Console
from onbeat.web.access import CSRF_HEADER, HOST_USER, HostUser
from onbeat.web.http import API, inner_path, local_redirect_target
from onbeat.web.tokens import Role

# The audit log takes 200 characters, and adds to the name.
_LONGEST_NAME = 180


@login_not_required  # It asks for the login itself, and tells a script so in JSON.
@csrf_exempt  # `_answer` makes the check, once the token is where Django looks for it.
def console(request: HttpRequest, console_path: str = "", **_: Any) -> HttpResponse:
    """Answer any request below the console's prefix."""
    if not hasattr(request, "user"):
        raise ImproperlyConfigured(
            "onbeat's console needs Django's login; add "
            '"django.contrib.auth.middleware.AuthenticationMiddleware" to MIDDLEWARE'
        )
    scope = _scope_of(request, console_path)
    user: Any = request.user
    if not user.is_authenticated:
        if inner_path(scope).startswith(f"{API}/"):
            return JsonResponse({"error": "this needs a login; log in", "details": []}, status=401)
        return redirect_to_login(request.get_full_path())
    role = _role_of(user)
    if inner_path(scope) in ("/login", "/logout"):
        return HttpResponseRedirect(local_redirect_target(scope, request.GET.get("next")))
    if token := request.headers.get(CSRF_HEADER):
        request.META[settings.CSRF_HEADER_NAME] = token
    # Before the CSRF check, which would use up the body of a form.
    return _answer(request, scope, role, request.body)


def _role_of(user: Any) -> Role:
    if user.has_perm(OPERATE_PERMISSION):
        return "operator"
    if user.has_perm(VIEW_PERMISSION):
        return "viewer"
    raise PermissionDenied(f"the console needs the permission {VIEW_PERMISSION}")


@csrf_protect
def _answer(request: HttpRequest, scope: dict[str, Any], role: Role, body: bytes) -> HttpResponse:
    name = "".join(filter(str.isprintable, str(request.user.get_username())))[:_LONGEST_NAME]
    scope[HOST_USER] = HostUser(role, name, get_token(request))
    store: object = project_scheduler()._store()
    return async_to_sync(_call)(_console_on(store), scope, body)


@lru_cache(maxsize=1)
def _console_on(_store: object) -> Console:
    """The console, which is built anew when a test moves the project to another store."""
    app = project_scheduler()
    # Nobody learns these, and they keep those in the environment from being read.
    token, viewer_token, metrics_token = (secrets.token_hex(24) for _ in range(3))
    return Console(
        app,
        token=token,
        viewer_token=viewer_token,
        metrics_token=metrics_token,
        # The project's permissions say nothing of another application's jobs.
        namespaces=[app.admin.namespace],
    )


def _scope_of(request: HttpRequest, console_path: str) -> dict[str, Any]:
    """The request as ASGI describes it."""
    meta = request.META
    # Only this tells a slash within a name from one between segments, and not every server has it.
    raw_path = getattr(request, "scope", {}).get("raw_path") or (
        meta.get("RAW_URI") or meta.get("REQUEST_URI") or ""
    ).encode(errors="replace")
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": request.scheme,
        "root_path": request.path.removesuffix(console_path),
        "path": request.path,
        "raw_path": raw_path,
        "query_string": parse.urlencode(list(request.GET.lists()), doseq=True).encode(),
        "headers": [
            (name.lower().encode(), str(value).encode("latin-1", "replace"))
            for name, value in request.headers.items()
        ],
    }


async def _call(application: Console, scope: dict[str, Any], body: bytes) -> HttpResponse:
    """Make one ASGI call, and collect its response."""
    response = HttpResponse()
    messages: asyncio.Queue[Any] = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": body})

    async def send(message: Any) -> None:
        if message["type"] == "http.response.body":
            response.write(message.get("body", b""))
            return
        response.status_code = message["status"]
        for name, value in message["headers"]:
            # WSGI leaves this one to the server.
            if name != b"connection":
                response[name.decode()] = value.decode("latin-1")

    await application(scope, messages.get, send)
    return response


# The console has connections of its own, which on SQLite would wait for ATOMIC_REQUESTS' lock.
for _alias in settings.DATABASES:
    transaction.non_atomic_requests(_alias)(console)

app_name = "onbeat"
urlpatterns = [path("", console, name="console"), path("<path:console_path>", console)]

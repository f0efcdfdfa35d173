"""Paths, under whatever prefix the console is mounted."""

import re
from urllib.parse import quote, unquote

from starlette.types import Scope

API = "/api/v1"

# What a browser reads as this site's: it takes // and /\ for another host, and skips tabs.
_LOCAL = re.compile(r"/(?!/)[!-\[\]-~]*")


def prefix(scope: Scope) -> str:
    """Where the console is mounted, as it goes in a URL, without a final slash."""
    root = scope.get("root_path", "").strip("/")
    return quote(f"/{root}") if root else ""


def inner_path(scope: Scope) -> str:
    path: str = scope["path"]
    root = scope.get("root_path", "").rstrip("/")
    # Some servers have taken the prefix off already.
    return (path.removeprefix(root) if f"{path}/".startswith(f"{root}/") else path) or "/"


def own_scope(scope: Scope) -> Scope:
    """A copy without a hosting application's routing, in which the API's names stay encoded."""
    root, path = scope.get("root_path", "").rstrip("/"), inner_path(scope)
    if path.startswith(f"{API}/"):
        path = "/".join(quote(each, safe="") for each in _segments(path, scope.get("raw_path")))
    own = {key: scope[key] for key in scope.keys() - {"router", "app_root_path", "path_params"}}
    return own | {"root_path": root, "path": root + path}


def local_target(scope: Scope, target: str | None) -> str:
    """`target` if it is a path within the console, and else the console's first page."""
    home = f"{prefix(scope)}/"
    if not (target and _LOCAL.fullmatch(target) and target.startswith(home)):
        return home
    return home if {".", ".."} & set(unquote(re.split("[?#]", target)[0]).split("/")) else target


def _segments(path: str, raw_path: bytes | None) -> list[str]:
    """Only the raw path tells a slash in a name from one between segments."""
    segments, length = list[str](), 0
    for raw in reversed((raw_path or b"").partition(b"?")[0].split(b"/")):
        if length >= len(path):
            break
        segments.append(unquote(raw))
        length += len(segments[-1]) + 1
    segments = ["", *reversed(segments)]
    return segments if "/".join(segments) == path else path.split("/")

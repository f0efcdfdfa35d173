"""From a template and its values to a response."""

from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

import msgspec
from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from onbeat.web.access import Visitor
from onbeat.web.pages import words
from onbeat.web.pages.links import Links
from onbeat.web.pages.words import Times

# The pages' script sets both.
_THEME_COOKIE = "onbeat_theme"
_ZONE_COOKIE = "onbeat_zone"


def _indented(text: str) -> str:
    try:
        return msgspec.json.format(text, indent=2)
    except (msgspec.DecodeError, RecursionError):
        return text


_templates = Environment(
    loader=PackageLoader("onbeat.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(
    counted=words.counted,
    duration=words.duration,
    indented=_indented,
    listed=words.listed,
    number=words.number,
    plain=words.plain,
    selector=words.selector,
    sentence=words.sentence,
)


def times_of(request: Request, now: datetime) -> Times:
    """In the browser's zone, once it has said which that is."""
    return Times(now).in_zone(unquote(request.cookies.get(_ZONE_COOKIE, "UTC")))


def page(
    request: Request, visitor: Visitor, template: str, times: Times | None = None, **values: Any
) -> HTMLResponse:
    return render(
        request,
        template,
        visitor=visitor,
        namespace=visitor.admin.namespace,
        namespaces=visitor.namespaces(),
        times=times or times_of(request, visitor.admin.now()),
        **values,
    )


def render(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    """It asks nothing of the store, so it also serves while that is down."""
    links, theme = Links(request), request.cookies.get(_THEME_COOKIE)
    common = {
        "links": links,
        "query": request.query_params,
        "theme": theme if theme in ("light", "dark") else "system",
        "visitor": None,
        "may_write": bool((visitor := values.get("visitor")) and visitor.role == "operator"),
        "namespace": links.namespace,
        "namespaces": [],
        "times": Times(datetime.now(UTC)),
        "status": status,
    }
    return HTMLResponse(_templates.get_template(template).render(common | values), status)

"""The headers that every response carries."""

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

_PROTECTIONS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def protecting(send: Send, path: str) -> Send:
    # A browser may keep a static file, but asks each time, so that an upgrade shows at once.
    caching = "no-cache" if path.startswith("/static/") else "no-store"

    async def protected(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update({**_PROTECTIONS, "Cache-Control": caching})
        await send(message)

    return protected

"""Which URLs a node lets stored jobs call."""

import re
from typing import NamedTuple, Self
from urllib.parse import unquote

from onbeat.model.errors import ConfigError, shown

_PORTS = {"http": 80, "https": 443}
_NAME = r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*"
_HOST = rf"{_NAME}|\[[0-9a-f:.]+\]"
_FLAGS = re.ASCII | re.IGNORECASE
# Stricter than any client's parser, so that both read the same host: no user, escape or space.
_URL = re.compile(
    rf"(https?)://({_HOST})(?::(\d{{1,5}}))?(/[^?#\\\x00-\x1f]*)?(?:[?#][^\x00-\x1f]*)?", _FLAGS
)
_PATTERN = re.compile(
    rf"(https?)://(\*|\*\.{_NAME}|{_HOST})(?::(\*|\d{{1,5}}))?((?:/[\w.~:@+-]+)*)(?:/\*?)?", _FLAGS
)
# Servers differ in what they take for a way up, and in how often they decode.
_WAY_UP = re.compile(r"[/\\]\.\.|%(?:25|2e|2f|5c)", _FLAGS)


class UrlPattern(NamedTuple):
    scheme: str
    # A name, `*.` and a domain, or `*`.
    host: str
    # None is any.
    port: int | None
    # Covers all that is below it.
    path: str

    @classmethod
    def read(cls, text: object) -> Self:
        match = _PATTERN.fullmatch(text) if isinstance(text, str) else None
        if not match or _WAY_UP.search(match[4]):
            raise ConfigError(
                f"{shown(text)} is not a URL pattern; write it like https://shop.internal, "
                "https://*.internal:8443/hooks or http://localhost:*"
            )
        scheme = match[1].lower()
        port = None if match[3] == "*" else int(match[3] or _PORTS[scheme])
        return cls(scheme, match[2].lower(), port, match[4])

    def covers(self, url: str) -> bool:
        if not (match := _URL.fullmatch(url)):
            return False
        scheme, host = match[1].lower(), match[2].lower()
        return (
            scheme == self.scheme
            and (host.endswith(self.host[1:]) if self.host[0] == "*" else host == self.host)
            and self.port in (None, int(match[3] or _PORTS[scheme]))
            and self._covers_path(match[4] or "")
        )

    def _covers_path(self, path: str) -> bool:
        below = f"{path}/".startswith(f"{self.path}/")
        return not self.path or (below and not _WAY_UP.search(unquote(path)))

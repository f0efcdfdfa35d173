"""Where a console listens, as the command line spells it."""

import re
from ipaddress import IPv6Address, ip_address
from typing import NamedTuple, Self

from onbeat.model.errors import ConfigError, shown

_LOOPBACK = "127.0.0.1"
_HIGHEST_PORT = 65_535
_FORM = re.compile(r"(?:(?:\[(?P<v6>[^\]]+)\]|(?P<host>[\w.-]*)):)?(?P<port>\d{1,9})", re.ASCII)

DEFAULT = f"{_LOOPBACK}:8642"


class Address(NamedTuple):
    host: str
    # 0 leaves the choice to the system.
    port: int

    @classmethod
    def read(cls, text: str, flag: str) -> Self:
        """With no host it is loopback, so that opening a console to the network is never a slip."""
        match = _FORM.fullmatch(text)
        if not match or (match["v6"] and not _is_v6(match["v6"])):
            raise ConfigError(
                f"{flag} {shown(text)} is not an address; write PORT, HOST:PORT or [::1]:PORT, "
                f"such as {DEFAULT}"
            )
        if (port := int(match["port"])) > _HIGHEST_PORT:
            raise ConfigError(
                f"{flag} {shown(text)} has no such port; give 1 to {_HIGHEST_PORT}, "
                "or 0 for any free one"
            )
        return cls(match["v6"] or match["host"] or _LOOPBACK, port)

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"


def _is_v6(text: str) -> bool:
    try:
        IPv6Address(text)
    except ValueError:
        return False
    return True

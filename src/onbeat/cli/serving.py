"""Serves the web console on a port, or only its probes and metrics for `run --health`."""

import os
import re
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ipaddress import IPv6Address, ip_address
from typing import NamedTuple, Self

from onbeat._core.errors import ConfigError, short_repr
from onbeat.admin import Admin
from onbeat.cli.logs import log
from onbeat.cli.output import write

_LOOPBACK = "127.0.0.1"
_TOKEN_VARIABLES = ("ONBEAT_METRICS_TOKEN", "ONBEAT_VIEWER_TOKEN", "ONBEAT_TOKEN")
_HIGHEST_PORT = 65_535
_ADDRESS = re.compile(r"(?:(?:\[(?P<v6>[^\]]+)\]|(?P<host>[\w.-]*)):)?(?P<port>\d{1,9})", re.ASCII)

DEFAULT_BIND = f"{_LOOPBACK}:8642"


class BindAddress(NamedTuple):
    """The host and port on which a console listens."""

    host: str
    # 0 leaves the choice to the system.
    port: int

    @classmethod
    def read(cls, text: str, flag: str) -> Self:
        """Parse `PORT`, `HOST:PORT` or `[::1]:PORT`, which was given to the option `flag`.

        With no host it is loopback, so that a console is never opened to the network by accident.
        """
        match = _ADDRESS.fullmatch(text)
        if not match or (match["v6"] and not _is_v6(match["v6"])):
            raise ConfigError(
                f"{flag} {short_repr(text)} is not an address; "
                f"write PORT, HOST:PORT or [::1]:PORT, such as {DEFAULT_BIND}"
            )
        if (port := int(match["port"])) > _HIGHEST_PORT:
            raise ConfigError(
                f"{flag} {short_repr(text)} has no such port; give 1 to {_HIGHEST_PORT}, "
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


class ConsoleLogin(NamedTuple):
    """What a person needs to log in to a console that is being served."""

    url: str
    # What stdout may say of a generated token, which is the token itself only on a terminal.
    token_notice: str | None


class ConsoleServer(NamedTuple):
    """Where and how to serve a console, as the flags say."""

    address: BindAddress
    hide_arguments: bool | None = None
    only_namespace: bool = False

    @contextmanager
    def serve(
        self, admin: Admin, stalled: Callable[[], Sequence[str]] | None = None
    ) -> Iterator[ConsoleLogin]:
        """Serve the console for the time of the block. The caller must print the token notice."""
        # Imported here, because the web libraries are an extra, and slow to import.
        from onbeat.web import Console
        from onbeat.web.serving import serve
        from onbeat.web.token_notice import token_notice

        console = Console(
            admin,
            hide_arguments=self.hide_arguments,
            namespaces=[admin.namespace] if self.only_namespace else "all",
            stalled=stalled,
        )
        token = console.generated_token
        with serve(console, *self.address) as served, ExitStack() as cleanup:
            notice = token and cleanup.enter_context(
                token_notice(token, "ONBEAT_TOKEN", sys.stdout)
            )
            yield ConsoleLogin(served.url, notice)

    @contextmanager
    def serve_and_announce(
        self, admin: Admin, stalled: Callable[[], Sequence[str]] | None = None
    ) -> Iterator[None]:
        """Serve the console for the time of the block, and tell the user how to log in."""
        with self.serve(admin, stalled) as (url, notice):
            if not self.address.is_loopback:
                log.warning(
                    "the console listens on %s, beyond this host, and has no TLS, so its tokens "
                    "cross the network in the clear; put it behind a proxy that has TLS",
                    self.address.host,
                )
            log.info("the console is at %s", url)
            if notice:
                # Not through logging, which may ship it elsewhere.
                write(f"$ONBEAT_TOKEN is not set, so log in at {url} with {notice}\n")
            yield


@contextmanager
def serve_probes(
    address: BindAddress,
    admin: Admin,
    stalled: Callable[[], Sequence[str]],
    has_joined: Callable[[], bool],
) -> Iterator[None]:
    """Serve the probes, and the metrics of `admin`'s namespace, for the time of the block."""
    # Imported here, because the web libraries are an extra, and slow to import.
    from onbeat.web import Console
    from onbeat.web.serving import ProbesOnly, serve
    from onbeat.web.token_notice import token_notice

    token = None if any(map(os.environ.get, _TOKEN_VARIABLES)) else secrets.token_hex(24)
    console = Console(admin, metrics_token=token, stalled=stalled)
    # Read, or the console would announce an operator's token that is of no use here.
    _ = console.generated_token
    with serve(ProbesOnly(console, has_joined), *address) as served, ExitStack() as cleanup:
        if not address.is_loopback:
            log.warning(
                "--health listens on %s, beyond this host, and has no TLS, so a scraper's token "
                "crosses the network in the clear; give it only $ONBEAT_METRICS_TOKEN",
                address.host,
            )
        log.info("the probes and metrics are at %s", served.url)
        if token:
            notice = cleanup.enter_context(token_notice(token, "ONBEAT_METRICS_TOKEN", sys.stdout))
            # Not through logging, which may ship it elsewhere.
            write(f"$ONBEAT_METRICS_TOKEN is not set, so read {served.url}/metrics with {notice}\n")
        yield

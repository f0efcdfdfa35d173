"""Serves a console with Uvicorn on a thread, beside whatever else the process does."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import uvicorn
from starlette.types import Receive, Scope, Send

from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.forks import reset_after_fork
from onbeat._core.validation import checked_count
from onbeat.web import probes
from onbeat.web.console import Console
from onbeat.web.http import json_reply

# How long requests that are in progress at the end may go on.
_GRACE_SECONDS = 2


class ProbesOnly:
    """An ASGI application that has a console's probes and metrics, and none of its other routes."""

    def __init__(self, console: Console, has_joined: Callable[[], bool]) -> None:
        """`/readyz` also fails until `has_joined`, as while a lifespan opens."""
        self._console = console
        self._has_joined = has_joined
        self._paths = [route.path for route in probes.ROUTES]

    def close(self) -> None:
        self._console.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in self._paths:
            problem = {"error": f"this port serves only {', '.join(self._paths)}"}
            await json_reply(problem, 404)(scope, receive, send)
        elif scope["path"] == "/readyz" and not self._has_joined():
            await json_reply({"status": "no node has joined"}, 503)(scope, receive, send)
        else:
            await self._console(scope, receive, send)


class RunningServer:
    """The `port` and the `url` at which a console is being served."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        host, self.port = listener.getsockname()[:2]
        # No browser goes to the address that stands for all of them.
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
        reset_after_fork(self)

    def _after_fork(self) -> None:
        # Or a handler's child process would keep the port from the next console.
        self._listener.close()


@contextmanager
def serve(console: Console | ProbesOnly, host: str, port: int) -> Iterator[RunningServer]:
    """Serve `console` for the time of the block, and then close it.

    Port 0 takes any free one. Signals stay the caller's to handle.
    """
    name = "the console" if isinstance(console, Console) else "--health"
    with _listen(host, port, name) as listener, closing(console):
        served = RunningServer(listener)
        server = uvicorn.Server(_config(console))
        thread = threading.Thread(
            target=server.run, args=([listener],), name="onbeat-console", daemon=True
        )
        thread.start()
        try:
            # Uvicorn does not close a server that is told to stop before it has started.
            while not server.started:
                thread.join(0.005)
                if not thread.is_alive():
                    raise ConfigError(f"{name} did not start on {served.url}; see the log")
            yield served
        finally:
            server.should_exit = True
            thread.join(2 * _GRACE_SECONDS)


def _config(console: Console | ProbesOnly) -> uvicorn.Config:
    return uvicorn.Config(
        console,
        loop="asyncio",
        # It limits the size of headers, where httptools does not.
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        # Uvicorn would believe any local client's X-Forwarded-For, which would undo the throttle.
        proxy_headers=bool(os.environ.get("FORWARDED_ALLOW_IPS")),
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )


def _listen(host: str, port: int, name: str) -> socket.socket:
    checked_count(port, "port", least=0, most=65535)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # IPv4, if the host has such an address.
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        why = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(
            f"{name} cannot listen on {short_repr(f'{host}:{port}')}: {why}; "
            "choose another address or port"
        ) from None
    # Its connections inherit this. Without it, a body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

"""A loopback proxy that delays what passes, and counts round trips."""

import multiprocessing
import select
import selectors
import socket
import time
from collections import deque
from contextlib import suppress
from typing import Any, Self
from urllib.parse import urlsplit

_HOST = "127.0.0.1"


class Relay:
    """In front of the benchmark's own server at `url`. It adds `delay` seconds each way."""

    def __init__(self, url: str, delay: float = 0) -> None:
        parts, spawn = urlsplit(url), multiprocessing.get_context("spawn")
        self._trips = spawn.RawValue("q")
        with socket.create_server((_HOST, 0), backlog=512) as listener:
            self.url = url.replace(f":{parts.port}/", f":{listener.getsockname()[1]}/")
            arguments = (listener, parts.port, delay, self._trips)
            self._process = spawn.Process(target=_serve, args=arguments, daemon=True)
            self._process.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()

    @property
    def round_trips(self) -> int:
        """How often a client has spoken first, or after the server."""
        return self._trips.value


def _serve(listener: socket.socket, port: int, delay: float, trips: Any) -> None:
    other_end: dict[socket.socket, socket.socket] = {}
    answered: set[socket.socket] = set()
    clients: set[socket.socket] = set()
    # Empty data is the news that the source has closed.
    under_way: deque[tuple[float, socket.socket, bytes]] = deque()
    watched = selectors.EpollSelector()
    watched.register(listener, selectors.EVENT_READ)
    while True:
        wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else None
        # epoll's own wait would be rounded up to whole milliseconds.
        select.select([watched], [], [], wait)
        for source in [key.fileobj for key, _ in watched.select(0)]:
            if source is listener:
                client, server = listener.accept()[0], socket.create_connection((_HOST, port))
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    watched.register(end, selectors.EVENT_READ)
                other_end |= {client: server, server: client}
                clients.add(client)
                answered.add(client)
                continue
            sink, data = other_end[source], b""
            with suppress(ConnectionError):
                data = source.recv(1 << 18)
            under_way.append((time.monotonic() + delay, sink, data))
            if not data:
                del other_end[source]
                watched.unregister(source)
            elif source not in clients:
                answered.add(sink)
            elif source in answered:
                answered.remove(source)
                trips.value += 1
        while under_way and under_way[0][0] <= time.monotonic():
            _, sink, data = under_way.popleft()
            with suppress(OSError):
                sink.sendall(data) if data else sink.shutdown(socket.SHUT_WR)

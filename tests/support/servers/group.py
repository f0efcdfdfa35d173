from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Self, TypeVar

from tests.support.servers.base import HOST, Server

S = TypeVar("S", bound=Server)

# Elections are retried after a split vote, and Sentinel sits out 30 s once it has been starved.
ELECTION_SECONDS = 90


class ServerGroup(ABC):
    """Servers that work as one store. `with` starts them and closes them."""

    def __enter__(self) -> Self:
        self._servers = ExitStack()
        try:
            self._start()
        except BaseException:
            self._servers.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._servers.close()

    @property
    @abstractmethod
    def url(self) -> str: ...

    @abstractmethod
    def _start(self) -> None: ...

    def _own(self, server: S) -> S:
        self._servers.callback(server.close)
        # First, since a clean stop would wait for the others, which may be gone or frozen.
        self._servers.callback(server.kill)
        return server

    def _started(self, server: S) -> S:
        self._own(server).start()
        return server


def addresses_of(servers: list[S]) -> str:
    return ",".join(f"{HOST}:{server.port}" for server in servers)

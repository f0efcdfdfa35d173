"""One kazoo client, whose threads, sockets and log are under our control."""

import atexit
import logging
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

from kazoo.client import KazooClient
from kazoo.handlers.threading import SequentialThreadingHandler
from kazoo.handlers.utils import selector_select
from kazoo.retry import KazooRetry
from kazoo.security import CREATOR_ALL_ACL, OPEN_ACL_UNSAFE

from onbeat.stores.zookeeper.settings import Settings

_THREAD_NAME = "onbeat-zookeeper"
# Unlike epoll, poll has no descriptor for a forked child to inherit.
_SELECTORS = SimpleNamespace(
    DefaultSelector=getattr(selectors, "PollSelector", selectors.SelectSelector),
    EVENT_READ=selectors.EVENT_READ,
    EVENT_WRITE=selectors.EVENT_WRITE,
)


class _LastComplaint(logging.Logger):
    """Stands in for kazoo's logger, which warns at each retry and shows passwords at DEBUG."""

    def __init__(self) -> None:
        super().__init__("kazoo", logging.WARNING)
        self.text = ""

    def handle(self, record: logging.LogRecord) -> None:
        self.text = record.getMessage()


class _Handler(SequentialThreadingHandler):  # type: ignore[misc]
    def __init__(self, connect_seconds: float) -> None:
        super().__init__()
        self._connect_seconds = connect_seconds
        self.server_sockets: WeakSet[socket.socket] = WeakSet()
        self.wake_up_sockets: list[socket.socket] = []

    def spawn(self, function: Callable[..., object], *arguments: object) -> threading.Thread:
        thread = threading.Thread(target=function, args=arguments, name=_THREAD_NAME, daemon=True)
        thread.start()
        return thread

    def create_connection(self, *address: Any, **options: Any) -> Any:
        options["timeout"] = self._connect_seconds
        connection = super().create_connection(*address, **options)
        self.server_sockets.add(connection)
        return connection

    def select(self, *arguments: Any) -> Any:
        return selector_select(*arguments, selectors_module=_SELECTORS)

    def create_socket_pair(self) -> Any:
        pair = super().create_socket_pair()
        self.wake_up_sockets += pair
        return pair


class Client:
    """Connects in the background at once, and reconnects until it is stopped."""

    def __init__(self, settings: Settings, deadline: float) -> None:
        # One silent host must leave time to try the others.
        self._handler = _Handler(connect_seconds=min(deadline / len(settings.hosts), 2))
        self._log = _LastComplaint()
        self.kazoo: Any = KazooClient(
            settings.hosts,
            timeout=max(deadline, 1),
            handler=self._handler,
            logger=self._log,
            auth_data=[("digest", settings.digest)] if settings.digest else None,
            default_acl=CREATOR_ALL_ACL if settings.private_nodes else OPEN_ACL_UNSAFE,
            connection_retry=KazooRetry(max_tries=-1, delay=0.05, max_delay=min(deadline / 4, 1)),
        )
        self.connected: threading.Event = self.kazoo.start_async()
        # Its hook would run before those that stop a scheduler or release a lock, which need it.
        atexit.unregister(self._handler.stop)

    @property
    def last_complaint(self) -> str:
        return self._log.text

    def stop_in_background(self) -> threading.Thread:
        """Stopping waits for the server's farewell, which a silent server never sends."""
        return self._handler.spawn(self._stop)

    def hang_up(self) -> None:
        for connection in list(self._handler.server_sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def leave_to_parent(self) -> None:
        """Close a forked child's copies of the sockets, which does not disturb the parent's."""
        for each in (*self._handler.server_sockets, *self._handler.wake_up_sockets):
            each.close()

    def _stop(self) -> None:
        self.kazoo.stop()
        self.kazoo.close()

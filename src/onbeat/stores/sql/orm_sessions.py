"""Flushes the ORM sessions that a handler uses in its transaction, so that no change is lost.

Importing this module loads SQLAlchemy's ORM, so it is imported only when a handler needs it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session

_block: ContextVar["_Block | None"] = ContextVar("onbeat_sessions", default=None)


@contextmanager
def flushing_sessions(connection: Connection) -> Iterator[Callable[[], None]]:
    """Flush each session on the connection when it is closed, or else when the block ends.

    It yields the function that flushes them, which a coroutine must call in `run_sync` first.
    """
    block = _Block(connection)
    outer = _block.set(block)
    try:
        yield block.flush
        block.flush()
    finally:
        _block.reset(outer)
        for session in block.patched:
            vars(session).pop("close", None)


class _Block:
    """The sessions that have used the connection of one `transaction()` block."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.sessions: list[Session] = []
        # Those whose `close` is replaced, which for an `AsyncSession` is not the one above.
        self.patched: list[object] = []

    def flush(self) -> None:
        for session in list(self.sessions):
            _flush(session)

    def add(self, session: Session) -> None:
        """Remember the session, and make its `close` flush it first."""
        if session in self.sessions:
            return
        self.sessions.append(session)
        # Nobody has an `AsyncSession` without having imported its module.
        extension = sys.modules.get("sqlalchemy.ext.asyncio")
        proxy = extension.async_session(session) if extension else None
        close = session.close
        being_handled = sys.exception()

        def finish(keeps_changes: bool) -> None:
            try:
                if keeps_changes:
                    _flush(session)
            finally:
                close()

        def close_instead() -> Any:
            # A `with Session()` that ends in an exception means to drop its changes. An async one
            # awaits the result in a task of its own, where that exception can no longer be seen.
            keeps_changes = sys.exception() in (None, being_handled)
            if proxy:
                return proxy.run_sync(lambda _: finish(keeps_changes))
            return finish(keeps_changes)

        # There is no event before a session forgets its changes.
        self.patched.append(proxy or session)
        vars(proxy or session)["close"] = close_instead


def _flush(session: Session) -> None:
    if session.is_active:
        session.flush()


@event.listens_for(Session, "after_transaction_create")
def _track_if_bound(session: Session, _: object) -> None:
    _track(session, _, session.bind)


@event.listens_for(Session, "after_begin")
def _track(session: Session, _: object, connection: object) -> None:
    if (block := _block.get()) and connection is block.connection:
        block.add(session)

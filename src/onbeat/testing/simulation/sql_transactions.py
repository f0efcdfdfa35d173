"""Follows a test's SQLAlchemy transactions, which a harness's store cannot be part of."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

from sqlalchemy import Connection, event

from onbeat._core.errors import ConfigError
from onbeat.stores.sql.sessions import core_connection
from onbeat.stores.transactional import DeferredWrite, OpenTransaction

_EVENTS = ("commit", "rollback", "savepoint", "rollback_savepoint", "release_savepoint")


class SqlTransactions:
    """Holds back each change that was made with `connection=`, until that connection commits."""

    def __init__(self, undo: ExitStack) -> None:
        """`undo` gets what removes the listeners."""
        self._undo = undo
        self._followed: dict[Connection, _FollowedTransaction] = {}

    def open_on(self, given: Any) -> OpenTransaction | None:
        """The transaction of a `connection=`, or None if that is in autocommit."""
        if (connection := core_connection(given)) is None:
            raise ConfigError(
                f"connection= is a {type(given).__name__}, whose commit a harness cannot see; "
                "give an SQLAlchemy connection or session, or give the harness an SQL store="
            )
        if connection._is_autocommit_isolation():
            return None
        if not connection.in_transaction():
            connection.begin()
        if not (followed := self._followed.get(connection)):
            followed = self._followed[connection] = _FollowedTransaction()
            for name in _EVENTS:
                self._listen(connection, name, getattr(followed, name))
        # A scoped session is called to get the real one.
        session = given() if callable(given) else given
        # SQLAlchemy's recipe for tests, in which a session's commit only releases a savepoint.
        uses_savepoints = getattr(session, "join_transaction_mode", None) == "create_savepoint"
        if uses_savepoints and session.bind is connection:
            self._listen(session, "after_commit", followed.session_commit)
        return followed

    def _listen(self, target: object, name: str, listener: Callable[..., None]) -> None:
        if not event.contains(target, name, listener):
            event.listen(target, name, listener)
            self._undo.callback(event.remove, target, name, listener)


class _FollowedTransaction:
    """The `OpenTransaction` of one connection. Most of its methods are SQLAlchemy's listeners."""

    def __init__(self) -> None:
        # Savepoints are counted from the first change, so the depth may become negative.
        self._depth = 0
        # Each change, with the depth at which it was made.
        self._waiting: list[tuple[int, DeferredWrite]] = []

    def add(self, change: DeferredWrite) -> None:
        self._waiting.append((self._depth, change))

    def latest(self, fact: Hashable) -> DeferredWrite | None:
        return next((each for _, each in reversed(self._waiting) if fact in each.facts), None)

    def commit(self, connection: Connection) -> None:
        """Wrap the dialect's next commit, since this event comes before it and it may yet fail."""
        dialect, changes = connection.dialect, self._take()
        do_commit = dialect.do_commit
        was_patched = "do_commit" in vars(dialect)

        def commit_and_make(driver: Any) -> None:
            del vars(dialect)["do_commit"]
            if was_patched:
                vars(dialect)["do_commit"] = do_commit
            do_commit(driver)
            for change in changes:
                change.make()

        vars(dialect)["do_commit"] = commit_and_make

    def session_commit(self, session: Any) -> None:
        if not session.in_nested_transaction():
            for change in self._take():
                change.make()

    def rollback(self, *_: object) -> None:
        self._take()

    def savepoint(self, *_: object) -> None:
        self._depth += 1

    def rollback_savepoint(self, *_: object) -> None:
        self._depth -= 1
        self._waiting = [(depth, change) for depth, change in self._waiting if depth <= self._depth]

    def release_savepoint(self, *_: object) -> None:
        self._depth -= 1
        self._waiting = [(min(depth, self._depth), change) for depth, change in self._waiting]

    def _take(self) -> list[DeferredWrite]:
        changes, self._waiting = [change for _, change in self._waiting], []
        return changes

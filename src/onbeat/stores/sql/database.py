"""Connections, transactions and errors: what every use of an SQL database needs."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any, ClassVar, TypeVar

from sqlalchemy import Connection, QueuePool, create_engine
from sqlalchemy.exc import DBAPIError

from onbeat.stores.forks import abandon, reset_after_fork
from onbeat.stores.urls import StoreUrl

T = TypeVar("T")

# Migrations and whole catalogs may take this many times the usual deadline.
_BULK_PATIENCE = 10
_TRIES = 4


class Trouble(Enum):
    # It lost a race and was rolled back, so it can simply be run again.
    CONFLICT = auto()
    # The account lacks a right.
    DENIED = auto()
    # The server is no longer the one to talk to.
    DEMOTED = auto()
    OTHER = auto()


class Database(ABC):
    name: ClassVar[str]
    driver: ClassVar[str]
    driver_error: ClassVar[type[Exception]]
    # SQL for the database's clock, in epoch milliseconds.
    now: ClassVar[str]

    def __init__(self, url: StoreUrl, deadline: float, **engine_options: Any) -> None:
        self.url = url
        self.deadline = deadline
        # Weak, so that dropping the last reference to a store closes its connections.
        database = weakref.proxy(self)
        self.engine = create_engine(
            f"{self.name}+{self.driver}://",
            creator=lambda: database.connect(),
            # A single statement then costs one round trip, and a frozen client holds no lock.
            isolation_level="AUTOCOMMIT",
            poolclass=QueuePool,
            pool_size=8,
            # Unbounded, so that the heartbeat never waits for a connection.
            max_overflow=-1,
            pool_use_lifo=True,
            pool_reset_on_return=None,
            **engine_options,
        )
        weakref.finalize(self, self.engine.dispose).atexit = False
        reset_after_fork(self)

    def call(
        self,
        work: Callable[[Connection], T],
        *,
        atomic: bool = False,
        bulk: bool = False,
        if_denied: str = "",
    ) -> T:
        """Do `work` within the deadline, in one transaction if `atomic`, or raise `StoreError`."""
        seconds = self.deadline * (_BULK_PATIENCE if bulk else 1)
        tries_left = _TRIES
        while True:
            try:
                with self.connection(seconds, atomic) as connection:
                    return self._transact(connection, work) if atomic else work(connection)
            except (DBAPIError, self.driver_error, TimeoutError) as error:
                cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
            trouble = self.classify(cause)
            tries_left -= 1
            if trouble is Trouble.DEMOTED:
                self.close()
            if trouble is not Trouble.CONFLICT or not tries_left:
                raise self.url.failure(cause, if_denied if trouble is Trouble.DENIED else "")

    def close(self) -> None:
        self.engine.dispose()

    def _transact(self, connection: Connection, work: Callable[[Connection], T]) -> T:
        self.begin(connection)
        try:
            result = work(connection)
            connection.exec_driver_sql("COMMIT")
        except BaseException:
            # Closing rolls back, even when the connection is past taking a ROLLBACK.
            connection.invalidate()
            raise
        return result

    def _after_fork(self) -> None:
        abandon(self.engine.pool)
        self.engine.dispose(close=False)

    @abstractmethod
    def connect(self) -> Any:
        """A new DB-API connection."""

    @abstractmethod
    def connection(self, seconds: float, atomic: bool) -> AbstractContextManager[Connection]:
        """A pooled connection, whose use ends in an error after `seconds`."""

    @abstractmethod
    def begin(self, connection: Connection) -> None: ...

    @abstractmethod
    def classify(self, error: BaseException) -> Trouble: ...

"""Has handlers take turns at `transaction()`.

Their statements run one at a time, so one that waited for another's lock would halt them all.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from onbeat._core.errors import Cancelled
from onbeat.testing.simulation.timeline import SimProcess, Timeline, current_process


@dataclass(eq=False)
class _OpenTransaction:
    process: SimProcess | None
    began: int
    connection: Any = None


class TransactionTurns:
    """Lets a transaction begin once the others have ended, or have begun to wait in fake time."""

    def __init__(self, timeline: Timeline, has_one_writer: bool) -> None:
        self._timeline = timeline
        self._has_one_writer = has_one_writer
        self._open: list[_OpenTransaction] = []

    @contextmanager
    def taken(self, begin: Callable[[], AbstractContextManager[Any]]) -> Iterator[Any]:
        """Wait for a turn, and then enter the store's transaction."""
        timeline = self._timeline
        while not self._is_free():
            timeline.suspend(1 if self._has_one_writer else 0.001, self._is_free)
            if timeline.closed:
                raise Cancelled("the test is over")
        self._open.append(own := _OpenTransaction(current_process.get(), timeline.elapsed))
        try:
            with begin() as opened:
                own.connection = opened.connection
                yield opened
        finally:
            self._open.remove(own)

    def roll_back(self, process: SimProcess) -> None:
        """Do what the database does when a client is killed."""
        for each in self._open:
            if each.process is process and each.connection and not each.connection.invalidated:
                # Not at the top, because a harness on memory need not load SQLAlchemy.
                from onbeat.stores.sql.rollbacks import rolled_back

                rolled_back.add(each.connection)
                each.connection.connection.dbapi_connection.rollback()

    def _is_free(self) -> bool:
        timeline = self._timeline
        return timeline.closed or not any(
            self._has_one_writer or each.began == timeline.elapsed
            for each in self._open
            if not timeline.is_frozen(each.process)
        )

"""Outcomes on their way to the store."""

from collections import deque
from collections.abc import Callable, Iterable
from threading import Lock

from onbeat.engine.service import log
from onbeat.model.records import Run
from onbeat.stores.protocols import Store

_BATCH = 1000
_BATCH_BYTES = 4 * 1024 * 1024


class Outbox:
    def __init__(
        self,
        store: Store,
        on_written: Callable[[Iterable[Run]], None],
        divert: Callable[[Run], bool] = lambda run: False,
    ) -> None:
        self._store = store
        self._divert = divert
        self._on_written = on_written
        self._arrivals: deque[Run] = deque()
        # Taken from the arrivals, and kept until the store has answered.
        self._batch: list[Run] = []
        self._flushing = Lock()

    def put(self, run: Run) -> None:
        if not self._divert(run):
            self._arrivals.append(run)

    def unwritten(self) -> list[Run]:
        # In the order in which they move, so that none is missed.
        return [*self._arrivals, *self._batch]

    def __bool__(self) -> bool:
        return bool(self._arrivals or self._batch)

    def flush(self) -> None:
        """Write every outcome that was put before this call, or raise and keep them."""
        with self._flushing:
            waiting = len(self._arrivals)
            if self._batch:
                # The first try may have been accepted, so a refusal now proves nothing.
                self._write()
            while waiting > 0:
                self._fill(min(waiting, _BATCH))
                waiting -= len(self._batch)
                for run in self._write():
                    log.warning(
                        "the outcome of %r (run %s, attempt %d) was refused: "
                        "the run no longer belongs to this node",
                        run.job,
                        run.id,
                        run.attempt,
                    )

    def _fill(self, count: int) -> None:
        size = 0
        while len(self._batch) < count and size < _BATCH_BYTES:
            self._batch.append(self._arrivals[0])
            run = self._arrivals.popleft()
            size += len(run.payload or "") + len(run.result or "") + len(run.error or "")

    def _write(self) -> list[Run]:
        # After a rejoin, one batch can hold two attempts of a run. The earlier one is stale.
        newest = {run.id: run for run in sorted(self._batch, key=lambda run: run.token)}
        refused = self._store.settle(list(newest.values()))
        self._batch = []
        self._on_written(newest.values())
        return [newest[run_id] for run_id in refused]

"""Outcomes on their way to the store."""

from collections import deque
from collections.abc import Callable, Sequence
from threading import Lock
from typing import NamedTuple

from onbeat.engine.service import log
from onbeat.model.records import Note, Run
from onbeat.policies.memos import effects_of
from onbeat.stores.protocols import Store

_BATCH = 1000
_BATCH_BYTES = 4 * 1024 * 1024


class Ending(NamedTuple):
    """The end of an attempt: the record as it was claimed, and the one that replaces it."""

    run: Run
    outcome: Run
    state: Note | None = None


def settle(store: Store, endings: Sequence[Ending]) -> set[str]:
    """Return the ids of the runs that were refused."""
    effects = {
        outcome.id: found for _, outcome, state in endings if (found := effects_of(outcome, state))
    }
    return set(store.settle([each.outcome for each in endings], effects))


class Outbox:
    def __init__(
        self,
        store: Store,
        on_settled: Callable[[Sequence[Ending]], None],
        divert: Callable[[Ending], bool] = lambda ending: False,
    ) -> None:
        self._store = store
        self._divert = divert
        self._on_settled = on_settled
        self._arrivals: deque[Ending] = deque()
        # Taken from the arrivals, and kept until the store has answered.
        self._batch: list[Ending] = []
        self._flushing = Lock()

    def put(self, ending: Ending) -> None:
        if not self._divert(ending):
            self._arrivals.append(ending)

    def unwritten(self) -> list[Run]:
        # In the order in which they move, so that none is missed.
        return [each.run for each in [*self._arrivals, *self._batch]]

    def __bool__(self) -> bool:
        return bool(self._arrivals or self._batch)

    def flush(self) -> None:
        """Write every outcome that was put before this call, or raise and keep them."""
        with self._flushing:
            waiting = len(self._arrivals)
            if self._batch:
                self._write(again=True)
            while waiting > 0:
                self._fill(min(waiting, _BATCH))
                waiting -= len(self._batch)
                self._write(again=False)

    def _fill(self, count: int) -> None:
        size = 0
        while len(self._batch) < count and size < _BATCH_BYTES:
            self._batch.append(self._arrivals[0])
            _, run, state = self._arrivals.popleft()
            size += len(run.payload or "") + len(run.result or "") + len(run.error or "")
            size += len(state.text or "") if state else 0

    def _write(self, *, again: bool) -> None:
        # After a rejoin, one batch can hold two attempts of a run. The earlier one is stale.
        newest = {each.run.id: each for each in sorted(self._batch, key=lambda e: e.run.token)}
        refused = settle(self._store, list(newest.values()))
        self._batch = []
        # An earlier try may have been accepted, so a refusal of the repeat proves nothing.
        for run_id in () if again else refused:
            run = newest.pop(run_id).run
            log.warning(
                "the outcome of %r (run %s, attempt %d) was refused: "
                "the run no longer belongs to this node",
                run.job,
                run.id,
                run.attempt,
            )
        self._on_settled(list(newest.values()))

"""Writes the ends of attempts to the store, in batches.

To complete a run is to replace its running record with an outcome, which the store accepts only
under the claim's token. Success, failure, retry, release and reaping all take this one path.
Only a handler's own `transaction()` writes its outcome without a completer.

A batch that fails for what it holds is halved until the bad record is alone. Stores tell such a
refusal, `Unstorable`, from an outage by the server's error code. Guessing from repeated failures
would cost a result whenever a store came back at the wrong moment.
"""

from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from threading import Lock
from typing import NamedTuple, TypeAlias, TypeVar

from msgspec import Struct

from onbeat._core.errors import StoreError, Unstorable
from onbeat._core.limits import LimitEntry
from onbeat._core.records import KvEntry, Run
from onbeat._engine.service import IDLE, Service, log
from onbeat._engine.state import NodeState
from onbeat._policy.schedule_state import effects_of
from onbeat._policy.transitions import fallbacks, written_before
from onbeat._runner.failures import describe
from onbeat.stores.protocols import Store

T = TypeVar("T")

# Room for all that a node's slots and prefetched runs can end between two rounds.
_BATCH = 2000
_BATCH_BYTES = 4 * 1024 * 1024
# If the store takes so many outcomes in no form, the fault is its own, and the node must stop
# adding to them.
_MOST_SET_ASIDE = 100
# In seconds.
_RETRY_SET_ASIDE = 30.0
# What a bad record causes each time, in a store or in its driver, unlike an outage or a shortage.
_RECORD_ERRORS = (Unstorable, ValueError, TypeError, OverflowError)


class Completion(Struct, frozen=True, gc=False):
    """The end of an attempt: the record as it was claimed, and the one that replaces it."""

    run: Run
    outcome: Run
    # The job's `state`, if the handler has changed it.
    state: KvEntry | None = None
    # What its `RetryLater` holds back.
    hold: LimitEntry | None = None


# Is told of the completions that the store has accepted.
OnCompleted: TypeAlias = Callable[[Sequence[Completion]], None]


class CompletionResults(NamedTuple):
    """What the store made of a batch of completions."""

    # As the store has them, which may be less than was offered.
    written: list[Completion]
    # Their runs are no longer running under their tokens.
    stale: list[Completion]
    # The store takes them in no form.
    unstorable: list[Completion]


class Completer:
    """Collects completions from any thread, and keeps each until the store has answered.

    It has no thread of its own: the dispatcher and the planner call `flush`.
    """

    def __init__(
        self,
        node_state: NodeState,
        on_completed: OnCompleted,
        divert: Callable[[Completion], bool] = lambda completion: False,
    ) -> None:
        """`divert` is offered each completion first, and returns whether it has taken it."""
        self._store = node_state.store
        self._clock = node_state.clock
        self._divert = divert
        self._on_completed = on_completed
        self._queued: deque[Completion] = deque()
        # Taken from the queue, and kept until the store has answered.
        self._batch: list[Completion] = []
        # The store took them in no form. Their runs stay this node's.
        self._set_aside: list[Completion] = []
        self._retry_at = 0.0
        self._flushing = Lock()

    def __bool__(self) -> bool:
        """Whether there is anything for a flush to write now."""
        return bool(self._queued or self._batch)

    def put(self, completion: Completion) -> None:
        """Queue a completion for the next flush."""
        if not self._divert(completion):
            self._queued.append(completion)

    def unwritten(self) -> list[Run]:
        """The runs, as they were claimed, whose outcomes the store does not have yet."""
        # In the order in which they move, so that none is missed.
        return [each.run for each in [*self._queued, *self._batch, *self._set_aside]]

    def retry_in(self) -> float:
        """Seconds until a flush will offer the store the outcomes that are set aside."""
        return max(self._retry_at - self._clock.monotonic(), 0) if self._set_aside else IDLE

    def flush(self) -> None:
        """Write or set aside each outcome that was put before this call, or raise and keep them."""
        with self._flushing:
            waiting = len(self._queued)
            if self._batch:
                self._write_batch()
            while waiting > 0:
                self._fill_batch(min(waiting, _BATCH))
                waiting -= len(self._batch)
                self._write_batch()
            if self._set_aside and self._clock.monotonic() >= self._retry_at:
                self._write_set_aside()
            if len(self._set_aside) >= _MOST_SET_ASIDE:
                raise StoreError(f"it has refused {len(self._set_aside)} outcomes in every form")

    def _fill_batch(self, count: int) -> None:
        batch, queued, size = self._batch, self._queued, 0
        for _ in range(count):
            # Added before it is removed, so that `unwritten` always finds it.
            batch.append(completion := queued[0])
            outcome = queued.popleft().outcome
            size += len(outcome.payload or "") + len(outcome.result or "")
            if outcome.error or completion.state:
                size += len(outcome.error or "")
                size += len((completion.state and completion.state.text) or "")
            if size >= _BATCH_BYTES:
                break

    def _write_batch(self) -> None:
        # After a rejoin, one batch can hold two attempts of a run. The earlier one is stale.
        oldest_first = sorted(self._batch, key=attrgetter("run.token"))
        newest = {each.run.id: each for each in oldest_first}
        results = write_completions(self._store, list(newest.values()))
        if results.unstorable and not self._set_aside:
            self._retry_at = self._clock.monotonic() + _RETRY_SET_ASIDE
        self._set_aside += results.unstorable
        self._batch = results.stale
        self._on_completed(results.written)
        while self._batch:
            self._resolve_stale(self._batch[-1])
            self._batch.pop()

    def _write_set_aside(self) -> None:
        for completion in list(self._set_aside):
            results = write_completions(self._store, [completion])
            if results.unstorable:
                continue
            for stale in results.stale:
                self._resolve_stale(stale)
            self._set_aside.remove(completion)
            self._on_completed(results.written)
        self._retry_at = self._clock.monotonic() + _RETRY_SET_ASIDE

    def _resolve_stale(self, stale: Completion) -> None:
        """Find out why the store refused a completion.

        An earlier write whose reply was lost may be the reason, and only the store knows.
        """
        run, outcome = stale.run, stale.outcome
        if written := written_before(outcome, self._store.run(run.id)):
            self._on_completed([Completion(run, written)])
        # Otherwise its handler never began, and nothing is lost.
        elif outcome.attempt == run.attempt:
            log.warning(
                "the outcome of %r (run %s, attempt %d) was refused: "
                "the run no longer belongs to this node",
                run.job,
                run.id,
                run.attempt,
            )


class RequeueCompleter(Service):
    """A second completer, for the outcomes that return a keyed run to pending.

    Such a write waits while an application's enqueue of the same key is uncommitted. On a thread
    of its own, that wait holds up neither windows nor other outcomes.
    """

    name = "requeue-completer"

    def __init__(self, node_state: NodeState, on_completed: OnCompleted) -> None:
        super().__init__(node_state.clock, node_state.outages)
        self.completer = Completer(node_state, on_completed)

    def divert(self, completion: Completion) -> bool:
        """Take the completion if it returns a keyed run to pending, and say whether it did."""
        if completion.outcome.key is None or completion.outcome.state != "pending":
            return False
        self.completer.put(completion)
        self.wakeup.set()
        return True

    def step(self) -> float:
        self.completer.flush()
        return self.completer.retry_in()


def write_completions(store: Store, completions: Sequence[Completion]) -> CompletionResults:
    """Write a batch now.

    An outcome that the store cannot hold is written in a plainer form, and holds up no other.
    """
    results = CompletionResults([], [], [])

    def write(batch: Sequence[Completion]) -> None:
        effects = {
            each.run.id: found
            for each in batch
            if (each.outcome.meta or each.state or each.hold)
            and (found := effects_of(each.outcome, each.state, each.hold))
        }
        stale = set(store.complete([each.outcome for each in batch], effects))
        if stale:
            results.stale.extend(each for each in batch if each.run.id in stale)
            batch = [each for each in batch if each.run.id not in stale]
        results.written.extend(batch)

    for completion, error in bisect_failures(completions, write):
        run = completion.run
        why = str(error) if isinstance(error, StoreError) else describe(error).summary
        subject = f"the outcome of {run.job!r} (run {run.id}, attempt {run.attempt})"
        for outcome, state in fallbacks(run, completion.outcome, completion.state, why):
            if not bisect_failures([Completion(run, outcome, state, completion.hold)], write):
                log.warning("%s was written in a plainer form: %s", subject, why)
                break
        else:
            log.error("%s is set aside, and will be tried again: %s", subject, why)
            results.unstorable.append(completion)
    return results


def is_record_error(error: Exception) -> bool:
    """Whether the error is caused by what was written, so that trying again would not help."""
    return isinstance(error, _RECORD_ERRORS)


def bisect_failures(
    items: Sequence[T],
    work: Callable[[Sequence[T]], object],
    is_item_error: Callable[[Exception], bool] = is_record_error,
) -> list[tuple[T, Exception]]:
    """Do the work for all items, in halves wherever it fails, and return those that fail alone.

    A bad item thus does not cost the others their turn. An error that no item is to blame for is
    raised.
    """
    try:
        work(items)
    except Exception as error:
        if not (items and is_item_error(error)):
            raise
        if len(items) == 1:
            return [(items[0], error)]
    else:
        return []
    half = len(items) // 2
    failures = bisect_failures(items[:half], work, is_item_error)
    return failures + bisect_failures(items[half:], work, is_item_error)

"""Ends batches whose members have all ended, and deletes what batches and steps leave behind."""

import math
from collections.abc import Callable, Iterable

from onbeat._core.batches import BATCH_ID_LENGTH, RESULTS_BUCKET, VALUES_BUCKET, batch_of
from onbeat._core.records import Run
from onbeat._engine.state import NodeState
from onbeat._shared import batches
from onbeat._shared.batches import OPEN_BUCKET
from onbeat._shared.owned_entries import delete_some, is_run_gone, next_owner

# How many batches, or owners of entries, one round looks at.
_PAGE = 50
# In seconds. While members keep ending, their batch is looked at no more often than this.
_SHORTEST_PAUSE = 0.2
# In seconds: between the pages of a sweep that finds little to delete, and between two sweeps.
_PAUSE_IN_SWEEP, _PAUSE_AFTER_SWEEP = 5.0, 30.0


class BatchCloser:
    """Looks at a batch after its members have ended on this node, and at all of them in turn.

    The second finds those whose last member was cancelled or replaced, or whose node then died.
    """

    def __init__(self, node_state: NodeState, on_ended: Callable[[], None]) -> None:
        self._node_state = node_state
        self._on_ended = on_ended
        self._changed: set[str] = set()
        self._look_at = -math.inf
        self._next_in_turn = ""

    def on_written(self, outcomes: Iterable[Run]) -> bool:
        """From any thread: note the members among these. True if there is now work to do."""
        members = {run.id[: BATCH_ID_LENGTH + 1] for run in outcomes if "-" in run.id}
        added = set(filter(None, map(batch_of, members))) - self._changed
        self._changed |= added
        return bool(added)

    def end_batches(self, is_routine: bool) -> float:
        """End those that are done, and return the seconds until the next look."""
        node_state, now = self._node_state, self._node_state.clock.monotonic()
        # A backup leaves the chores that go by the clock to other nodes.
        if is_routine and not node_state.turn:
            page = node_state.store.kv_entries(OPEN_BUCKET, self._next_in_turn, _PAGE)
            self._next_in_turn = f"{page[-1].key}0" if len(page) == _PAGE else ""
            self._changed.update(each.key for each in page)
        if self._changed and now >= self._look_at:
            for batch_id in sorted(self._changed)[:_PAGE]:
                # Before the look, so that a member which ends during it is not forgotten.
                self._changed.discard(batch_id)
                if batches.end_if_done(node_state.store, batch_id, node_state.time.now()):
                    self._on_ended()
            self._look_at = now if len(self._changed) > _PAGE else now + _SHORTEST_PAUSE
        return max(self._look_at - now, 0) if self._changed else math.inf


class Sweeper:
    """Goes round the batches and the entries that runs and batches own, a page at a time.

    It deletes those that are over, and hurries for as long as it finds many.
    """

    def __init__(self, node_state: NodeState) -> None:
        self._node_state = node_state
        # For each bucket, where its sweep stands, and when that goes on.
        self._after = dict.fromkeys((batches.RECORDS_BUCKET, RESULTS_BUCKET, VALUES_BUCKET), "")
        self._sweep_at = dict.fromkeys(self._after, -math.inf)

    def sweep(self) -> float:
        """Do a page of each sweep that is due, and return the seconds until the next is."""
        node_state, clock = self._node_state, self._node_state.clock
        # A store clock that has jumped ahead would make every batch look old.
        if node_state.turn or node_state.time_until_steady():
            return math.inf
        for bucket in [each for each, at in self._sweep_at.items() if at <= clock.monotonic()]:
            is_of_batches = bucket == batches.RECORDS_BUCKET
            deleted = self._sweep_batches() if is_of_batches else self._sweep_entries(bucket)
            pause = _PAUSE_IN_SWEEP if self._after[bucket] else _PAUSE_AFTER_SWEEP
            is_hurried = self._after[bucket] and deleted * 10 >= _PAGE
            self._sweep_at[bucket] = clock.monotonic() + (0 if is_hurried else pause)
        return max(min(self._sweep_at.values()) - clock.monotonic(), 0)

    def _sweep_batches(self) -> int:
        store, now = self._node_state.store, self._node_state.time.now()
        page = batches.list_batches(store, self._after[batches.RECORDS_BUCKET], _PAGE)
        self._after[batches.RECORDS_BUCKET] = page[-1].id if len(page) == _PAGE else ""
        return sum(batches.delete_if_over(store, batch, now) for batch in page)

    def _sweep_entries(self, bucket: str) -> int:
        store, deleted = self._node_state.store, 0
        for _ in range(_PAGE):
            if not (owner := next_owner(store, bucket, self._after[bucket])):
                self._after[bucket] = ""
                break
            is_batch = len(owner) == BATCH_ID_LENGTH
            is_gone = (
                not batches.read_batch(store, owner) if is_batch else is_run_gone(store, owner)
            )
            deleted += is_gone
            has_more = is_gone and delete_some(store, bucket, owner)
            # "0" is the character after the slash.
            self._after[bucket] = owner if has_more else f"{owner}0"
        return deleted

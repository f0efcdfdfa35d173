"""From a window to its runs: its shards, and the hooks before and after them.

Runs that must wait for others are not created until those have ended. Until then the window is an
`OpenWindow` in the job's schedule state, with the layout that it had when it was fired.
"""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from onbeat._core.definitions import Definition, Hook
from onbeat._core.placement import PER_NODE, Placement
from onbeat._policy.misfire import OVERLAP
from onbeat._policy.run_meta import RunMeta
from onbeat._policy.schedule_state import (
    HOOK_SLOT,
    OpenWindow,
    RunEnded,
    ScheduleState,
    ShardLayout,
)
from onbeat._policy.shard_state import state_slots

# The reasons that skipped shards give.
DISABLED = "an operator has disabled this shard"
NO_NODE = "no live node could take it"
UNPREPARED = "its before_window hook did not succeed"


class NewRun(NamedTuple):
    """One run to create."""

    due: int
    meta: RunMeta
    # Set if whoever asked for the run has chosen its id.
    id: str | None = None
    # These become `Run.shard` and `Run.shards`.
    slot: int = 0
    shards: int = 1
    # The short id of the only node that may run it.
    pinned_to: str | None = None
    # Set if it is only to be recorded as skipped.
    skip_reason: str | None = None


def layout_of(
    placement: Placement, disabled: tuple[int, ...], nodes: tuple[tuple[int, str], ...]
) -> ShardLayout:
    """The shards of a window that is fired now. `nodes` matters only to a per-node job."""
    if placement.shards == PER_NODE:
        return ShardLayout(len(nodes), nodes=nodes)
    if placement.shards is None:
        # A deploy has taken its shards away, and what is left is the whole job.
        return ShardLayout(1)
    parameters = placement.shards if isinstance(placement.shards, tuple) else ()
    return ShardLayout(placement.count, parameters, disabled=disabled)


class WindowRuns:
    """Creates the runs of a split job's windows, each when its time has come.

    It changes the open windows in `schedule_state`. `busy` has the slots with a live run.
    """

    def __init__(
        self,
        definition: Definition,
        schedule_state: ScheduleState,
        busy: frozenset[int],
        first_parameters: tuple[str, ...],
    ) -> None:
        self._definition = definition
        self._state = schedule_state
        self._busy = busy
        self._first_parameters = first_parameters

    def open(self, whole: NewRun, window_id: str, layout: ShardLayout, now: int) -> list[NewRun]:
        """The first runs of a new window. `whole` is the run that it would have if not split."""
        if not layout.count:
            return [whole._replace(skip_reason=NO_NODE)]
        hooks = self._definition.hooks
        shards = tuple(sorted(set(range(layout.count)) - set(layout.disabled)))
        parts = len(shards) + 1 if "after" in hooks else len(shards)
        meta = replace(whole.meta, window=window_id, parts=parts, began=now if hooks else None)
        window = OpenWindow(whole.due, meta, layout, "before", shards)
        if "before" in hooks:
            self._state.windows.append(window)
            runs = [_hook_run(window, "before", RunMeta(start_by=meta.start_by, window=window_id))]
        elif self._definition.overlap == "queue" and not hooks:
            runs = self._queue_shards(window)
        else:
            runs = self._start_shards(window)
        for shard in layout.disabled:
            if 0 <= shard < layout.count:
                runs.append(_shard_run(window, shard, meta, DISABLED))
        if runs:
            # Whoever asked for the window knows it by this id.
            runs[0] = runs[0]._replace(id=whole.id)
        return runs

    def advance(self, now: int) -> list[NewRun]:
        """The runs of the open windows that have nothing more to wait for."""
        windows = self._state.windows
        # Those that stay open are put back.
        self._state.windows = []
        runs = []
        for window in windows:
            if window.stage == "queued":
                runs += self._start_free_shards(window)
            elif self._busy:
                self._state.windows.append(window)
            elif window.stage == "shards":
                meta = replace(window.meta, start_by=None, failed=window.shards)
                runs.append(_hook_run(window, "after", meta))
            elif window.stage == "prepared":
                runs += self._start_shards(
                    replace(window, meta=replace(window.meta, start_by=None))
                )
            else:
                # Its first hook has ended, but without success.
                runs += [_shard_run(window, each, RunMeta(), UNPREPARED) for each in window.shards]
                if wait_reason := window.meta.wait_reason:
                    self._state.ended.append(RunEnded(wait_reason, window.meta.began or now, now))
        return runs

    def _start_shards(self, window: OpenWindow) -> list[NewRun]:
        meta = window.meta
        if "after" in self._definition.hooks:
            self._state.windows.append(replace(window, stage="shards"))
            # The hook is the last run, so a planner that waits for the window waits for that.
            meta = replace(meta, wait_reason=None, reports=True)
        return self._runs_to_start(window, window.shards, meta)

    def _queue_shards(self, window: OpenWindow) -> list[NewRun]:
        """For `overlap="queue"`: each shard starts, waits, or is skipped if one already waits."""
        window = replace(window, stage="queued", meta=replace(window.meta, reports=True))
        waiting = {each.layout.slot(shard) for each in self._state.windows for shard in each.shards}
        crowded = [each for each in window.shards if window.layout.slot(each) in waiting]
        rest = replace(window, shards=tuple(sorted(set(window.shards) - set(crowded))))
        return self._start_free_shards(rest) + [
            _shard_run(window, each, window.meta, OVERLAP) for each in crowded
        ]

    def _start_free_shards(self, window: OpenWindow) -> list[NewRun]:
        """The runs of the shards whose slot is free. The window stays open for the others."""
        slot = window.layout.slot
        if waiting := tuple(each for each in window.shards if slot(each) in self._busy):
            self._state.windows.append(replace(window, shards=waiting))
        free = (each for each in window.shards if slot(each) not in self._busy)
        return self._runs_to_start(window, free, window.meta)

    def _runs_to_start(
        self, window: OpenWindow, shards: Iterable[int], meta: RunMeta
    ) -> list[NewRun]:
        slots = state_slots(self._first_parameters, window.layout.parameters)
        return [
            _shard_run(window, each, replace(meta, state_slot=slots.get(each))) for each in shards
        ]


def _shard_run(
    window: OpenWindow, shard: int, meta: RunMeta, skip_reason: str | None = None
) -> NewRun:
    layout, pinned_to = window.layout, None
    if layout.parameters:
        meta = replace(meta, parameter=layout.parameters[shard])
    if layout.nodes:
        meta = replace(meta, shard=shard)
        _, pinned_to = layout.nodes[shard]
    return NewRun(window.due, meta, None, layout.slot(shard), layout.count, pinned_to, skip_reason)


def _hook_run(window: OpenWindow, hook: Hook, meta: RunMeta) -> NewRun:
    meta = replace(meta, hook=hook, shard=0, request=window.meta.request, reports=True)
    return NewRun(window.due, meta, slot=HOOK_SLOT, shards=window.layout.count)

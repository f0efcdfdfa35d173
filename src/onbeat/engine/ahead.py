"""Tasks that were claimed ahead of a free slot, so that one claim serves many quick runs."""

import math
from collections import Counter
from heapq import heappop, heappush
from itertools import count

from onbeat.engine.settings import Roster
from onbeat.model.records import Run
from onbeat.policies.dispatch import Leaders
from onbeat.policies.paces import PATIENCE, Paces


class Anteroom:
    """One pool's. The executor's lock guards it."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self.paces = Paces()
        # A heap: by rank, and then in order of arrival.
        self._waiting: list[tuple[int, int, float, Run, Roster]] = []
        self._arrivals = count()
        # Runs of a later rank leave the slots that come free to those that are still in the store.
        self._bar = math.inf

    def __bool__(self) -> bool:
        return bool(self._waiting or self.paces)

    def runs(self) -> list[Run]:
        return [run for *_, run, _ in self._waiting]

    def add(self, run: Run, roster: Roster, rank: int, now: float) -> None:
        heappush(self._waiting, (rank, next(self._arrivals), now, run, roster))

    def take_next(self, busy: int) -> tuple[Run, Roster] | None:
        if self._waiting and busy < self._workers and self._waiting[0][0] <= self._bar:
            return heappop(self._waiting)[3:]
        return None

    def yield_to(self, leaders: Leaders | None) -> None:
        self._bar = leaders.rank if leaders else math.inf

    def room(self, leaders: Leaders | None, most: int) -> dict[str, int]:
        """How many more each leader may send. None may unless all can, or it would starve them."""
        if not leaders or not leaders.may_wait:
            return {}
        allowances = {
            lane: self.paces.allowance(lane, self._workers, most) for lane in leaders.lanes
        }
        if not all(allowances.values()):
            return {}
        here = Counter(run.lane for run in self.runs())
        return {
            lane: max(each // len(allowances) - here[lane], 0) for lane, each in allowances.items()
        }

    def patience_ends(self) -> float:
        return min((each[2] for each in self._waiting), default=math.inf) + PATIENCE

    def empty(self) -> list[Run]:
        """The pace that let them in has proved wrong."""
        runs, self._waiting = self.runs(), []
        for run in runs:
            self.paces.forget(run.lane)
        return runs

"""Keeps the history within its age and its size, a small batch at a time."""

import math
from collections.abc import Iterable
from itertools import islice
from threading import Lock

from onbeat.engine.presence import Presence
from onbeat.model.operations import HistoryGroup
from onbeat.model.records import Run
from onbeat.policies import retention

_BATCH = 1000
_GROUPS = 100
_RECORDS_BETWEEN_COMPACTIONS = 10_000
_LONGEST_PAUSE = 30.0
_PAUSE_FOR_A_RUSH = 0.02


class Pruner:
    def __init__(self, presence: Presence) -> None:
        self._presence = presence
        self._lock = Lock()
        # A dict for its order.
        self._to_trim: dict[HistoryGroup, None] = {}
        self._written = 0
        self._prune_at = -math.inf

    def note(self, runs: Iterable[Run]) -> bool:
        """Any thread may report runs that it has written. True if there is now work to do."""
        chance, draw = retention.trim_chance(self._share()), self._presence.random.random
        with self._lock:
            for run in runs:
                if run.state != "pending":
                    self._written += 1
                    if draw() < chance and not run.dead_letter:
                        self._to_trim[HistoryGroup(run.job, run.state)] = None
            return len(self._to_trim) >= _GROUPS or self._written >= _RECORDS_BETWEEN_COMPACTIONS

    def prune(self) -> float:
        """Do a batch of each chore that is due, and return the seconds until more is."""
        presence, history = self._presence, self._presence.settings.history
        compacting = self._written >= _RECORDS_BETWEEN_COMPACTIONS
        has_chores = compacting or self._to_trim or presence.clock.monotonic() >= self._prune_at
        if has_chores and self._gives_way():
            return _PAUSE_FOR_A_RUSH
        if compacting:
            self._written = 0
            presence.store.compact()
        self._trim()
        now = presence.clock.monotonic()
        # A store clock that has jumped ahead would make the whole history look old.
        if now >= self._prune_at and not presence.may_judge_in():
            pruned = presence.store.prune_history(presence.time.now() - history, _BATCH)
            if pruned == _BATCH:
                return 0
            self._prune_at = now + min(max(history / 2000, 1), _LONGEST_PAUSE)
            # Producers write these records, and they have no janitor.
            tasks = presence.lease.roster.tasks if presence.lease else []
            with self._lock:
                self._to_trim.update(
                    dict.fromkeys(HistoryGroup(task, "cancelled") for task in tasks)
                )
        if self._to_trim:
            return 0
        return max(self._prune_at - now, presence.may_judge_in())

    def _gives_way(self) -> bool:
        rush, now = self._presence.rush, self._presence.time.now()
        return rush.is_on(now) and not rush.is_overlong(now)

    def _trim(self) -> None:
        with self._lock:
            groups = list(islice(self._to_trim, _GROUPS))
        if groups and self._presence.store.trim_history(groups, self._share(), _BATCH) < _BATCH:
            with self._lock:
                for group in groups:
                    del self._to_trim[group]

    def _share(self) -> int:
        lease = self._presence.lease
        jobs = len(lease.roster.jobs) if lease else 1
        return retention.share(self._presence.settings.history_limit, jobs)

"""Writes outcomes back, and claims runs for the slots that are free."""

import math
from collections.abc import Callable, Iterable
from threading import Lock

from onbeat.engine.executor import Executor
from onbeat.engine.outbox import Outbox
from onbeat.engine.presence import Lease, Presence
from onbeat.engine.service import IDLE, Service, log
from onbeat.model.errors import StoreError
from onbeat.model.operations import Claimed, Want
from onbeat.policies import outcomes
from onbeat.policies.lanes import WINDOW_LANES

_BATCH = 1000
_POLL = 1.0
_POLL_WITHOUT_WAKE_UPS = 0.5
# A claim that failed can still commit, long after. These count in beats.
_BEATS_OF_DOUBT = 15
_BEATS_BETWEEN_CHECKS = 15


class Dispatcher(Service):
    def __init__(
        self,
        presence: Presence,
        outbox: Outbox,
        executor: Executor,
        on_drained: Callable[[], None],
    ) -> None:
        super().__init__(presence.clock, presence.outages)
        self._presence = presence
        self._outbox = outbox
        self._executor = executor
        self._on_drained = on_drained
        # For each lane, the store time from which it is worth asking.
        self._worth_asking: dict[str, int] = {}
        self._hints: dict[str, int] = {}
        self._hints_lock = Lock()
        self._poll_at = -math.inf
        self._doubt_until = -math.inf
        self._reconcile_at = self._clock.monotonic() + self._beats(_BEATS_BETWEEN_CHECKS)

    def expect(self, lanes: Iterable[tuple[str, int]]) -> None:
        """Any thread may say that a lane has, or may have, a run that is ready at some time."""
        with self._hints_lock:
            _keep_earliest(self._hints, lanes)
        self.alarm.set()

    def step(self) -> float:
        presence = self._presence
        self._outbox.flush()
        if presence.grace_ends is not None:
            return self._drain()
        lease = presence.trusted_lease()
        if not lease:
            return IDLE
        if self._clock.monotonic() >= self._reconcile_at:
            self._hand_back_strays(lease)
        with self._hints_lock:
            hints, self._hints = self._hints, {}
        _keep_earliest(self._worth_asking, hints.items())
        wants = self._wants()
        if wants or self._clock.monotonic() >= self._poll_at:
            self._claim(lease, wants)
        return 0 if self._outbox else self._delay()

    def _wants(self) -> list[Want]:
        now = self._presence.time.now()
        return [
            Want([lane], min(free, _BATCH))
            for pool, lane in WINDOW_LANES.items()
            if self._worth_asking.get(lane, math.inf) <= now and (free := self._executor.free(pool))
        ]

    def _claim(self, lease: Lease, wants: list[Want]) -> None:
        presence, asked_at = self._presence, self._clock.monotonic()
        try:
            claimed = presence.store.claim(lease.node, wants)
        except StoreError:
            if wants:
                self._reconcile_at = asked_at
                self._doubt_until = self._clock.monotonic() + self._beats(_BEATS_OF_DOUBT)
            raise
        presence.time.observe(claimed.now, asked_at)
        self._executor.start(claimed.runs, lease.roster)
        self._worth_asking = _worth_asking(wants, claimed)
        self._poll_at = asked_at + (_POLL if presence.listening else _POLL_WITHOUT_WAKE_UPS)

    def _delay(self) -> float:
        """A lane whose pool is full needs no timer, because a freed slot sets the alarm."""
        timers = [
            self._presence.time.until(self._worth_asking[lane])
            for pool, lane in WINDOW_LANES.items()
            if lane in self._worth_asking and self._executor.free(pool)
        ]
        chores = min(self._poll_at, self._reconcile_at) - self._clock.monotonic()
        return max(min([chores, *timers]), 0)

    def _hand_back_strays(self, lease: Lease) -> None:
        """Give back runs that the store says are ours, but whose claim's reply never came."""
        # In this order, a run that is known here is either still active or already settled.
        known = {(each.run.id, each.run.token) for each in self._executor.active()}
        self._outbox.flush()
        for run in self._presence.store.running([lease.node.id]):
            if (run.id, run.token) not in known:
                log.info("handing back run %s of %s, whose claim got no reply", run.id, run.job)
                self._outbox.put(outcomes.unstarted(run))
        self._outbox.flush()
        now = self._clock.monotonic()
        in_doubt = now < self._doubt_until
        self._reconcile_at = now + self._beats(1 if in_doubt else _BEATS_BETWEEN_CHECKS)

    def _drain(self) -> float:
        presence = self._presence
        if presence.drained or self._executor.active():
            return IDLE
        if presence.lease and self._doubt_until > -math.inf:
            self._hand_back_strays(presence.lease)
        self._outbox.flush()
        presence.drained = True
        self._on_drained()
        return IDLE

    def _beats(self, count: int) -> float:
        return count * self._presence.settings.beat


def _keep_earliest(times: dict[str, int], lanes: Iterable[tuple[str, int]]) -> None:
    for lane, ready_at in lanes:
        times[lane] = min(ready_at, times.get(lane, ready_at))


def _worth_asking(wants: list[Want], claimed: Claimed) -> dict[str, int]:
    """A lane that gave less than was asked has nothing more for this node at present."""
    exhausted = {
        lane
        for want in wants
        if sum(run.lane in want.lanes for run in claimed.runs) < want.limit
        for lane in want.lanes
    }
    times = {
        head.lane: head.upcoming if head.lane in exhausted else head.first for head in claimed.heads
    }
    return {lane: at for lane, at in times.items() if at is not None}

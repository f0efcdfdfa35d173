"""A client's path to the store, on which requests and replies take time and go astray."""

from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from onbeat import StoreError

FATES = ("refused", "lost", "late", "unanswered", "reset", "slow")


class NetworkFault(NamedTuple):
    """What a path does to some of the calls that set out on it."""

    chance: float
    fates: tuple[str, ...]
    # On the timeline. Late requests have arrived by then.
    until: int


class Link:
    def __init__(self, world, name, deadline):
        self._world, self._name, self._deadline = world, name, deadline
        self._timeline, self._random = world.timeline, world.random
        self.fault = None
        # By method: what to do just before its next call that would write something.
        self.traps = {}

    def __getattr__(self, method):
        return partial(self._call, method)

    @property
    def current_fault(self):
        for fault in (self._world.store_fault, self.fault):
            if fault and self._timeline.elapsed < fault.until:
                return fault
        return None

    @contextmanager
    def transaction(self, limit):
        yield _Transaction(self)

    def _call(self, method, *arguments):
        if method in self.traps and [] not in arguments:
            self.traps.pop(method)()
            # So that a freeze takes hold.
            self._wait(0.001)
        random, fault = self._random, self.current_fault
        fate = fault and random.random() < fault.chance and random.choice(fault.fates)
        serve = partial(self._world.serve, self._name, method, arguments)
        if not fate or fate == "slow":
            trip = self._deadline / 2 if fate else self._world.latency
            self._wait(random.uniform(0, trip) if fate or random.random() < 0.5 else 0)
            answer = serve()
            self._wait(random.uniform(0, trip))
            return answer
        if fate == "late":
            left = (fault.until - self._timeline.elapsed) / 1000
            delay = random.choice([random.uniform(0, left), left * 0.9])
            self._world.later(delay, partial(self._arrive, serve, fault, method, arguments))
        elif fate in ("unanswered", "reset"):
            with suppress(StoreError):
                serve()
        self._wait(0.001 if fate in ("refused", "reset") else self._deadline)
        raise StoreError(f"the call was {fate}")

    def _arrive(self, serve, fault, method, arguments):
        """When it can do most harm: a claim as runs are ready, others just after a write."""
        world, signals = self._world, self._world.signals
        waits_for_reaping = self._random.random() < 0.5

        def is_time():
            if method == "claim":
                node, requests, _ = arguments
                is_early = waits_for_reaping and world.store.is_alive(node)
                return not is_early and world.store.has_ready(requests)
            return world.signals != signals

        left = (fault.until - self._timeline.elapsed) / 1000
        self._timeline.suspend(max(left, 0), is_time)
        with suppress(StoreError):
            serve()

    def _wait(self, seconds):
        if seconds:
            self._timeline.suspend(seconds, self._world.is_over)
        if self._timeline.closed:
            raise StoreError("the simulation is over")


class _Transaction:
    def __init__(self, link):
        self._link = link
        self.connection = []

    def complete(self, run, effects=None):
        return self._link.commit(self.connection, run, effects)

    def may_have_committed(self):
        return False

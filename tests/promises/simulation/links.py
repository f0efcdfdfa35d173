"""A client's path to the store, on which requests and replies take time and go astray."""

from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from onbeat import StoreError

FATES = ("refused", "lost", "late", "unanswered", "reset", "slow")


class Weather(NamedTuple):
    """What a path does to some of the calls that set out on it."""

    chance: float
    fates: tuple[str, ...]
    # On the timeline. Late requests have arrived by then.
    until: int


class Link:
    def __init__(self, world, name, deadline):
        self._world, self._name, self._deadline = world, name, deadline
        self._timeline, self._random = world.timeline, world.random
        self.weather = None

    def __getattr__(self, method):
        return partial(self._call, method)

    @property
    def trouble(self):
        for weather in (self._world.weather, self.weather):
            if weather and self._timeline.elapsed < weather.until:
                return weather
        return None

    @contextmanager
    def transaction(self, limit):
        yield _Transaction(self)

    def _call(self, method, *arguments):
        random, weather = self._random, self.trouble
        fate = weather and random.random() < weather.chance and random.choice(weather.fates)
        serve = partial(self._world.serve, self._name, method, arguments)
        if not fate or fate == "slow":
            trip = self._deadline / 2 if fate else self._world.latency
            self._wait(random.uniform(0, trip) if fate or random.random() < 0.5 else 0)
            answer = serve()
            self._wait(random.uniform(0, trip))
            return answer
        if fate == "late":
            left = (weather.until - self._timeline.elapsed) / 1000
            self._world.later(random.choice([left, random.uniform(0, left)]), serve)
        elif fate in ("unanswered", "reset"):
            serve()
        self._wait(0.001 if fate in ("refused", "reset") else self._deadline)
        raise StoreError(f"the call was {fate}")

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

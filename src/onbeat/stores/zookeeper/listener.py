"""Wake-ups by watches, on a node for each topic."""

import time
from threading import Event

from onbeat.model.operations import Topic
from onbeat.stores.zookeeper.connection import Call, Connection
from onbeat.stores.zookeeper.log import TOPICS

# Watches go with their connection, and not always with notice.
_SECONDS_BETWEEN_LOOKS = 5


class ZookeeperListener:
    def __init__(self, connection: Connection, root: str) -> None:
        self._connection = connection
        self._root = root
        stirred = self._stirred = Event()
        # Not a method, through which kazoo would keep a forgotten connection open.
        self._watch = lambda event: stirred.set()
        self._heard = self._look()

    def wait(self, seconds: float) -> set[Topic]:
        until = time.monotonic() + seconds
        while True:
            stirred = self._stirred.wait(min(until, self._look_at) - time.monotonic())
            if stirred or time.monotonic() >= self._look_at:
                before, self._heard = self._heard, self._look()
                if topics := {topic for topic in TOPICS if self._heard[topic] != before[topic]}:
                    return topics
            if time.monotonic() >= until:
                return set()

    def close(self) -> None:
        pass

    def _look(self) -> dict[Topic, int | None]:
        self._stirred.clear()
        self._look_at = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        with self._connection.call() as call:
            return call.repeatable(lambda: self._last_writes(call))

    def _last_writes(self, call: Call) -> dict[Topic, int | None]:
        requests = [call.kazoo.exists_async(f"{self._root}/{t}", self._watch) for t in TOPICS]
        stats = map(call.result, requests)
        return {topic: stat and stat.mzxid for topic, stat in zip(TOPICS, stats, strict=True)}

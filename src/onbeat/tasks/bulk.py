"""Enqueueing a stream of prepared calls, a batch at a time."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from onbeat import producer
from onbeat.model.errors import ConfigError, shown
from onbeat.tasks.queue import Queue
from onbeat.tasks.streams import checked_stream, total
from onbeat.tasks.task import Prepared


def enqueue_many(queue: Queue, calls: Iterable[Prepared], connection: object) -> int:
    def connection_of(call: Prepared) -> object:
        if not isinstance(call, Prepared):
            raise ConfigError(f"{shown(call)} is not a prepared call; give task.prepare(...)")
        if call._task._queue is not queue:
            raise ConfigError(
                f"task {call._task.name!r} belongs to another scheduler; use that one"
            )
        return connection if call._connection is None else call._connection

    def store_batches() -> Iterator[int]:
        for chosen, group in groupby(checked_stream(calls), key=connection_of):
            for batch in producer.batches(call._submission() for call in group):
                queue.enqueue(batch, chosen)
                yield len(batch)

    return total(store_batches(), "calls had been enqueued")

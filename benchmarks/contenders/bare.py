"""The least that a store must do for each kind of work: a ceiling, and no scheduler."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing
from importlib import import_module

from benchmarks.contenders.base import Queue, Stopwatch, chunks
from benchmarks.rig import ledger

BATCH = 500


class BareStore(ABC):
    @abstractmethod
    def create(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def add(self, tasks: list[tuple[int, str]]) -> None: ...

    @abstractmethod
    def claim(self, owner: int) -> list[tuple[int, str]]:
        """Lease a batch of tasks."""

    @abstractmethod
    def acknowledge(self, owner: int, ids: list[int]) -> None:
        """Delete those that are still this owner's."""

    @abstractmethod
    def lock_and_unlock(self, name: str, holder: str) -> None:
        """ShedLock's two statements."""


class BareJobs(BareStore):
    """A job's windows are the whole numbers, so there is no schedule to work out."""

    @abstractmethod
    def declare(self, jobs: int) -> None: ...

    @abstractmethod
    def fire(self, windows: int) -> list[tuple[int, int]] | None:
        """Move a batch of cursors by compare-and-set, and create their runs. None at the end."""

    @abstractmethod
    def finish(self, runs: list[tuple[int, int]]) -> None:
        """Record their success, for good."""


def connect(url: str) -> closing:
    return closing(import_module(f"benchmarks.contenders.bare_{url.partition(':')[0]}").Store(url))


class Bare(Queue):
    name = "bare loop"
    backlog = 100_000
    has_bulk = True

    def enqueue(self, url: str, numbers: Sequence[int], *, bulk: bool) -> float:
        with connect(url) as store:
            store.create()
            with Stopwatch() as watch:
                for some in chunks(numbers) if bulk else ([number] for number in numbers):
                    store.add([(number, json.dumps({"number": number})) for number in some])
        return watch.seconds

    def work(self, url: str) -> None:
        with connect(url) as store:
            while tasks := store.claim(os.getpid()):
                for _, payload in tasks:
                    ledger.plain(**json.loads(payload))
                store.acknowledge(os.getpid(), [task for task, _ in tasks])

    def fire(self, url: str, windows: int) -> None:
        with connect(url) as store:
            while (runs := store.fire(windows)) is not None:
                for job, window in runs:
                    ledger.note(job * windows + window)
                store.finish(runs)

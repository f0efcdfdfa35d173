"""One trial's fresh store, its worker processes and their ledger."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from benchmarks.rig import usage
from benchmarks.rig.ledger import Ledger, Miscount
from benchmarks.rig.relay import Relay
from benchmarks.rig.worker import work
from tests.support import pids
from tests.support.servers import PostgresServer, RedisServer
from tests.support.waiting import wait_for

_SERVERS = {"PostgreSQL": PostgresServer, "Redis": RedisServer}
STORES = (*_SERVERS, "SQLite")
PROCESSES = 2
WORKER_CPU, STORE_CPU = "worker CPU µs a run", "store CPU µs a run"


class Site:
    def __init__(self, store: str) -> None:
        self._store = store
        self.workers: list[Any] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._store == "SQLite":
                self._server = None
                self.url = f"sqlite:///{stack.enter_context(TemporaryDirectory())}/store.db"
            else:
                self._server = stack.enter_context(_SERVERS[self._store](durable=True))
                # A clean shutdown would only write what nobody reads.
                stack.callback(self._server.kill)
                self.url = self._server.url
            # In memory, so that it takes no turn at the store's disk.
            self.ledger = Ledger(Path(stack.enter_context(TemporaryDirectory(dir="/dev/shm"))))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_workers()
        self._stack.close()

    def relay(self, delay: float = 0) -> Relay:
        return self._stack.enter_context(Relay(self.url, delay))

    def analyse(self) -> None:
        """As PostgreSQL would have done by itself, had the load come slowly."""
        if isinstance(self._server, PostgresServer):
            with self._server.connect() as connection:
                connection.execute("ANALYZE")

    def runs_in_history(self) -> int:
        """On PostgreSQL."""
        count = """SELECT count(*) + (SELECT coalesce(sum(size), 0) FROM onbeat_history_blocks)
            FROM onbeat_history"""
        with self._server.connect() as connection:
            return connection.execute(count).fetchone()[0]

    @contextmanager
    def held_snapshot(self) -> Iterator[None]:
        """On PostgreSQL. Like a long report or a dump, it keeps dead rows from being removed."""
        holding = "SELECT backend_xmin FROM pg_stat_activity WHERE pid = pg_backend_pid()"
        with self._server.connect() as connection:
            connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
            oldest = connection.execute(holding).fetchone()
            yield
            connection.execute("SELECT pg_stat_clear_snapshot()")
            if connection.execute(holding).fetchone() != oldest:
                raise RuntimeError("the snapshot was not held to the end")

    def start(
        self,
        job: Callable[[str], object],
        *,
        url: str = "",
        count: int = PROCESSES,
        pause: float = 0,
    ) -> None:
        """Each calls `job` with the store's URL, once all have loaded their libraries."""
        spawn = multiprocessing.get_context("spawn")
        together = spawn.Barrier(count + 1)
        arguments = (job, url or self.url, self.ledger.folder, pause, together)
        for _ in range(count):
            self.workers.append(spawn.Process(target=work, args=arguments))
            self.workers[-1].start()
        together.wait(120)

    def wait_for_calls(self, total: int, seconds: float = 180) -> None:
        def done() -> bool:
            if any(each.exitcode for each in self.workers):
                raise Miscount("a worker failed")
            return len(self.ledger) >= total

        wait_for(done, f"{total:,} calls", seconds, every=0.05)

    def stop_workers(self) -> None:
        while self.workers:
            worker = self.workers.pop()
            # Some peers fork. Frozen first, so that it replaces none of those that are ended.
            if worker.is_alive():
                os.kill(worker.pid, signal.SIGSTOP)
                for child in pids.children(worker.pid):
                    with suppress(ProcessLookupError):
                        os.kill(child, signal.SIGKILL)
                worker.kill()
            worker.join()

    def store_cpu(self) -> float:
        return usage.cpu_seconds(self._server.pid) if self._server else 0

    def worker_cpu(self) -> float:
        return usage.cpu_seconds(*(each.pid for each in self.workers))

    def cost_of(self, wait: Callable[[], object]) -> dict[str, float]:
        """The CPU time of each run that starts during `wait`. It is empty if none does."""
        before = self._used()
        wait()
        runs, workers, store = (now - then for now, then in zip(self._used(), before, strict=True))
        # SQLite works inside the workers.
        seconds = {WORKER_CPU: workers} | ({STORE_CPU: store} if self._server else {})
        return {column: each / runs * 1e6 for column, each in seconds.items()} if runs else {}

    def cost_between(self, first: int, last: int, seconds: float = 180) -> dict[str, float]:
        """The same, from when the ledger has `first` calls until it has `last`."""
        self.wait_for_calls(first, seconds)
        return self.cost_of(lambda: self.wait_for_calls(last, seconds))

    def worker_megabytes(self) -> float:
        return max(usage.peak_megabytes(each.pid) for each in self.workers)

    def _used(self) -> tuple[int, float, float]:
        return len(self.ledger), self.worker_cpu(), self.store_cpu()

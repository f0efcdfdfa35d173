"""Nodes and a producer that keep working while a test does things to their store."""

import secrets
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count
from threading import Event, Thread
from typing import NamedTuple

from onbeat import Scheduler, StoreError, current_run
from tests.support.servers.group import ELECTION_SECONDS
from tests.support.waiting import wait_for

NODE_TIMEOUT = "3s"
WINDOW_MILLIS = 250
SECONDS_BETWEEN_TASKS = 0.03
# With braces, which must not choose a slot on Redis Cluster.
JOB, TASK = "{tick}", "pay{}{a}"


class Start(NamedTuple):
    node: str
    # A window's epoch milliseconds, or a task's number.
    what: int
    run: str
    attempt: int


class Workload:
    """`with` starts it, and returns once every node has worked."""

    def __init__(self, url, namespace, nodes=2, padding=0):
        """Each task carries `padding` more characters."""
        self.windows, self.tasks = [], []
        self.acknowledged, self.refusals = [], []
        self._padding = padding
        self._names = [f"node-{number}" for number in range(nodes)]
        self._nodes = [self._declare(url, namespace, name)[0] for name in self._names]
        self._app, self._task = self._declare(url, namespace, "producer")
        self.admin = self._app.admin
        self._done = Event()
        self._producer = Thread(target=self._produce, name="producer")
        self._crash = None

    def __enter__(self):
        with ExitStack() as running:
            running.enter_context(self.admin)
            for node in self._nodes:
                running.enter_context(node)
            self._producer.start()
            running.callback(self._stop_producing)
            self.wait_for_work()
            self._running = running.pop_all()
        return self

    def __exit__(self, *exception):
        self._running.close()

    def wait_for_work(self):
        """Until a window and a task that are still to come have run, and each node has worked."""
        now, number = time.time() * 1000, max(self.acknowledged, default=-1) + 1

        def worked():
            windows = [each for each in self.windows if each.what > now]
            tasks = [each for each in self.tasks if each.what > number]
            nodes = {each.node for each in windows + tasks}
            return windows and tasks and nodes == set(self._names)

        wait_for(lambda: self._crash or worked(), "every node to work", ELECTION_SECONDS)
        assert not self._crash

    def wait_for_refusal(self, text=""):
        """The next `StoreError` that an enqueue raises with this text in it."""
        earlier = len(self.refusals)
        return wait_for(
            lambda: next((each for each in self.refusals[earlier:] if text in each), None),
            f"an enqueue to be refused with {text!r}",
            ELECTION_SECONDS,
        )

    def assert_nothing_lost_or_repeated(self):
        self.wait_for_work()
        self._stop_producing()
        last_window = max(each.what for each in self.windows)
        wait_for(lambda: not self._tasks_not_run(), "every acknowledged task to run", 60)
        wait_for(lambda: not self._windows_unaccounted(last_window), "every window to be run", 60)

        assert repeated(each.what for each in self.windows) == []
        # A task may run again when its node is given up, but only as its run's next attempt.
        assert repeated((each.run, each.attempt) for each in self.tasks) == []
        assert repeated(what for what, _ in {(each.what, each.run) for each in self.tasks}) == []

    def _tasks_not_run(self):
        return set(self.acknowledged) - {each.what for each in self.tasks}

    def _windows_unaccounted(self, last):
        """Those that neither ran nor are recorded as lost with a node."""
        ran = {each.what for each in self.windows}
        missing = set(range(min(ran), last, WINDOW_MILLIS)) - ran
        with suppress(StoreError):
            missing -= {millis(run.due) for run in self.admin.runs(job=JOB, state="lost")}
        return missing

    def _declare(self, url, namespace, name):
        app = Scheduler(url, namespace=namespace, node_name=name, node_timeout=NODE_TIMEOUT)

        @app.every(f"{WINDOW_MILLIS}ms", name=JOB, missed="all", overlap="allow")
        def tick():
            run = current_run()
            self.windows.append(Start(name, millis(run.due), run.id, run.attempt))

        @app.task(name=TASK)
        def pay(number: int, padding: str):
            run = current_run()
            self.tasks.append(Start(name, number, run.id, run.attempt))

        return app, pay

    def _produce(self):
        for number in count():
            if self._done.wait(SECONDS_BETWEEN_TASKS):
                return
            try:
                self._task.enqueue(number, secrets.token_hex(self._padding // 2))
                self.acknowledged.append(number)
            except StoreError as error:
                self.refusals.append(str(error))
            except Exception as error:
                self._crash = error
                raise

    def _stop_producing(self):
        self._done.set()
        self._producer.join()


def millis(instant):
    return round(instant.timestamp() * 1000)


def repeated(items):
    return [item for item, times in Counter(items).items() if times > 1]

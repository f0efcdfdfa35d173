"""The application's callers and its operators, who go on through every fault."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from onbeat._core.errors import ConfigError, NotFound, StoreError
from tests.promises.evidence import Cancellation, Enqueue
from tests.promises.workload import (
    EXPIRES,
    MAX_DELAY,
    MEMBER,
    NOISY,
    QUICK_TASK,
    THEN,
    UNIQUE_FOR,
    Handlers,
    declare,
)

# The kinds of call whose keys are their whole point.
WITH_OWN_KEYS = ("debounced", "unique")


class Clients:
    def __init__(self, app, evidence, random, store_now):
        """`app` is not started. The clock gives epoch seconds."""
        self._app, self._admin = app, app.admin.acting_as("operator")
        self._evidence = evidence
        self._random = random
        self._store_now = store_now
        shapes, idle = evidence.workload.shapes, Handlers(None, None)
        # As producers' stubs often are, these are without the workers' options.
        stubs = [
            replace(each, options={"ordered": each.calls == "ordered"})
            for each in shapes
            if each.is_task and each.calls
        ]
        self._calls = {each.name: each.calls for each in stubs}
        self._limited = [
            each.name
            for each in shapes
            if each.name in self._calls and (each.calls != "plain" or "rate" in each.options)
        ]
        self._tasks = {each.name: declare(app, each, 1, idle) for each in stubs}
        in_batches = [each for each in shapes if each.name in (MEMBER, THEN)]
        self._in_batches = [declare(app, each, 1, idle) for each in in_batches]
        self._jobs = [each.name for each in shapes if not each.is_task]
        self._paused = evidence.paused

    def act(self):
        weights = {
            self._enqueue: 60,
            self._enqueue_again: 10,
            self._enqueue_burst: 1.5,
            self._enqueue_several: 6,
            self._make_batch: 8,
            self._cancel_by_key: 10,
            self._run_now: 3,
            self._cancel: 3,
            self._pause: 1,
            self.resume: 6,
        }
        with suppress(StoreError, NotFound):
            self._random.choices(list(weights), list(weights.values()))[0]()

    def resume(self):
        # They stay listed, since a pause that was given up on can still arrive.
        for job in self._paused:
            with suppress(NotFound):
                self._admin.resume(job)

    def enqueue_batch(self, task, count):
        """Only for load: the evidence does not have them."""
        with suppress(StoreError):
            self._app.enqueue_many(self._tasks[task].prepare(-1) for _ in range(count))

    def enqueue_poison(self, task):
        with suppress(StoreError):
            # Late enough for the reply to come first.
            self._evidence.poisons.add(self._enqueue(task, at=round(self._store_now() + 1, 3)))

    def discard_dead_letters(self):
        with suppress(StoreError):
            for task in self._tasks:
                self._admin.discard_failed(task)

    def _enqueue(self, task=None, key=None, at=None):
        random, enqueues = self._random, self._evidence.enqueues
        number, task = len(enqueues), task or random.choice(list(self._tasks))
        if random.random() < 0.4 and self._calls[task] != "tenants":
            key = key or f"order-{number}"
        at = at or round(self._store_now() + random.choice([0, 0, 0.3, 2, 5]), 3)
        options = self._options(self._calls[task], number, key, at)
        not_before = at if "at" in options else 0
        call = Enqueue(task, number, options["key"], not_before, None, options.get("partition"))
        enqueues.append(call)
        call.run = self._tasks[task].using(**options).enqueue(number).id
        call.acknowledged, call.calls_before_reply = self._store_now(), len(enqueues)
        return call.run

    def _options(self, calls, number, key, at):
        """What `using` gets, for each kind of call."""
        plain = {"at": datetime.fromtimestamp(at, UTC), "key": key}
        one_of_two = self._random.choice("aab")
        return {
            "plain": plain,
            "partitioned": plain | {"partition": one_of_two},
            "ordered": plain | {"partition": one_of_two},
            "tenants": plain | {"partition": NOISY if number % 5 else f"quiet {number}"},
            "expiring": plain | {"expires": EXPIRES},
            "debounced": {"key": one_of_two, "delay": MAX_DELAY, "max_delay": MAX_DELAY},
            "unique": {"key": one_of_two, "unique_for": UNIQUE_FOR},
        }[calls]

    def _enqueue_several(self):
        """Enough for a limit to matter."""
        for task in self._random.sample(self._limited, min(len(self._limited), 1)):
            for _ in range(7):
                self._enqueue(task, at=round(self._store_now(), 3))

    def _make_batch(self):
        if self._in_batches:
            (member, then), size = self._in_batches, self._random.randint(0, 4)
            batch = self._app.batch(map(member.prepare, range(size)), then=then.prepare())
            self._evidence.batches[batch.id] = size

    def _enqueue_burst(self):
        at = round(self._store_now() + 1, 3)
        for _ in range(24 if QUICK_TASK in self._tasks else 0):
            self._enqueue(QUICK_TASK, at=at)

    def _enqueue_again(self):
        if call := self._recent_with_key():
            self._enqueue(call.task, call.key)

    def _cancel_by_key(self):
        if call := self._recent_with_key():
            cancellation = Cancellation(call.task, call.key, len(self._evidence.enqueues))
            self._evidence.cancellations.append(cancellation)
            cancellation.confirmed = self._tasks[call.task].cancel(call.key)

    def _recent_with_key(self):
        recent = self._evidence.enqueues[-6:]
        keyed = [
            each for each in recent if each.key and self._calls[each.task] not in WITH_OWN_KEYS
        ]
        return keyed and self._random.choice(keyed)

    def _run_now(self):
        with suppress(ConfigError):  # The job is retired.
            self._admin.run_now(self._random.choice(self._jobs))

    def _cancel(self):
        if runs := self._admin.runs(state=self._random.choice(["pending", "running"]), limit=5):
            self._evidence.cancels.add(run_id := self._random.choice(runs).id)
            self._admin.cancel(run_id)

    def _pause(self):
        if (job := self._random.choice(self._jobs)) not in self._paused:
            self._paused.append(job)
        self._admin.pause(job)

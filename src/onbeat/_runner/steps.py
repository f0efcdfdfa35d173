"""Resumable steps: calls whose results are stored, so that a later attempt need not repeat them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any, TypeVar

from msgspec import Raw

from onbeat._core.errors import (
    ConfigError,
    LeaseLost,
    RunFailed,
    Unstorable,
)
from onbeat._core.polling import through_outage
from onbeat._core.records import Run
from onbeat._core.time import Clock
from onbeat._core.validation import checked_name
from onbeat._core.verdicts import FailForGood
from onbeat._policy.run_meta import read_meta
from onbeat._runner.arguments import Codec
from onbeat._shared.steps import StoredStep, read_step
from onbeat.stores.protocols import Store

T = TypeVar("T")

_MOST_STEPS = 10_000


class Steps:
    """The steps of one attempt. Its threads and coroutines may run several at once."""

    def __init__(
        self, run: Run, store: Store, clock: Clock, limit: int, check: Callable[[], None]
    ) -> None:
        """`limit` is the size of a result. `check` raises if the run is told to stop."""
        self.run, self.store, self.clock = run, store, clock
        self.limit, self.check = limit, check
        self.call = read_meta(run.meta).call
        self._lock = Lock()
        self._names: set[str] = set()
        self._count = 0

    @contextmanager
    def begin(self, name: str, function: Callable[..., Any]) -> Iterator["Step"]:
        """Reserve the name. A step that raises frees it, so that the handler can try again."""
        checked_name(name, "a step's name")
        if not callable(function):
            raise ConfigError(f"step {name!r} has no function; write step({name!r}, function, ...)")
        with self._lock:
            if name in self._names:
                raise ConfigError(
                    f"two steps of this attempt are named {name!r}; give each its own name, "
                    'as with f"mail-{user_id}"'
                )
            if len(self._names) >= _MOST_STEPS:
                raise ConfigError(
                    f"step {name!r} is one more than the {_MOST_STEPS:,} that a run may have; "
                    "do more in each step, or use a batch"
                )
            self._names.add(name)
            number = self._count = self._count + 1
        try:
            yield Step(self, name, number, Codec(function, self.run.job, self.limit))
        except BaseException:
            self._names.discard(name)
            raise

    def keep_trying(self, call: Callable[[], T]) -> T:
        """Make a store call through an outage, since a new attempt would repeat the step."""
        return through_outage(call, self.clock, lambda _: self.check())


class Step:
    """One step: `load` it, and if that finds nothing, call its function and `save` the result."""

    def __init__(self, steps: Steps, name: str, number: int, codec: Codec) -> None:
        self._steps = steps
        self._name = name
        self._number = number
        self._codec = codec
        self._started = 0
        self.result: Any = None

    def load(self) -> bool:
        """Set `result` to that of an earlier attempt, and return whether there was one."""
        steps = self._steps
        stored = steps.keep_trying(lambda: read_step(steps.store, steps.run.id, self._name))
        if not stored or stored.call != steps.call:
            # Between two steps is the place where stopping loses nothing.
            steps.check()
            self._started = steps.clock.wall()
            return False
        text = bytes(stored.result).decode()
        try:
            self.result = None if text == "null" else self._codec.decode_result(text)
        except RunFailed as error:
            raise FailForGood(f"step {self._name!r} was stored by other code: {error}") from None
        return True

    def save(self, result: object) -> None:
        steps, run = self._steps, self._steps.run
        try:
            text = "null" if result is None else self._codec.encode_result(result)
            times = self._started, steps.clock.wall()
            step = StoredStep(self._name, run.attempt, self._number, *times, steps.call, Raw(text))
            is_held = steps.keep_trying(lambda: steps.store.write_kv_for(run, [step.entry(run.id)]))
        except (ConfigError, Unstorable) as error:
            # Its work is done, so this must not be a reason to do it again.
            raise FailForGood(f"step {self._name!r} has run, but {error}") from None
        if not is_held:
            raise LeaseLost(
                f"run {run.id} no longer belongs to this node; step {self._name!r} was not stored"
            )
        self.result = result

"""The store calls that a handler makes through `current_run()`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from onbeat.context import RunContext
from onbeat.engine import state
from onbeat.engine.endings import label, state_note, with_progress
from onbeat.engine.outbox import Ending
from onbeat.engine.presence import Presence
from onbeat.model.errors import ConfigError, LeaseLost
from onbeat.policies import outcomes
from onbeat.policies.memos import effects_of


class Attendant:
    def __init__(self, presence: Presence, on_settled: Callable[[Sequence[Ending]], None]) -> None:
        self._presence = presence
        self._on_settled = on_settled

    def load_state(self, context: RunContext) -> tuple[dict[str, Any], str]:
        return state.load(self._presence.store, context._names, context._run)

    def is_draining(self) -> bool:
        return self._presence.on_standby or self._presence.grace_ends is not None

    @contextmanager
    def transaction(self, context: RunContext) -> Iterator[Any]:
        presence, run = self._presence, context._run
        if context._transacted:
            raise ConfigError("transaction() completes the run, so an attempt can use it only once")
        context._transacted = True
        with presence.store.transaction(presence.settings.longest_write_lock) as transaction:
            yield transaction.connection
            context._completing = True
            outcome = with_progress(outcomes.succeeded(run, presence.time.now()), context)
            if not transaction.complete(outcome, effects_of(outcome, state_note(context))):
                raise LeaseLost(f"{label(run)} no longer belongs to this node; nothing was written")
        context._completed = True
        self._on_settled([Ending(run, outcome)])

"""Lets an integration, such as Sentry's, follow every attempt in the process.

Unlike middleware, an observer needs no scheduler, and learns what became of the run.
"""

from collections.abc import Callable
from typing import TypeAlias

from onbeat._core.definitions import Definition
from onbeat._core.records import Run
from onbeat._engine.service import log
from onbeat._runner.context import RunContext

# Takes the attempt's outcome, and what its handler raised. The outcome is None if the run's own
# transaction has completed it.
OnEnd: TypeAlias = Callable[[Run | None, BaseException | None], None]
# Is called before the handler. It and what it returns are called in the run's own context.
Observer: TypeAlias = Callable[[RunContext, Definition], OnEnd | None]

observers: list[Observer] = []


def begin(context: RunContext, definition: Definition) -> list[OnEnd]:
    """Tell the observers that an attempt begins. One that fails is logged, and changes nothing."""
    endings = []
    for observer in observers:
        try:
            if on_end := observer(context, definition):
                endings.append(on_end)
        except Exception:
            log.exception("an integration failed before the run")
    return endings


def end(endings: list[OnEnd], outcome: Run | None, error: BaseException | None) -> None:
    """Tell the observers how the attempt has ended."""
    while endings:
        try:
            endings.pop()(outcome, error)
        except Exception:
            log.exception("an integration failed after the run")

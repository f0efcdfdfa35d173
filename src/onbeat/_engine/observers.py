"""Lets an integration, such as Sentry's, follow every attempt in the process.

Unlike middleware, an observer needs no scheduler, and learns what became of the run.
"""

from collections.abc import Callable
from typing import TypeAlias

from onbeat._core.definitions import Definition
from onbeat._core.records import Run
from onbeat._core.secrets import log_failure
from onbeat._engine.service import log

# Takes the attempt's outcome, and what its handler raised. The outcome is None if the run's own
# transaction has completed it.
OnEnd: TypeAlias = Callable[[Run | None, BaseException | None], None]
# Takes a run, its job's definition, and whether the attempt is starting here, or else its node
# has died. It and what it returns are called in one context, which a starting run has too.
Observer: TypeAlias = Callable[[Run, Definition, bool], OnEnd | None]

observers: list[Observer] = []


def begin(run: Run, definition: Definition, *, is_starting: bool = True) -> list[OnEnd]:
    """Tell the observers that an attempt begins. One that fails is logged, and changes nothing."""
    endings = []
    for observer in observers:
        try:
            if on_end := observer(run, definition, is_starting):
                endings.append(on_end)
        except Exception as error:
            log_failure(log, "an integration failed before the run", error)
    return endings


def end(endings: list[OnEnd], outcome: Run | None, error: BaseException | None) -> None:
    """Tell the observers how the attempt has ended."""
    while endings:
        try:
            endings.pop()(outcome, error)
        except Exception as error:
            log_failure(log, "an integration failed after the run", error)


def reaped(run: Run, definition: Definition, outcome: Run) -> None:
    """Tell the observers of an attempt whose node has died, which this node has completed."""
    end(begin(run, definition, is_starting=False), outcome, None)

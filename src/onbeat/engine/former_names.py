"""Keeps a renamed job from overlapping the runs that it has under its former names."""

from onbeat.model.definitions import Definition
from onbeat.model.records import LIVE_STATES
from onbeat.stores.protocols import Reader

# Pending again after running, because a run can move either way between two reads.
_STATES = (*LIVE_STATES, LIVE_STATES[0])


def awaits_former_names(store: Reader, definition: Definition) -> bool:
    """They can fire no more, so this needs no lock."""
    return definition.is_exclusive and any(
        store.runs(name, state, None, 1) for name in definition.aliases for state in _STATES
    )

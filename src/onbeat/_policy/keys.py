"""What the runs of a task's key share.

A key has at most one pending run. While that is a call for later, the windows of the key's schedule
wait under a spare key. Each takes the key itself once it is claimed, so the two never overlap.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from onbeat._core.definitions import fingerprint
from onbeat._core.records import Run
from onbeat._core.validation import LONGEST_NAME
from onbeat._policy.run_meta import encode_meta, read_meta

# It does not print, so no application's key has it.
_SPARE = "\x1f"


def passes_state_on(run: Run) -> bool:
    """Whether the run's `state` is kept for a later run.

    Calls of a task have nothing to do with each other, unless they have the same key.
    """
    return run.payload is None or run.key is not None


def spare_key(key: str) -> str:
    """The spare key that belongs to a key. A stored format."""
    return key + _SPARE if len(key) < LONGEST_NAME else _SPARE + fingerprint(key) + _SPARE


def has_spare_key(run: Run) -> bool:
    """Whether the run is a window that is still under its spare key."""
    return run.key is not None and run.key.endswith(_SPARE)


def own_key(run: Run) -> str | None:
    """The run's key as the application knows it, even while it waits under the spare."""
    return read_meta(run.meta).key if has_spare_key(run) else run.key


def with_own_key(run: Run) -> Run:
    """A claimed window under its real key, marked to return to the spare if it must wait."""
    meta = read_meta(run.meta)
    return replace(run, key=meta.key, meta=encode_meta(replace(meta, spare=True)))


def waiting_key(run: Run) -> str | None:
    """The key under which a run returns to pending, where no call for later can supersede it."""
    meta = read_meta(run.meta)
    return spare_key(meta.key) if meta.spare and meta.key else run.key


def with_key_in_use(
    claimed: Sequence[Run], running: Iterable[Run], names: Mapping[str, tuple[str, ...]]
) -> list[Run]:
    """The keyed runs of one claim that must wait for another run of their key.

    That run may have any of the task's `names`, and is `running` or comes earlier in the claim.
    """
    ids = {run.id for run in claimed}
    in_use = {(names[run.job][0], run.key) for run in running if run.id not in ids}
    waiting = []
    for run in claimed:
        key = names[run.job][0], run.key
        if key in in_use:
            waiting.append(run)
        in_use.add(key)
    return waiting

"""A run's metadata: what it carries beside its own fields, and which stores keep as opaque text.

It says which messages the run's end must append, and which task it must enqueue. So any node can
complete the run, even one without the job's code. The Structs here are stored formats.
"""

from functools import lru_cache
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Struct

from onbeat._core.batches import batch_of
from onbeat._core.definitions import Hook, encode
from onbeat._core.placement import decode_parameter
from onbeat._core.records import Run, state_key

# Why a planner waits to hear that a run has ended: the next window is timed from it, or overdue
# windows are run one by one, or a backfill's are.
WaitReason: TypeAlias = Literal["pace", "catch-up", "backfill"]


class PastAttempt(Struct, frozen=True, array_like=True):
    """An attempt that did not end its run. `node` is a name, and `reason` says how it ended."""

    number: int
    node: str
    started: int
    finished: int
    reason: str


class NodeDeath(Struct, frozen=True, array_like=True):
    """The death of a node, as one of its runs saw it."""

    # For how long the node is known to have lived with the run.
    lasted: int
    # The node had no other run, and no other node died with it.
    alone: bool


class CarriedValue(Struct, frozen=True, array_like=True, omit_defaults=True):
    """The value that a context variable had at an enqueue, as JSON."""

    name: str
    text: str
    is_uuid: bool = False


class RunMeta(Struct, frozen=True, omit_defaults=True, rename={"wait_reason": "turn"}):
    """What a run carries beside its own fields. Stores keep it as text, in `Run.meta`."""

    # Set if its job's planner waits for it, so that its end must append a `RunEnded`.
    wait_reason: WaitReason | None = None
    # The jobs that its success starts.
    downstream: tuple[str, ...] = ()
    # It is skipped if it has not started by this time.
    start_by: int | None = None
    # Who asked for it, if its schedule did not.
    request: str | None = None
    # For one of a window's several runs: the window's id, and how many must succeed.
    window: str | None = None
    parts: int = 1
    # When a window with hooks began, which its last run would not know.
    began: int | None = None
    # Its window has more runs to create, so its end must append a `ShardFinished`.
    reports: bool = False
    # Its shard's number, where that is not its slot, and its parameter as JSON.
    shard: int | None = None
    parameter: str | None = None
    # What its `state` goes by, where that is not its slot. See `_policy.shard_state`.
    state_slot: str | None = None
    # Which hook it runs, if it is no shard.
    hook: Hook | None = None
    # For the hook after the shards: those that did not succeed.
    failed: tuple[int, ...] = ()
    # When a continuous run makes way for the next window's.
    until: int | None = None
    # The last few attempts before this one.
    attempts: tuple[PastAttempt, ...] = ()
    # The last few deaths that it has seen.
    deaths: tuple[NodeDeath, ...] = ()
    # The W3C `traceparent` of the span that enqueued it.
    trace: str | None = None
    # For a window of a dynamic schedule: the schedule's key, and whether the run goes back under
    # the spare key when it returns to pending. See `_policy.keys`.
    key: str | None = None
    spare: bool = False
    # The task to enqueue if it fails or is lost, with that task's priority.
    on_failure: tuple[str, int] | None = None
    # How many failures in a row have led to it in that way.
    failure_depth: int = 0
    # For how long after it is ready each further attempt may still start. 0 is for ever.
    expires: int | None = None
    # For how long its key is unique. An operator's retry makes it so again.
    unique_for: int | None = None
    # The batch whose `then` it is.
    batch: str | None = None
    # Tells apart the debounced calls that have had the run's id, so that none gets another's steps.
    call: str | None = None
    # The `meta=` of its call, as JSON, and the values of the scheduler's `carry=`.
    user_meta: str | None = None
    carried: tuple[CarriedValue, ...] = ()


_NO_META = RunMeta()


def encode_meta(meta: RunMeta) -> str | None:
    """Metadata as `Run.meta` has it, which is None if there is nothing to say."""
    return None if meta == _NO_META else encode(meta)


@lru_cache(maxsize=1024)
def read_meta(text: str | None) -> RunMeta:
    """Decode `Run.meta`. Missing or unreadable text gives the defaults."""
    try:
        return msgspec.json.decode(text, type=RunMeta) if text else _NO_META
    except msgspec.DecodeError:
        return _NO_META


def shard_of(run: Run) -> int:
    """A run's shard number as users see it, which for a per-node job is not `run.shard`."""
    shard = read_meta(run.meta).shard
    return run.shard if shard is None else shard


def parameter_of(run: Run) -> Any:
    """The parameter of a run's shard, or None."""
    return decode_parameter(read_meta(run.meta).parameter)


def state_key_of(run: Run) -> str:
    """The key of the `state` that a run reads and saves."""
    return state_key(run.key, read_meta(run.meta).state_slot or run.shard)


def batch_id_of(run: Run) -> str | None:
    """The batch that has the run as a member or as its `then`, or None."""
    return batch_of(run.id) or read_meta(run.meta).batch

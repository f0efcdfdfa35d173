"""What stores keep. Times are epoch milliseconds on the store's clock."""

from typing import Literal, TypeAlias, get_args

from msgspec import Struct

RunState: TypeAlias = Literal[
    "pending", "running", "succeeded", "failed", "cancelled", "skipped", "lost"
]
NodeState: TypeAlias = Literal["alive", "dead", "left"]

RUN_STATES: tuple[RunState, ...] = get_args(RunState)
LIVE_STATES, FINAL_STATES = RUN_STATES[:2], RUN_STATES[2:]


class Run(Struct, frozen=True, omit_defaults=True, gc=False):
    """One unit of work, live or finished."""

    id: str
    job: str
    due: int
    # A pending run waits in a lane, in order of `ready_at`. To a store a lane is only a name.
    lane: str
    ready_at: int
    state: RunState = "pending"
    shard: int = 0
    shards: int = 1
    key: str | None = None
    # Kept on the run so that a survivor can settle it without knowing the job.
    failover: bool = False
    attempt: int = 0
    deaths: int = 0
    token: int = 0
    node: str | None = None
    started: int | None = None
    finished: int | None = None
    reason: str | None = None
    error: str | None = None
    # One skipped record may stand for many windows, of which `due` is the first.
    windows: int = 1
    # Attempts that ended in an exception, which are the ones that use up `retries`.
    failures: int = 0
    # A task's arguments and its result, as JSON that stores do not read.
    payload: str | None = None
    result: str | None = None
    # Pruning spares it.
    dead_letter: bool = False


class Job(Struct, frozen=True, gc=False):
    """A job's position in its schedule."""

    name: str
    # An encoded `Plan`, which stores do not read.
    plan: str
    # The catalog revision that last changed this job.
    version: int
    # Every window up to here is accounted for.
    cursor: int
    # When a planner should next look at it; None is never.
    wake_at: int | None


class Node(Struct, frozen=True):
    """One start of one scheduler, and its lease, which ends at `seen + timeout`."""

    id: str
    # The id of the set of jobs that it declares.
    manifest: str
    timeout: int
    # Encoded `NodeDetails`, which stores do not read.
    details: str = "{}"
    # Its wall clock minus the store's.
    skew: int = 0
    state: NodeState = "alive"
    started: int = 0
    seen: int = 0


class NodeDetails(Struct, frozen=True, omit_defaults=True):
    host: str = ""
    pid: int = 0
    labels: dict[str, str] = {}
    capacity: float = 1
    workers: int = 0
    async_workers: int = 0

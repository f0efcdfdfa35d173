"""What `Admin` returns. Instants are aware datetimes; fields may be added in later releases."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from onbeat.model.records import RunState


class JobRecord(Struct, frozen=True, kw_only=True):
    name: str
    state: Literal["active", "retired"]
    # "task" for a task.
    schedule: str
    timezone: str
    # The first window that has not been fired. It is in the past while the job is behind.
    next: datetime | None
    failover: bool
    group: str | None
    description: str | None
    # How many live nodes declare it.
    nodes: int
    # What keeps it from running as its owner would expect, with the remedy.
    problems: list[str]


class RunRecord(Struct, frozen=True, kw_only=True):
    id: str
    job: str
    state: RunState
    reason: str | None
    due: datetime
    # How many windows a skipped record stands for; `due` is the first.
    windows: int
    shard: int
    key: str | None
    attempt: int
    # The name of the node, and the id of that start of it.
    node: str | None
    node_id: str | None
    started: datetime | None
    finished: datetime | None
    # The traceback of a failed run.
    error: str | None
    # A task's, as JSON text.
    arguments: str | None
    result: str | None


class NodeRecord(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    # A silent node's lease has run out, but no other node has reaped it yet.
    state: Literal["alive", "silent", "dead", "left"]
    host: str
    pid: int
    labels: dict[str, str]
    capacity: float
    started: datetime
    last_seen: datetime
    # Seconds by which its host's clock is ahead of the store's.
    clock_offset: float
    running: int

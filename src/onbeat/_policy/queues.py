"""Queues: how pending runs are grouped, so that a node can ask for just what it can start.

To a store a queue is only a name, such as `task/0/0/light/=send_mail`. `QueueSpec` is what the name
says. The functions that change a name leave one that they cannot parse as it is. Given the queue of
a partition (see `_core.partitions`), the functions here work on its parent.
"""

import re
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias, cast

from onbeat._core.partitions import job_of_partitions, partition_queue

PoolName: TypeAlias = Literal["threads", "coroutines"]
# How firmly a queue's runs are meant for one node. Other nodes wait briefly for an offered run,
# longer for a placed one, and for ever for a pinned one.
Affinity: TypeAlias = Literal["offered", "placed", "pinned"]
# What a parent of partitions' queues is called, by whether their runs have an order.
Partitioning: TypeAlias = Literal["partitioned", "ordered"]

# Runs whose payloads are longer than this are claimed a few at a time.
HEAVY_PAYLOAD = 16 * 1024
# The `suspicion` of runs that start one at a time. Each step above it doubles that number.
_ALONE = 2

_NAME = re.compile(
    r"(window|task)(?::(offered|placed|pinned):(\w+))?(?::(partitioned|ordered))?"
    r"/(-?\d+)/(\d+)/(heavy|light)/(?:(threads|coroutines)|=(.+))"
)


class QueueSpec(NamedTuple):
    """What the runs in one queue have in common."""

    kind: Literal["window", "task"]
    priority: int
    # A queue is one job's, or is shared by the windows of all the jobs of one pool.
    job: str | None = None
    pool: PoolName | None = None
    # 0 for runs that have seen no death, and 1 for those that have but are no suspects.
    suspicion: int = 0
    # Whether their payloads are longer than `HEAVY_PAYLOAD`.
    heavy: bool = False
    affinity: Affinity | None = None
    # The short id of the node that `affinity` is to.
    node: str | None = None
    partitioning: Partitioning | None = None

    def lacks(self, wanted: Partitioning | None) -> bool:
        """Whether its runs must move to other queues, since their task has this partitioning."""
        return bool(wanted) and self.kind == "task" and self.partitioning not in (wanted, "ordered")


@lru_cache(maxsize=4096)
def queue_name(spec: QueueSpec) -> str:
    """The name under which stores know a queue. A stored format."""
    kind = f"{spec.kind}:{spec.affinity}:{spec.node}" if spec.affinity else spec.kind
    kind += f":{spec.partitioning}" if spec.partitioning else ""
    size = "heavy" if spec.heavy else "light"
    owner = spec.pool if spec.job is None else f"={spec.job}"
    return f"{kind}/{spec.priority}/{spec.suspicion}/{size}/{owner}"


def parse_queue_name(name: str) -> QueueSpec | None:
    """What a queue's name says. None for a queue of a later release, which is left to its nodes."""
    if (job := job_of_partitions(name)) is None:
        return _parse(name)
    below = partition_queue(name)
    return _parse(below.parent) if below else QueueSpec("task", 0, job, partitioning="partitioned")


@lru_cache(maxsize=4096)
def _parse(name: str) -> QueueSpec | None:
    if not (parts := _NAME.fullmatch(name)):
        return None
    kind, affinity, node, partitioning, priority, suspicion, size, pool, job = cast(
        Any, parts.groups()
    )
    is_heavy = size == "heavy"
    return QueueSpec(
        kind, int(priority), job, pool, int(suspicion), is_heavy, affinity, node, partitioning
    )


def _changed(name: str, **changes: Any) -> str:
    """The name with these fields of its `QueueSpec`. A run keeps its place in its partition."""
    if not (spec := parse_queue_name(name)):
        return name
    parent, below = queue_name(spec._replace(**changes)), partition_queue(name)
    return below._replace(parent=parent).name if below else parent


def task_queue(task: str, priority: int, payload: str) -> str:
    """The queue for a call of a task with these encoded arguments."""
    return _task_queue(task, priority, len(payload) > HEAVY_PAYLOAD)


@lru_cache(maxsize=4096)
def _task_queue(task: str, priority: int, heavy: bool) -> str:
    return queue_name(QueueSpec("task", priority, task, heavy=heavy))


@lru_cache(maxsize=4096)
def with_affinity(name: str, affinity: Affinity, node: str) -> str:
    """The same queue, but meant for the node with this short id."""
    return _changed(name, affinity=affinity, node=node)


@lru_cache(maxsize=4096)
def with_partitioning(name: str, partitioning: Partitioning) -> str:
    """The same queue, but as a parent of partitions."""
    return _changed(name, partitioning=partitioning)


def own_queue(name: str, job: str) -> str:
    """The job's own queue, where its limits apply, in place of a shared one."""
    spec = parse_queue_name(name)
    if spec and spec.affinity == "pinned":
        return _changed(name, job=job, pool=None)
    return _changed(name, job=job, pool=None, affinity=None, node=None)


def after_death(name: str, group: int | None) -> str:
    """The queue for a run whose node has died.

    `group` is how many such runs may share a node, which is rounded up to a power of two. None
    means that the run is no suspect.
    """
    suspicion = _ALONE + (group - 1).bit_length() if group else 1
    return _changed(name, suspicion=suspicion)


def unsuspected(name: str) -> str:
    """The same queue, but for runs that have seen no death."""
    return _changed(name, suspicion=0)


def group_size(spec: QueueSpec) -> int | None:
    """How many of a queue's runs one node may try at once, if they are suspects."""
    return 1 << (spec.suspicion - _ALONE) if spec.suspicion >= _ALONE else None


def for_pool(name: str, pool: PoolName) -> str:
    """The same shared queue, but of this pool. A job's own queue stays as it is."""
    spec = parse_queue_name(name)
    return queue_name(spec._replace(pool=pool)) if spec and spec.pool else name

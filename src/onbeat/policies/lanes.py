"""Lanes: how pending runs are grouped, so that a node can ask for just what it can start."""

import re
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias, cast

PoolName: TypeAlias = Literal["threads", "coroutines"]
# How firmly a lane's runs are meant for one node.
Tie: TypeAlias = Literal["offered", "placed", "pinned"]

# Runs whose payloads are longer than this are claimed a few at a time.
HEAVY_PAYLOAD = 16 * 1024
# Two deaths or more are treated alike.
MOST_SUSPECT = 2

_NAME = re.compile(
    r"(window|task)(?::(offered|placed|pinned):(\w+))?"
    r"/(-?\d+)/(\d+)/(heavy|light)/(?:(threads|coroutines)|=(.+))"
)


class Lane(NamedTuple):
    kind: Literal["window", "task"]
    priority: int
    # A lane is one job's, or is shared by the windows of all the jobs of one pool.
    job: str | None = None
    pool: PoolName | None = None
    deaths: int = 0
    heavy: bool = False
    tie: Tie | None = None
    # The tag of that node.
    node: str | None = None


@lru_cache(maxsize=4096)
def lane_name(lane: Lane) -> str:
    """A stored format."""
    owner = lane.pool if lane.job is None else f"={lane.job}"
    kind = f"{lane.kind}:{lane.tie}:{lane.node}" if lane.tie else lane.kind
    return f"{kind}/{lane.priority}/{lane.deaths}/{'heavy' if lane.heavy else 'light'}/{owner}"


@lru_cache(maxsize=4096)
def read_lane(name: str) -> Lane | None:
    """None for a lane of a later release, which is left to its nodes."""
    if not (parts := _NAME.fullmatch(name)):
        return None
    kind, tie, node, priority, deaths, size, pool, job = cast(Any, parts.groups())
    return Lane(kind, int(priority), job, pool, int(deaths), size == "heavy", tie, node)


def task_lane(task: str, priority: int, payload: str) -> str:
    return _task_lane(task, priority, len(payload) > HEAVY_PAYLOAD)


@lru_cache(maxsize=4096)
def _task_lane(task: str, priority: int, heavy: bool) -> str:
    return lane_name(Lane("task", priority, task, heavy=heavy))


@lru_cache(maxsize=4096)
def tied(name: str, tie: Tie, node: str) -> str:
    lane = read_lane(name)
    return lane_name(lane._replace(tie=tie, node=node)) if lane else name


def own_lane(name: str, job: str) -> str:
    """The job's own lane, where its limits apply, in place of a shared one."""
    if not (lane := read_lane(name)):
        return name
    if lane.tie != "pinned":
        lane = lane._replace(tie=None, node=None)
    return lane_name(lane._replace(job=job, pool=None))


def after_deaths(name: str, deaths: int) -> str:
    lane = read_lane(name)
    return lane_name(lane._replace(deaths=min(deaths, MOST_SUSPECT))) if lane else name


def for_pool(name: str, pool: PoolName) -> str:
    lane = read_lane(name)
    return lane_name(lane._replace(pool=pool)) if lane and lane.pool else name

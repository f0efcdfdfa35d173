"""Lanes: how pending runs are grouped, so that a node can ask for just what it can start."""

from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias, cast, get_args

PoolName: TypeAlias = Literal["threads", "coroutines"]

# Runs whose payloads are longer than this are claimed a few at a time.
HEAVY_PAYLOAD = 16 * 1024
# Two deaths or more are treated alike.
MOST_SUSPECT = 2


class Lane(NamedTuple):
    kind: Literal["window", "task"]
    priority: int
    # A lane is one job's, or is shared by the windows of all the jobs of one pool.
    job: str | None = None
    pool: PoolName | None = None
    deaths: int = 0
    heavy: bool = False


@lru_cache(maxsize=4096)
def lane_name(lane: Lane) -> str:
    """A stored format."""
    owner = lane.pool if lane.job is None else f"={lane.job}"
    return f"{lane.kind}/{lane.priority}/{lane.deaths}/{'heavy' if lane.heavy else 'light'}/{owner}"


@lru_cache(maxsize=4096)
def read_lane(name: str) -> Lane | None:
    """None for a lane of a later release, which is left to its nodes."""
    match name.split("/", 4):
        case [("window" | "task") as kind, priority, deaths, ("heavy" | "light") as size, owner]:
            job = owner[1:] if owner.startswith("=") else None
            pool = cast(PoolName, owner) if owner in get_args(PoolName) else None
            if (job or pool) and priority.removeprefix("-").isdecimal() and deaths.isdecimal():
                return Lane(kind, int(priority), job, pool, int(deaths), size == "heavy")
    return None


def task_lane(task: str, priority: int, payload: str) -> str:
    return lane_name(Lane("task", priority, task, heavy=len(payload) > HEAVY_PAYLOAD))


def own_lane(name: str, job: str) -> str:
    """The job's own lane, where its limits apply, in place of a shared one."""
    lane = read_lane(name)
    return lane_name(lane._replace(job=job, pool=None)) if lane else name


def after_deaths(name: str, deaths: int) -> str:
    lane = read_lane(name)
    return lane_name(lane._replace(deaths=min(deaths, MOST_SUSPECT))) if lane else name


def for_pool(name: str, pool: PoolName) -> str:
    lane = read_lane(name)
    return lane_name(lane._replace(pool=pool)) if lane and lane.pool else name

"""Lanes: how pending runs are grouped, so that a node can ask for just what it has room for."""

from typing import Literal, TypeAlias

PoolName: TypeAlias = Literal["threads", "coroutines"]

WINDOW_LANES: dict[PoolName, str] = {
    "threads": "windows/threads",
    "coroutines": "windows/coroutines",
}

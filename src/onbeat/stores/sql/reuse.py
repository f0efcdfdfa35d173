"""Statements that are built once, since building one costs several times as much as running it."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

Owner = TypeVar("Owner")
Shape = ParamSpec("Shape")
Built = TypeVar("Built")


def built_once(
    build: Callable[Concatenate[Owner, Shape], Built],
) -> Callable[Concatenate[Owner, Shape], Built]:
    """For a method whose arguments choose among a few shapes. Values go in `bindparam`s.

    `functools.cache` would keep a dropped store, and so its connections, alive.
    """

    @wraps(build)
    def get(owner: Owner, /, *shape: Shape.args, **named: Shape.kwargs) -> Built:
        known: dict[object, Built] = vars(owner).setdefault("_built", {})
        key = (build, *shape, *named.items())
        if key not in known:
            known[key] = build(owner, *shape, **named)
        return known[key]

    return get

"""The lines of a job's memo, and the terms that a run carries so that any node can end it."""

from typing import Literal, TypeAlias

from msgspec import Struct

# Why a planner waits to hear that a run has ended.
Turn: TypeAlias = Literal["pace", "catch-up", "backfill"]


class Terms(Struct, frozen=True, omit_defaults=True):
    turn: Turn | None = None
    # The jobs that its success starts.
    downstream: tuple[str, ...] = ()
    # It is skipped if it has not started by then.
    start_by: int | None = None
    # Who asked for it, if its schedule did not.
    request: str | None = None


class Line(Struct, frozen=True, omit_defaults=True, tag=str.lower):
    pass


class Position(Line, frozen=True):
    """What the planner remembers beside the cursor."""

    # The fingerprint of the schedule that the next three are about.
    schedule: str = ""
    # Where `times` counts from.
    since: int = 0
    # For a schedule that is paced by its runs: how many it has had, and when the next is due.
    # That is None while the last one is unfinished.
    fired: int = 0
    due: int | None = None
    turn: Turn | None = None


class Ended(Line, frozen=True):
    turn: Turn
    started: int
    finished: int


class Upstream(Line, frozen=True):
    """A window of the upstream job succeeded."""

    due: int
    finished: int
    request: str | None = None


class RunNow(Line, frozen=True):
    id: str
    due: int
    request: str


class Backfill(Line, frozen=True):
    """The windows that are later than `after`, and no later than `until`."""

    after: int
    until: int
    request: str


class Retraction(Line, frozen=True):
    """Drops the requests above it."""


AnyLine: TypeAlias = Position | Ended | Upstream | RunNow | Backfill | Retraction

"""What `Admin` returns about the cluster as a whole. Durations are in seconds."""

from datetime import datetime
from typing import Generic, Literal, TypeAlias, TypeVar

from msgspec import Struct

from onbeat.admin.records import Decision, RunRecord

T = TypeVar("T")

# "late" succeeded, but began late. The others are those of its runs, the worst first.
Fate: TypeAlias = Literal[
    "failed", "lost", "running", "pending", "cancelled", "skipped", "late", "succeeded"
]


class Page(Struct, Generic[T], frozen=True, kw_only=True):
    items: list[T]
    # Give it as `after` for the following page. None on the last.
    next: str | None = None
    # How many match in all. With `capped`, there are at least that many.
    total: int | None = None
    capped: bool = False


class GroupRecord(Struct, frozen=True, kw_only=True):
    name: str
    jobs: int
    paused: Decision | None


class SummaryRecord(Struct, frozen=True, kw_only=True):
    namespace: str
    # The store's URL without its secrets, and its clock.
    store: str
    now: datetime
    # Jobs and tasks that are not retired, and the paused among them.
    jobs: int
    paused_jobs: int
    # The pause of everything.
    paused: Decision | None
    # Those with a lease.
    nodes: int
    running: int
    # Pending runs that could start now, and all of them. With `capped`, at least that many.
    ready: int
    pending: int
    capped: bool


class WindowRecord(Struct, frozen=True, kw_only=True):
    """The runs of one window. For a task, one run."""

    due: datetime
    fate: Fate
    # That of the first run with this fate.
    reason: str | None
    # How many windows a skipped record stands for; `due` is the first.
    windows: int
    # From `due`, or from its upstream's success, to the first start; and from that to the last end.
    lateness: float | None
    duration: float | None
    nodes: list[str]
    # In order of shard. A window with very many has only some of them here.
    runs: list[RunRecord]


class QueueRecord(Struct, frozen=True, kw_only=True):
    # None for the windows of scheduled jobs, which share a queue.
    job: str | None
    # Runs that could start now, and all that are pending. With `capped`, at least that many.
    ready: int
    pending: int
    capped: bool
    # For how long the oldest ready run has waited.
    age: float


class PeriodRecord(Struct, frozen=True, kw_only=True):
    start: datetime
    succeeded: int
    # Lost runs too.
    failed: int
    retried: int
    skipped: int
    # None if no attempt ended in it.
    mean_lateness: float | None
    worst_lateness: float | None


class ActivityRecord(Struct, frozen=True, kw_only=True):
    # The length of each period. They are in order and without gaps; the last is not over.
    step: float
    periods: list[PeriodRecord]
    # The leaders in the hours that the periods touch: by longest attempt, and by failures.
    slowest: list[tuple[str, float]]
    failing: list[tuple[str, int]]


class PreviewRecord(Struct, frozen=True, kw_only=True):
    schedule: str
    in_words: str
    timezone: str
    # In that zone.
    next: list[datetime]


class FindingRecord(Struct, frozen=True, kw_only=True):
    # Such as "job-overdue". docs/doctor.md lists them.
    code: str
    severity: Literal["error", "warning"]
    about: Literal["store", "cluster", "job", "node", "lock", "run"]
    # Its name, or a run's id. None if the finding is about the whole, or stands for many.
    subject: str | None
    summary: str
    cause: str
    remedy: str

"""A cache of what is known about all jobs, so that a page reads only the jobs that it shows.

There are two ways to see every job. The *index* has only what follows from the stored definitions,
which change only with the catalog's revision, so it is kept until then. A *survey* reads every job
afresh, and adds its next window and the nodes that declare it.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from threading import Lock
from typing import Literal, NamedTuple, TypeAlias

from onbeat._core.definitions import StoredDefinition
from onbeat._core.errors import ConfigError
from onbeat._core.forks import reset_after_fork
from onbeat._core.records import Job, Node
from onbeat._core.runtime import cached_property
from onbeat._core.time import MINUTE
from onbeat._policy.cluster import ClusterView, has_lease
from onbeat._policy.deploys import stored_definition_of
from onbeat._policy.effective_definition import EffectiveDefinition, effective_definition_of
from onbeat._policy.planning import next_window
from onbeat._shared.catalog import read_controls
from onbeat._shared.cluster import ClusterViewCache
from onbeat.stores.protocols import Reader, all_jobs

JobState: TypeAlias = Literal["active", "paused", "retired"]
# All that a job's next window depends on: its stored definition, cursor and schedule state.
_WindowKey: TypeAlias = tuple[str, int, str]

# Up to this many jobs are read in a few milliseconds, so they need no ranking.
_FEW_JOBS = 1000


class IndexEntry(NamedTuple):
    """What a search needs to know about one job."""

    name: str
    state: JobState
    kind: Literal["job", "task"]
    # Whether it was imported, and not declared by a node.
    is_stored: bool
    group: str | None
    # Its name, aliases, group and description, case-folded.
    search_text: str


class JobIndex:
    """The jobs at one revision of the catalog, in order of name. Aliases are left out."""

    def __init__(self, revision: int, jobs: list[Job]) -> None:
        self.revision = revision
        self.entries = [entry for job in jobs if (entry := _index_entry(job))]

    @cached_property
    def group_sizes(self) -> Counter[str]:
        """How many jobs each group has, without the retired ones."""
        return Counter(
            entry.group for entry in self.entries if entry.group and entry.state != "retired"
        )

    @cached_property
    def states(self) -> dict[str, JobState]:
        return {entry.name: entry.state for entry in self.entries}

    @cached_property
    def state_counts(self) -> Counter[JobState]:
        return Counter(entry.state for entry in self.entries)


class SurveyedJob(NamedTuple):
    """A job's record, with what can be worked out from it and from the live nodes."""

    job: Job
    # None if this release cannot read it.
    effective: EffectiveDefinition | None
    # The first window that has not been fired.
    next_window: int | None
    # For each definition of the job, how many live nodes declare it.
    declared: Counter[str]


class Survey(NamedTuple):
    """One reading of all the nodes and jobs of a cluster."""

    cluster_view: ClusterView
    jobs: list[SurveyedJob]

    @property
    def now(self) -> int:
        """The store's clock when the nodes were read."""
        return self.cluster_view.at

    @property
    def nodes(self) -> list[Node]:
        """All nodes that the store remembers, including those that have ended."""
        return self.cluster_view.members.nodes

    @property
    def live_nodes(self) -> list[Node]:
        return [node for node in self.nodes if has_lease(node, self.now)]


class _Ranking(NamedTuple):
    """The jobs in order of their next windows, as the last survey found them."""

    revision: int
    at: int
    # Each job's next window, and its name.
    order: list[tuple[int, str]]


class Directory:
    """What an `Admin` remembers about jobs and nodes between calls. Any thread may use it."""

    def __init__(self) -> None:
        self._after_fork()
        reset_after_fork(self)
        self._index: JobIndex | None = None
        self._cluster_views: ClusterViewCache | None = None
        self._next_windows: dict[_WindowKey, int | None] = {}
        self._ranking: _Ranking | None = None

    def index(self, store: Reader) -> JobIndex:
        """Return the index, which is read again if the catalog has changed."""
        revision = store.revision()
        # One thread reads the jobs, and the others wait for it and then find them read.
        with self._lock:
            if not self._index or self._index.revision != revision:
                self._index = JobIndex(revision, list(all_jobs(store)))
            return self._index

    def cluster_view(self, store: Reader) -> ClusterView:
        self._cluster_views = self._cluster_views or ClusterViewCache(store)
        return self._cluster_views.take(read_controls(store.controls()))

    def survey(self, store: Reader, cluster_view: ClusterView) -> list[SurveyedJob]:
        """Read and survey every job, and remember their next windows."""
        revision = store.revision()
        surveyed = self.survey_jobs(list(all_jobs(store)), cluster_view)
        self._next_windows = {
            _window_key(each.job): each.next_window for each in surveyed if each.effective
        }
        order = sorted((each.next_window, each.job.name) for each in surveyed if each.next_window)
        is_large = len(order) > _FEW_JOBS
        self._ranking = _Ranking(revision, cluster_view.at, order) if is_large else None
        return surveyed

    def survey_jobs(self, jobs: list[Job], cluster_view: ClusterView) -> list[SurveyedJob]:
        """Survey jobs that the caller has read. Aliases are left out."""
        declared = declarations(cluster_view)
        remembered = self._next_windows
        # Jobs often have equal keys, and then their window is worked out once.
        windows: dict[_WindowKey, int | None] = {}
        surveyed = []
        for job in jobs:
            key = _window_key(job)
            try:
                effective = effective_definition_of(job.stored_definition)
                if key in remembered:
                    windows[key] = remembered[key]
                elif key not in windows:
                    windows[key] = next_window(effective, job)
            except ConfigError:
                effective = None
            if not is_alias(job, effective):
                surveyed.append(SurveyedJob(job, effective, windows.get(key), declared[job.name]))
        return surveyed

    def likely_next(self, store: Reader, count: int, now: int) -> list[str] | None:
        """Return the sorted names of the jobs among which the next `count` are likely to be.

        It goes by the last survey, and returns None if that is too old or is cheap to repeat.
        """
        ranking = self._ranking
        if not ranking or abs(now - ranking.at) > MINUTE or ranking.revision != store.revision():
            return None
        # The jobs that were first then may be stuck, or due again by now.
        first_then = ranking.order[:count]
        present = bisect_right(ranking.order, (now, ""))
        first_now = ranking.order[present : present + count]
        return sorted({name for _, name in first_then + first_now})

    def _after_fork(self) -> None:
        self._lock = Lock()


def declarations(cluster_view: ClusterView) -> defaultdict[str, Counter[str]]:
    """Count, for each job and each definition of it, the live nodes that declare it."""
    declared: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for manifest, nodes in cluster_view.live_manifests():
        for name, definition in manifest.items():
            declared[name][definition] += nodes
    return declared


def declarations_of(name: str, cluster_view: ClusterView) -> Counter[str]:
    """Count, for each definition of one job, the live nodes that declare it."""
    declared = Counter[str]()
    for manifest, nodes in cluster_view.live_manifests():
        if name in manifest:
            declared[manifest[name]] += nodes
    return declared


def is_alias(job: Job, effective: EffectiveDefinition | None = None) -> bool:
    """Whether the record only leads from an old name to a job. `effective` saves decoding it."""
    stored = effective.stored_definition if effective else stored_definition_of(job)
    return bool(stored and stored.alias_of)


def job_state(stored: StoredDefinition) -> JobState:
    if stored.retired:
        return "retired"
    return "paused" if stored.paused else "active"


def _window_key(job: Job) -> _WindowKey:
    return job.stored_definition, job.cursor, job.schedule_state


def _index_entry(job: Job) -> IndexEntry | None:
    try:
        effective = effective_definition_of(job.stored_definition)
    except ConfigError:
        if is_alias(job):
            return None
        # An unreadable job is still listed, so that an operator can find it.
        return IndexEntry(job.name, "active", "job", False, None, job.name.casefold())
    if is_alias(job, effective):
        return None
    definition = effective.definition
    words = job.name, *definition.aliases, definition.group, definition.description
    return IndexEntry(
        name=job.name,
        state=job_state(effective.stored_definition),
        kind="job" if definition.schedule else "task",
        is_stored=bool(definition.stored),
        group=definition.group,
        search_text="\n".join(filter(None, words)).casefold(),
    )

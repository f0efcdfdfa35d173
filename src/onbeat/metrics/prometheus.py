"""The Prometheus collector: every series that there is, and how a scrape gets its samples.

A cluster's figures are read from its store. Locks that no node counts are counted here, from their
events. This module needs prometheus-client, so it is imported only when metrics are asked for.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from threading import Lock
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from onbeat._core.errors import OnbeatError
from onbeat._core.forks import reset_after_fork
from onbeat._core.records import FINISHED_STATES, NodeStatus
from onbeat._policy.jitter import start_time
from onbeat._policy.stats import BOUNDS, Histogram, JobStats, LockStats, NodeCounts, add_job
from onbeat._shared.stats import StoredStats
from onbeat.admin import Admin, overview, views
from onbeat.admin.demand import Demand, read_demand
from onbeat.admin.directory import Survey, SurveyedJob
from onbeat.admin.records import QueueRecord
from onbeat.events import LockEvent
from onbeat.locks import Locks

log = logging.getLogger("onbeat.metrics")

# Prometheus gives a target's own `job` and `instance`, and on Kubernetes `namespace`, precedence.
_NAMESPACE_LABEL = "onbeat_namespace"
_PREFIX = "onbeat_"
_BUCKET_EDGES = (*(str(bound / 1000) for bound in BOUNDS), "+Inf")
_OUTCOMES = (*FINISHED_STATES, "retried")
_NODE_STATES = (*get_args(NodeStatus), "silent")
_NO_STATS = JobStats()
# A job has up to 38 series and locks have up to 3,015, so this many jobs stay within 50,000.
# A cluster with more is large, and exports for each job little more than the alert rules need.
_MOST_DETAILED_JOBS = 1200
# How many different values of `require` have series of their own.
_MOST_SELECTORS = 100

# Each series, by its name without the prefix, with its type and its help text.
_SERIES = {
    "store_up": (
        "gauge",
        "1 if the store could be read for this scrape. If not, it is 0 and the only series.",
    ),
    "runs": (
        "counter",
        "Ended attempts and skipped windows, by job_name and outcome. The outcome is succeeded, "
        "failed, lost, cancelled or skipped, or retried for an attempt that another follows.",
    ),
    "run_duration_seconds": ("histogram", "How long attempts took, by job_name."),
    "run_lateness_seconds": (
        "histogram",
        "From when an attempt could start until it did, by job_name. Backfills, manual runs and "
        "failovers are left out.",
    ),
    "cluster_runs": (
        "counter",
        "Ended attempts and skipped windows of all jobs, deleted ones too, by outcome.",
    ),
    "cluster_run_duration_seconds": ("histogram", "How long the attempts of all jobs took."),
    "cluster_run_lateness_seconds": ("histogram", "How late the attempts of all jobs started."),
    "running_runs": ("gauge", "Runs that nodes have in hand."),
    "queue_pending_runs": (
        "gauge",
        "Pending runs, due or not, by kind and job_name. Each task has a queue, and the windows "
        "of scheduled jobs share one. A queue is counted up to 100,000 runs for each priority.",
    ),
    "queue_ready_runs": (
        "gauge",
        "Pending runs whose time has come, even if a pause or a limit holds them back, by kind "
        "and job_name.",
    ),
    "queue_age_seconds": (
        "gauge",
        "For how long the oldest ready run has waited, by kind and job_name.",
    ),
    "startable_runs": (
        "gauge",
        "Ready runs that lack only a worker, by the labels that they require, such as gpu=yes, or "
        "none. Beyond 100 values, the rest are (other). Past about 10,000 waiting runs of "
        "partitions, or 200 of one, the count is an estimate, which can be low beside a long "
        "partition that is blocked.",
    ),
    "claimed_runs": ("gauge", "Runs that nodes have in hand, by the labels that they require."),
    "job_last_success_timestamp_seconds": (
        "gauge",
        "When a run last succeeded, by job_name. A shard's success counts, and a hook's does not.",
    ),
    "job_expect_success_every_seconds": (
        "gauge",
        "The expect_success_every of each job that has one, by job_name.",
    ),
    "job_without_success_seconds": (
        "gauge",
        "For jobs with expect_success_every, the time since the last success, the declaration or "
        "a resumption, by job_name. It is 0 during a pause.",
    ),
    "job_behind_seconds": (
        "gauge",
        "For how long the first unfired window has been due, beyond its jitter, by job_name. It "
        "is 0 during a pause.",
    ),
    "job_paused": ("gauge", "1 if the job, its group or everything is paused, by job_name."),
    "job_nodes": ("gauge", "Live nodes that declare the job, by job_name."),
    "nodes": (
        "gauge",
        "Nodes, by state: alive, silent if the lease has run out, or lately dead or left.",
    ),
    "standby_nodes": ("gauge", "Live nodes that take no new work."),
    "stalled_nodes": ("gauge", "Live nodes with a service that makes no progress."),
    "node_clock_offset_seconds": ("gauge", "How far the worst live clock is ahead of the store's."),
    "lock_attempts": (
        "counter",
        "Attempts that took the lock or found it held, by lock. That label is the template, or "
        "else the name with * for e-mail addresses, numbers and ids. Beyond 200 values, the rest "
        "are (other).",
    ),
    "lock_skips": ("counter", "Attempts that found the lock held, by lock."),
    "lock_losses": ("counter", "Leases that ended while their holder was still at work, by lock."),
    "lock_hold_seconds": ("histogram", "How long the lock was held, by lock."),
}


class Samples:
    """The samples of one scrape, by series."""

    def __init__(self) -> None:
        # The namespace with which the samples that are added next are labelled.
        self.namespace = ""
        self._families = {
            name: Metric(_PREFIX + name, meaning, kind) for name, (kind, meaning) in _SERIES.items()
        }

    def families(self) -> list[Metric]:
        return list(self._families.values())

    def add(self, series: str, value: float, **labels: str) -> None:
        family = self._families[series]
        name = f"{family.name}_total" if family.type == "counter" else family.name
        labels[_NAMESPACE_LABEL] = self.namespace
        family.samples.append(Sample(name, labels, value))

    def add_histogram(self, series: str, histogram: Histogram, **labels: str) -> None:
        family = self._families[series]
        labels[_NAMESPACE_LABEL] = self.namespace
        cumulative = list(accumulate(histogram.counts))
        for edge, count in zip(_BUCKET_EDGES, cumulative, strict=True):
            family.samples.append(Sample(f"{family.name}_bucket", {**labels, "le": edge}, count))
        family.samples.append(Sample(f"{family.name}_count", labels, cumulative[-1]))
        family.samples.append(Sample(f"{family.name}_sum", labels, histogram.total / 1000))


class OnbeatCollector(Collector):
    """Collects the metrics of whole clusters, and of this process's use of some `Locks`."""

    def __init__(self, admins: Sequence[Admin], locks: Iterable[Locks] = ()) -> None:
        self._admins = admins
        self._after_fork()
        reset_after_fork(self)
        for each in locks:
            each.on(LockEvent)(self._count)

    def describe(self) -> list[Metric]:
        """Name the series. Without this, a registry would read the store to learn them."""
        return Samples().families()

    def collect(self) -> list[Metric]:
        samples = Samples()
        # Without a namespace, which a `Locks` does not have.
        with self._counts_lock:
            _add_locks(samples, self._counts.locks)
        for admin in self._admins:
            samples.namespace = admin.namespace
            try:
                reading = _read_cluster(admin)
            except OnbeatError as error:
                # No other series, because a counter at zero would be taken for a restart.
                log.warning("no metrics for namespace %r: %s", admin.namespace, error)
                samples.add("store_up", 0)
            else:
                samples.add("store_up", 1)
                _add_cluster(samples, reading)
        return [family for family in samples.families() if family.samples]

    def encoded(self, accept: str | None) -> tuple[bytes, str]:
        """Collect, and return the body and the content type that suit this Accept header."""
        registry = CollectorRegistry()
        registry.register(self)
        encode, content_type = choose_encoder(accept or "")
        return encode(registry), content_type

    def _count(self, event: LockEvent) -> None:
        with self._counts_lock:
            # No series says when a lock was used, so any time will do.
            self._counts.count_lock(event, now=0)

    def _after_fork(self) -> None:
        """Start from zero, because what a parent process counted is the parent's to export."""
        self._counts_lock = Lock()
        self._counts = NodeCounts()


class _ClusterReading(NamedTuple):
    """What one scrape reads from a cluster's store."""

    survey: Survey
    stats: StoredStats
    queues: list[QueueRecord]
    running: int
    demand: dict[str, Demand]


def _read_cluster(admin: Admin) -> _ClusterReading:
    """Read everything before any sample is added, so that a failure leaves none behind."""
    context = admin._context
    running = overview.count_running(context)
    survey, stats = context.survey(), context.stats()
    sizes = overview.read_queue_sizes(context)
    queues = overview.queue_records(sizes, context.now())
    demand = read_demand(context.store, survey, sizes)
    return _ClusterReading(survey, stats, queues, running, demand)


def _add_cluster(samples: Samples, reading: _ClusterReading) -> None:
    survey, by_job = reading.survey, reading.stats.jobs
    aliases = defaultdict(list)
    for alias, job in survey.cluster_view.controls.new_names.items():
        aliases[job].append(alias)
    # An alias keeps its own series. Added to its job's, they would fall when the alias is
    # dropped, and Prometheus would count all that remained a second time.
    names_by_job = {
        each.job.name: dict.fromkeys((each.job.name, *aliases.get(each.job.name, ())))
        for each in survey.jobs
    }
    is_large = sum(map(len, names_by_job.values())) > _MOST_DETAILED_JOBS
    add_counts = _add_failures if is_large else _add_counts
    has_nodes = bool(survey.live_nodes)
    for each in survey.jobs:
        job, names = each.job.name, names_by_job[each.job.name]
        for name in names:
            add_counts(samples, name, by_job.get(name, _NO_STATS))
        last_success = max(by_job.get(name, _NO_STATS).last_success or 0 for name in names)
        if last_success:
            samples.add("job_last_success_timestamp_seconds", last_success / 1000, job_name=job)
        gauges = _job_gauges(each, last_success, survey.now)
        for series in _unusual_gauges(gauges, has_nodes) if is_large else gauges:
            samples.add(series, gauges[series], job_name=job)
    _add_totals(samples, reading.stats)
    samples.add("running_runs", reading.running)
    _add_queues(samples, reading.queues, survey.jobs)
    _add_demand(samples, reading.demand)
    _add_nodes(samples, survey)
    _add_locks(samples, reading.stats.locks)


def _add_totals(samples: Samples, stats: StoredStats) -> None:
    """Add the sums over all jobs. Those of deleted jobs stay in, so that no sum ever falls."""
    total = JobStats()
    for each in (stats.expired, *stats.jobs.values()):
        add_job(total, each)
    for outcome in _OUTCOMES:
        samples.add("cluster_runs", total.outcomes.get(outcome, 0), outcome=outcome)
    samples.add_histogram("cluster_run_duration_seconds", total.duration)
    samples.add_histogram("cluster_run_lateness_seconds", total.lateness)


def _add_locks(samples: Samples, by_lock: Mapping[str, LockStats]) -> None:
    for label, stats in by_lock.items():
        samples.add("lock_attempts", stats.acquired + stats.skipped, lock=label)
        samples.add("lock_skips", stats.skipped, lock=label)
        samples.add("lock_losses", stats.lost, lock=label)
        samples.add_histogram("lock_hold_seconds", stats.held, lock=label)


def _add_counts(samples: Samples, name: str, stats: JobStats) -> None:
    # From zero, or `increase()` would miss a job's first failure.
    for outcome in _OUTCOMES:
        samples.add("runs", stats.outcomes.get(outcome, 0), job_name=name, outcome=outcome)
    if any(stats.duration.counts):
        samples.add_histogram("run_duration_seconds", stats.duration, job_name=name)
    if any(stats.lateness.counts):
        samples.add_histogram("run_lateness_seconds", stats.lateness, job_name=name)


def _add_failures(samples: Samples, name: str, stats: JobStats) -> None:
    """Add the counts that a job keeps in a large cluster. These too must start from zero."""
    for outcome in ("failed", "lost"):
        samples.add("runs", stats.outcomes.get(outcome, 0), job_name=name, outcome=outcome)


def _job_gauges(surveyed: SurveyedJob, last_success: int, now: int) -> dict[str, float]:
    """The values that describe a job's state, by series. A retired job has none."""
    effective = surveyed.effective
    if not effective or effective.stored_definition.retired:
        return {}
    stored = effective.stored_definition
    gauges: dict[str, float] = {
        "job_paused": int(bool(stored.paused)),
        "job_nodes": surveyed.declared.total(),
    }
    if effective.schedule:
        due, jitter = surveyed.next_window, effective.definition.jitter
        start = due and start_time(surveyed.job, effective.schedule, jitter, due)
        behind = 0 if stored.paused or start is None else max(now - start, 0)
        gauges["job_behind_seconds"] = behind / 1000
    if expected := effective.definition.expect_success_every:
        # A job that is new, or was just resumed, has not had its chance yet.
        resumed = stored.last_pause.until if stored.last_pause else 0
        since = max(last_success or stored.adopted, resumed)
        waited = 0 if stored.paused else max(now - since, 0)
        gauges["job_expect_success_every_seconds"] = expected / 1000
        gauges["job_without_success_seconds"] = waited / 1000
    return gauges


def _unusual_gauges(gauges: Mapping[str, float], has_nodes: bool) -> list[str]:
    """Name those of a job's gauges that show trouble or a pause, and what rules compare them to."""
    if gauges.get("job_paused"):
        return ["job_paused"]
    unusual = []
    # With no node at all, `onbeat_nodes` says the same for every job.
    if has_nodes and gauges.get("job_nodes") == 0:
        unusual += ["job_nodes", "job_paused"]
    if gauges.get("job_behind_seconds"):
        unusual.append("job_behind_seconds")
    expected = gauges.get("job_expect_success_every_seconds")
    if expected and gauges["job_without_success_seconds"] > expected:
        unusual += ["job_expect_success_every_seconds", "job_without_success_seconds"]
    return unusual


def _add_queues(samples: Samples, queues: list[QueueRecord], jobs: list[SurveyedJob]) -> None:
    """Add the windows' queue and every task's, with zeros for those that are empty."""
    tasks = (each.job.name for each in jobs if each.effective and not each.effective.schedule)
    by_task: dict[str | None, QueueRecord | None] = dict.fromkeys((None, *tasks))
    by_task.update((queue.job, queue) for queue in queues)
    _add_queue(samples, by_task.pop(None), kind="windows", job_name="")
    if len(by_task) > _MOST_DETAILED_JOBS:
        _add_many_queues(samples, [queue for queue in queues if queue.job], jobs)
        return
    for task, queue in by_task.items():
        _add_queue(samples, queue, kind="task", job_name=task or "")


def _add_queue(samples: Samples, queue: QueueRecord | None, **labels: str) -> None:
    samples.add("queue_pending_runs", queue.pending if queue else 0, **labels)
    samples.add("queue_ready_runs", queue.ready if queue else 0, **labels)
    samples.add("queue_age_seconds", queue.age if queue else 0, **labels)


def _add_many_queues(samples: Samples, queues: list[QueueRecord], jobs: list[SurveyedJob]) -> None:
    """Add the size of all these tasks' queues together, and the age of each that should move."""
    labels = {"kind": "task", "job_name": ""}
    samples.add("queue_pending_runs", sum(queue.pending for queue in queues), **labels)
    samples.add("queue_ready_runs", sum(queue.ready for queue in queues), **labels)
    stored = {each.job.name: each.effective.stored_definition for each in jobs if each.effective}
    paused = {name for name, each in stored.items() if each.paused and not each.retired}
    for queue in queues:
        if queue.job and queue.age and queue.job not in paused:
            samples.add("queue_age_seconds", queue.age, kind="task", job_name=queue.job)


def _add_demand(samples: Samples, demand: Mapping[str, Demand]) -> None:
    selectors = sorted(demand.keys() - {""})
    groups = {"none": [""]} | {each: [each] for each in selectors[:_MOST_SELECTORS]}
    if others := selectors[_MOST_SELECTORS:]:
        groups["(other)"] = others
    for label, group in groups.items():
        samples.add("startable_runs", sum(demand[each].startable for each in group), require=label)
        samples.add("claimed_runs", sum(demand[each].claimed for each in group), require=label)


def _add_nodes(samples: Samples, survey: Survey) -> None:
    controls = survey.cluster_view.controls
    nodes = [views.node_record(node, 0, controls, survey.now) for node in survey.nodes]
    for state in _NODE_STATES:
        samples.add("nodes", sum(node.state == state for node in nodes), state=state)
    live = [node for node in nodes if node.state == "alive"]
    samples.add("standby_nodes", sum(bool(node.standby) for node in live))
    samples.add("stalled_nodes", sum(bool(node.stalled) for node in live))
    offsets = [node.clock_offset for node in live]
    samples.add("node_clock_offset_seconds", max(offsets, key=abs, default=0))

"""Every series that there is, and one scrape's samples of them."""

from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.samples import Sample

from onbeat.model.tallies import BOUNDS, Histogram

# Prometheus gives a target's own `job` and `instance`, and on Kubernetes `namespace`, precedence.
_NAMESPACE = "onbeat_namespace"
_PREFIX = "onbeat_"
_EDGES = (*(str(bound / 1000) for bound in BOUNDS), "+Inf")

_SERIES = {
    "store_up": ("gauge", "Whether the store could be read for this scrape."),
    "runs": ("counter", "Ended attempts and skipped windows, by outcome."),
    "run_duration_seconds": ("histogram", "How long attempts took."),
    "run_lateness_seconds": ("histogram", "From when an attempt could start until it did."),
    "running_runs": ("gauge", "Runs that nodes have in hand."),
    "queue_pending_runs": ("gauge", "Pending runs, due or not."),
    "queue_ready_runs": ("gauge", "Pending runs that could start now."),
    "queue_age_seconds": ("gauge", "For how long the oldest ready run has waited."),
    "job_last_success_timestamp_seconds": ("gauge", "When a run of the job last succeeded."),
    "job_expect_success_every_seconds": ("gauge", "The job's expect_success_every."),
    "job_without_success_seconds": ("gauge", "For how long an expected success has been awaited."),
    "job_behind_seconds": ("gauge", "For how long the job's first unfired window has been due."),
    "job_paused": ("gauge", "Whether the job is paused, by itself or with others."),
    "job_nodes": ("gauge", "Live nodes that declare the job."),
    "nodes": ("gauge", "Nodes, by state. Those that ended are soon forgotten."),
    "standby_nodes": ("gauge", "Live nodes that take no new work."),
    "stalled_nodes": ("gauge", "Live nodes with a service that makes no progress."),
    "node_clock_offset_seconds": ("gauge", "How far the worst live clock is ahead of the store's."),
    "lock_attempts": ("counter", "Attempts that took the lock or found it held."),
    "lock_skips": ("counter", "Attempts that found the lock held."),
    "lock_losses": ("counter", "Leases that ended while their holder was still at work."),
    "lock_hold_seconds": ("histogram", "How long the lock was held."),
}


class Sheet:
    def __init__(self) -> None:
        # That of the samples that are added next.
        self.namespace = ""
        self._families = {
            name: Metric(_PREFIX + name, meaning, kind) for name, (kind, meaning) in _SERIES.items()
        }

    def families(self) -> list[Metric]:
        return list(self._families.values())

    def add(self, series: str, value: float, **labels: str) -> None:
        family = self._families[series]
        name = f"{family.name}_total" if family.type == "counter" else family.name
        labels[_NAMESPACE] = self.namespace
        family.samples.append(Sample(name, labels, value))

    def add_histogram(self, series: str, histogram: Histogram, **labels: str) -> None:
        family, sums = self._families[series], list(accumulate(histogram.counts))
        labels[_NAMESPACE], bucket = self.namespace, f"{family.name}_bucket"
        family.samples += [
            *(Sample(bucket, {**labels, "le": le}, n) for le, n in zip(_EDGES, sums, strict=True)),
            Sample(f"{family.name}_count", labels, sums[-1]),
            Sample(f"{family.name}_sum", labels, histogram.total / 1000),
        ]

"""Prometheus metrics, for an application that serves a registry of its own.

`collector` is the public API, `exposition` answers the console's scrapes, and `prometheus` has the
series. This package may import the application's layer and those below it. It imports
prometheus-client only when metrics are asked for.
"""

from typing import TYPE_CHECKING

from onbeat._app.scheduler import Scheduler
from onbeat._core.errors import ConfigError, short_repr
from onbeat.admin import Admin
from onbeat.locks import Locks
from onbeat.metrics.exposition import require_client

if TYPE_CHECKING:
    from prometheus_client.registry import Collector

__all__ = ["collector"]


def collector(
    source: Scheduler | Admin | Locks, /, *others: Scheduler | Admin | Locks
) -> "Collector":
    """Return a Prometheus collector for these sources. Neither this nor registering it does I/O.

    Call it once, with all the sources, and register the result. If a store is away, a scrape has
    only `onbeat_store_up` for that cluster, with the value 0.

    Every series has the label `onbeat_namespace`. It and `job_name` are so named because Prometheus
    and Kubernetes put `job` and `namespace` on targets. A `Locks` on its own has an empty
    `onbeat_namespace`, and its series are summed over processes as usual. The buckets of histograms
    end at 10, 50 and 250 ms, 1, 5 and 30 s, 2 and 10 min, and 1 h. A job's histograms appear with
    its first attempt, and a lock's series with its first use.

    A renamed job's earlier counts stay under the old name while that is an alias, so no counter
    jumps or falls. A retired job keeps its counts, and a deleted one has no series. A job's counts
    are dropped after 400 days without a run, but stay in the `onbeat_cluster_` series, unless a
    node of release 0.1 drops them.

    A job normally has about 34 series. With more than 1,200 jobs and tasks, counting retired ones
    and aliases, each keeps only its counts of `failed` and `lost` runs and its last success. It has
    the other `onbeat_job_` series only while it is paused, behind, overdue or without a node. A job
    in every kind of trouble has eight series, so allow for that in Prometheus's `sample_limit`.
    Locks add at most 3,015 series. With more than 1,200 tasks, the sizes of their queues are one
    sum with no `job_name`, and a queue has an age only while it has a ready run and is not paused.

    Args:
        source: A `Scheduler` or an `Admin` stands for its whole cluster, which each scrape reads
            from the store. A `Locks` stands for what this process does with it from now on.
        others: More sources.

    Raises:
        ConfigError: A source is of another type, two have the same namespace, or prometheus-client
            is not installed.

    >>> from prometheus_client import CollectorRegistry
    >>> from onbeat import Scheduler
    >>> from onbeat.metrics import collector
    >>> registry = CollectorRegistry()
    >>> registry.register(collector(Scheduler("memory://", namespace="shop")))
    >>> registry.get_sample_value("onbeat_store_up", {"onbeat_namespace": "shop"})
    1
    """
    sources = [each.admin if isinstance(each, Scheduler) else each for each in (source, *others)]
    for each in sources:
        if not isinstance(each, Admin | Locks):
            raise ConfigError(
                f"{short_repr(each)} has no metrics; give a Scheduler, an Admin or a Locks"
            )
    admins = [each for each in sources if isinstance(each, Admin)]
    names = [admin.namespace for admin in admins]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"two sources have the namespace {name!r}; give only one of them")
    require_client()
    from onbeat.metrics.prometheus import OnbeatCollector

    return OnbeatCollector(admins, {each for each in sources if isinstance(each, Locks)})

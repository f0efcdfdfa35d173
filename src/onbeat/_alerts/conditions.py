"""What is wrong with a cluster by one reading of its store, and the words for it. It is pure.

There are two kinds of trouble. A `RunIncident` is about runs that went wrong, which are counted. A
`Condition` lasts for a while, such as a job that is overdue or a node that has died.

A failing job has recovered once it succeeds on every shard. A dead node is over once a node of that
name has run for 5 min; with default names, a new node on its host will do.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from onbeat._alerts.storage import AlertKind, Notice
from onbeat._core.definitions import decode
from onbeat._core.errors import pluralize
from onbeat._core.records import Node, NodeDetails, node_name
from onbeat._core.runtime import cached_property
from onbeat._core.secrets import without_addresses, without_message
from onbeat._core.time import MINUTE
from onbeat._policy.cluster import has_lease
from onbeat._policy.effective_definition import EffectiveDefinition
from onbeat._policy.stats import ClusterStats, Incident, IncidentKind
from onbeat.admin import health
from onbeat.admin.directory import Survey
from onbeat.admin.health import ReadyTimes, format_span

# How long a dead node's successor must last. It spans several evaluations, so none misses a death.
_SUCCESSOR_MUST_LAST = 5 * MINUTE

_ONE_INCIDENT = {"failed": "failed", "lost": "lost a run", "slow": "is running long"}
_JOB_RECOVERIES = {
    "unserved": "has a node again",
    "overdue": "is no longer overdue",
    "crashing": "is no longer held back",
}


class RunIncident(NamedTuple):
    """The runs of one job that went wrong in one way."""

    kind: IncidentKind
    job: str
    # How many runs there have been, and the latest of them.
    latest: Incident
    is_over: bool
    # The stats cannot tell that it is over, so the runs in the store must confirm it.
    needs_confirmation: bool
    warn_after: int | None

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.job}"

    def notice(self, runs: int, *, again: bool) -> Notice:
        """Announce this many runs. `again` says that earlier ones have been announced."""
        if runs == 1:
            what = _ONE_INCIDENT[self.kind] + (" again" if again else "")
        else:
            what = f"had {self._runs_text(runs, more=again)}"
        return Notice(self.latest.at, self.kind, f"Job {self.job} {what}", self._latest_text(runs))

    def recovery_notice(self, unannounced: int, now: int) -> Notice:
        """Announce that it is over, along with the runs that have not been announced yet."""
        what = "is no longer running long" if self.kind == "slow" else "has succeeded again"
        detail = ""
        if unannounced:
            runs = self._runs_text(unannounced, more=True)
            detail = f"Before that it had {runs}. {self._latest_text(unannounced)}"
        return Notice(now, "recovered", f"Job {self.job} {what}", detail)

    def _runs_text(self, runs: int, *, more: bool) -> str:
        return pluralize(runs, f"more {self.kind} run" if more else f"{self.kind} run")

    def _latest_text(self, runs: int) -> str:
        which = "Run" if runs == 1 else "The latest is run"
        return f"{which} {self.latest.run}: {self.latest.reason}"


class Condition(NamedTuple):
    """Trouble that lasts. A job has at most one, whatever its kind."""

    key: str
    kind: AlertKind
    headline: str
    detail: str
    # It is announced at once, where others must be seen by a second evaluation.
    is_certain: bool = False

    def notice(self, now: int, *, again: bool) -> Notice:
        headline = f"Reminder: {self.headline}" if again else self.headline
        return Notice(now, self.kind, headline, self.detail)


class Resolution(NamedTuple):
    """Why a condition that was announced does not show any more."""

    # None if there is nothing to announce.
    headline: str | None = None
    # It may only be hidden, as by a deploy, so its alert stays open.
    in_doubt: bool = False


class AlertConditions:
    """Finds the incidents and the conditions in one reading of the store."""

    def __init__(
        self,
        survey: Survey,
        stats: ClusterStats,
        ready_times: ReadyTimes,
        crashing: Mapping[str, str],
    ) -> None:
        self._survey = survey
        self._stats = stats
        self._ready_times = ready_times
        self._crashing = crashing
        self._definitions = {each.job.name: each.effective for each in survey.jobs}
        self._unserved = {each.job: each for each in health.unserved(survey, ready_times)}
        self._live_nodes = survey.live_nodes

    def incidents(self) -> Iterator[RunIncident]:
        """Find every kind of incident that each job has had, whether or not it is over."""
        new_names = self._survey.cluster_view.controls.new_names
        for job, stats in self._stats.jobs.items():
            new_name = new_names.get(job, job)
            effective = self._definitions.get(new_name)
            new_stats = self._stats.jobs.get(new_name, stats)
            last_success = max(stats.last_success or 0, new_stats.last_success or 0)
            is_split = bool(effective and effective.definition.is_split)
            for kind, latest in stats.incidents.items():
                yield RunIncident(
                    kind,
                    job,
                    _redacted(latest, effective),
                    is_over=kind == "slow" or last_success > latest.at,
                    # One shard's success says nothing of the others, nor one run's of a slow one.
                    needs_confirmation=kind == "slow" or is_split,
                    warn_after=effective.definition.warn_after if effective else None,
                )

    def conditions(self) -> Iterator[Condition]:
        """Find the conditions that hold now."""
        yield from self._node_conditions()
        yield from self._job_conditions()
        yield from self._lock_conditions()

    def resolution_of(self, key: str, kind: str) -> Resolution:
        """Say what became of a condition that `conditions` does not find any more."""
        name = key.partition("/")[2]
        if kind in _JOB_RECOVERIES:
            return self._job_resolution(name, kind)
        if kind == "starved":
            return self._lock_resolution(name)
        if kind in ("died", "stalled"):
            return self._node_resolution(name, kind)
        return Resolution()

    # Nodes

    def _node_conditions(self) -> Iterator[Condition]:
        now = self._survey.now
        for name, nodes in self._nodes_by_name.items():
            dead = [node for node in nodes if node.state != "left" and not has_lease(node, now)]
            if dead and (death := self._death(name, max(dead, key=lambda node: node.seen))):
                yield death
        for node in self._live_nodes:
            if stalled := decode(node.details, NodeDetails).stalled:
                name = node_name(node.id)
                detail = f"It renews its lease, but makes no progress in its {', '.join(stalled)}."
                yield Condition(f"stall/{name}", "stalled", f"Node {name} is stalled", detail)

    def _death(self, name: str, dead: Node) -> Condition | None:
        """Return the condition for a dead node, unless a successor has run for long enough."""
        now, identity = self._survey.now, _restart_identity(dead)
        restarts = [
            node.started
            for node in self._survey.nodes
            if node.started > dead.seen and _restart_identity(node) == identity
        ]
        if restarts and min(restarts) < now - _SUCCESSOR_MUST_LAST:
            return None
        detail = f"It last renewed its lease {format_span(now - dead.seen)} ago."
        if restarts:
            detail += " Another has started in its place."
        detail += f" Nodes running: {len(self._live_nodes):,}."
        # Only another node can mark it dead, so the last one merely falls silent.
        is_certain = dead.state == "dead"
        return Condition(f"node/{name}", "died", f"Node {name} died", detail, is_certain)

    def _node_resolution(self, name: str, kind: str) -> Resolution:
        if any(has_lease(node, self._survey.now) for node in self._nodes_by_name.get(name, ())):
            return Resolution(f"Node {name} is {'back' if kind == 'died' else 'working again'}")
        host = name.rpartition(":")[0]
        if kind == "died" and f"{host}:" in map(_restart_identity, self._live_nodes):
            return Resolution(f"Node {name} has been replaced")
        return Resolution()

    @cached_property
    def _nodes_by_name(self) -> dict[str, list[Node]]:
        nodes = defaultdict(list)
        for node in self._survey.nodes:
            nodes[node_name(node.id)].append(node)
        return nodes

    # Jobs

    def _job_conditions(self) -> Iterator[Condition]:
        """Give each job only its first cause: it has no node, it kills nodes, or it is overdue."""
        unserved = {job: each for job, each in self._unserved.items() if not each.is_transient}
        for job, each in unserved.items():
            detail = f"It cannot run: {each.cause}."
            yield Condition(f"job/{job}", "unserved", f"Job {job} has no node", detail)
        for job, cause in self._crashing.items():
            if job not in unserved:
                headline = f"Job {job} seems to kill its nodes"
                yield Condition(f"job/{job}", "crashing", headline, f"It is held back: {cause}.")
        for job, _, text in health.overdue(self._survey, self._stats, self._ready_times):
            if job not in unserved and job not in self._crashing:
                detail = f"It {text}.{self._why_overdue(job)}"
                yield Condition(f"job/{job}", "overdue", f"Job {job} is overdue", detail)

    def _why_overdue(self, job: str) -> str:
        if not self._live_nodes:
            return " No node is running."
        if _is_retired(self._definitions.get(job)):
            return " No node declares it any more."
        return ""

    def _job_resolution(self, name: str, kind: str) -> Resolution:
        effective = self._definitions.get(name)
        if effective and health.is_paused(effective):
            return Resolution(f"Job {name} is paused, so its alert is closed")
        if name in self._unserved or (kind == "unserved" and not self._live_nodes):
            return Resolution(in_doubt=True)
        if name not in self._definitions or _is_retired(effective):
            return Resolution(f"Job {name} is gone, so its alert is closed")
        return Resolution(f"Job {name} {_JOB_RECOVERIES[kind]}")

    # Locks

    def _lock_conditions(self) -> Iterator[Condition]:
        now = self._survey.now
        for name, lock in health.always_skipped(self._stats, now):
            lasted = format_span(now - (lock.starved_since or 0))
            holder = f" It was last held by {lock.holder}." if lock.holder else ""
            detail = f"No node has got it in {lock.starved:,} tries over {lasted}.{holder}"
            yield Condition(f"lock/{name}", "starved", f"Lock {name} is always skipped", detail)

    def _lock_resolution(self, name: str) -> Resolution:
        lock = self._stats.locks.get(name)
        if lock and not lock.starved:
            return Resolution(f"Lock {name} was acquired")
        return Resolution(f"Lock {name} is not being skipped now")


def _redacted(incident: Incident, effective: EffectiveDefinition | None) -> Incident:
    """Make a reason fit to send to another service. A task's error often quotes its arguments."""
    is_scheduled = effective and effective.schedule
    reason = incident.reason if is_scheduled else without_message(incident.reason)
    return replace(incident, reason=without_addresses(reason))


def _restart_identity(node: Node) -> str:
    """Return what a node shares with its successor: its name, or its host if that has the pid."""
    name, details = node_name(node.id), decode(node.details, NodeDetails)
    return f"{details.host}:" if name == f"{details.host}:{details.pid}" else name


def _is_retired(effective: EffectiveDefinition | None) -> bool:
    return bool(effective and effective.stored_definition.retired)

"""A node's membership of the cluster: it joins, declares its jobs, renews its lease and leaves.

The jobs that it declares are those of its code, and the stored jobs that it is allowed to run.
"""

import math
import os
import socket
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from threading import Event
from typing import Any, TypeAlias

from msgspec import structs

from onbeat._core.definitions import decode, encode
from onbeat._core.errors import ConfigError, StoreError, UnfitStore, UpgradeBlocked, pluralize
from onbeat._core.records import Node, NodeDetails, Run, new_node_id, node_name
from onbeat._engine.listeners import CatalogWatcher, EventDispatcher
from onbeat._engine.service import IDLE, Service, log
from onbeat._engine.state import LocalJobs, NodeLease, NodeState
from onbeat._policy.cluster import member_of, read_details
from onbeat._policy.deploys import StoredJob, lapsed_manifests
from onbeat._shared import catalog
from onbeat._shared.restores import refuse_if_half_restored
from onbeat.events import NodeJoined

# In milliseconds.
_SKEW_WORTH_A_WARNING = 2000
_SECONDS_BETWEEN_TRIES_TO_UPGRADE = 1.0

# Builds a stored job from its name and table. It raises `ConfigError` if the node must not run the
# job, or cannot.
BuildStoredJob: TypeAlias = Callable[[str, dict[str, Any]], LocalJobs]
# A stored job's name and version.
_JobVersion: TypeAlias = tuple[str, str]


class Heartbeat(Service):
    """Joins the cluster, renews the node's one lease, reads the controls, and leaves at the end."""

    name = "heartbeat"

    def __init__(
        self,
        node_state: NodeState,
        job_loader: "StoredJobLoader",
        event_dispatcher: EventDispatcher,
        catalog_watcher: CatalogWatcher,
        on_change: Callable[[], None],
        stalled: Callable[[], tuple[str, ...]],
        before_joining: Callable[[], None],
    ) -> None:
        """`on_change` is called when the lease comes or goes, or the catalog has changed.

        `stalled` names what makes no progress on this node. `before_joining` may refuse the node
        for good, with a `ConfigError`.
        """
        super().__init__(node_state.clock, node_state.outages)
        self._node_state = node_state
        self._job_loader = job_loader
        self._event_dispatcher = event_dispatcher
        self._catalog_watcher = catalog_watcher
        self._on_change = on_change
        self._stalled = stalled
        self._before_joining = before_joining
        self._stalled_at_last_beat: tuple[str, ...] = ()
        self._node = self._new_identity()
        self._is_skewed = False
        self._is_unrequired = False
        self._has_joined = False
        # Why the node cannot run on this store, for whoever started it to raise.
        self.refusal: UnfitStore | ConfigError | None = None
        # Set once the node has left the cluster, or has given up joining it.
        self.left = Event()

    def step(self) -> float:
        if self._has_joined:
            return self._beat()
        # A first call may upgrade the store, which can take minutes. If that were a stall, each
        # node would be replaced halfway.
        before, self.progress_at = self.progress_at, math.inf
        try:
            return self._beat()
        except BaseException:
            self.progress_at = before
            raise

    def _beat(self) -> float:
        node_state = self._node_state
        if node_state.drained:
            return self._leave()
        next_beat = self._clock.monotonic() + node_state.settings.beat
        lease = node_state.lease
        try:
            if not lease:
                if not self._may_join():
                    return self._leave()
                self._job_loader.refresh()
                self._job_loader.build_until(math.inf)
            local_jobs = self._job_loader.local_jobs()
            alive = self._renew_or_join(lease, local_jobs)
        except StoreError as error:
            if node_state.lease:
                node_state.lease = replace(node_state.lease, steady_since=math.inf)
            if isinstance(error, UpgradeBlocked):
                if self._throttle.allows("upgrade"):
                    log.warning("this node waits to upgrade the store, and keeps trying: %s", error)
                return min(node_state.settings.beat, _SECONDS_BETWEEN_TRIES_TO_UPGRADE)
            if isinstance(error, UnfitStore):
                self.refusal = error
            raise
        if not alive:
            return self._start_over()
        self._report_skew()
        all_built = self._job_loader.build_until(next_beat)
        if not all_built or self._job_loader.local_jobs() is not local_jobs:
            return 0
        return max(next_beat - self._clock.monotonic(), 0)

    def _may_join(self) -> bool:
        refuse_if_half_restored(self._node_state.store)
        try:
            self._before_joining()
        except ConfigError as error:
            self.refusal = error
            return False
        return True

    def _renew_or_join(self, lease: NodeLease | None, local_jobs: LocalJobs) -> bool:
        """Return whether the node is alive. It joins again whenever its jobs have changed."""
        if lease:
            self._update_details()
            if lease.local_jobs is local_jobs and self._node.manifest == local_jobs.id:
                return self._renew(local_jobs)
        return self._join(local_jobs)

    def _update_details(self) -> None:
        """Tell the cluster if the node has begun to leave, or is stalled.

        Its shards thus go to other nodes at once, and not only when the grace ends.
        """
        old = decode(self._node.details, NodeDetails)
        stalled = self._stalled_twice()
        new = structs.replace(old, leaving=self._node_state.grace_ends is not None, stalled=stalled)
        if new == old:
            return
        node = structs.replace(self._node, details=encode(new), skew=self._node_state.time.skew())
        self._node_state.store.join(node)
        self._node = node
        if stalled and stalled != old.stalled:
            log.error("node %s is stalled: no progress in its %s", node.id, ", ".join(stalled))

    def _stalled_twice(self) -> tuple[str, ...]:
        """What is stalled for the second beat in a row. After a freeze, all seem so for one."""
        before = self._stalled_at_last_beat
        self._stalled_at_last_beat = stalled = self._stalled()
        return tuple(name for name in stalled if name in before and name != self.name)

    def _join(self, local_jobs: LocalJobs) -> bool:
        store = self._node_state.store
        is_new = self._node_state.lease is None
        self._node = structs.replace(self._node, manifest=local_jobs.id)
        if not store.join(self._node).alive:
            return False
        if is_new:
            # A restore that began since the last look may not have seen this node.
            refuse_if_half_restored(store)
        if not self._has_joined:
            self._has_joined, self.progress_at = True, self._clock.monotonic()
        # Before declaring, so that listeners hear of what this node's own deploy changes.
        self._catalog_watcher.check()
        catalog.declare(store, local_jobs.id, local_jobs.manifest)
        if is_new and (predecessors := self._node_state.settings.supersedes) is not None:
            self._supersede(predecessors)
        # Declaring thousands of jobs takes a while, so the lease counts from after it.
        alive = self._renew(local_jobs)
        if alive and is_new:
            node_id = self._node.id
            log.info("node %s joined, with %s", node_id, pluralize(len(local_jobs.jobs), "job"))
            self._event_dispatcher.publish([NodeJoined(node=node_name(node_id), node_id=node_id)])
        return alive

    def _supersede(self, predecessors: tuple[int, ...]) -> None:
        """Put this node's definitions in force, with no wait for a lease or for `retire_after`."""
        store = self._node_state.store
        host = read_details(self._node.details).host
        for node in store.members().nodes:
            details = read_details(node.details)
            if details.host == host and details.pid in predecessors and node.id != self._node.id:
                store.end_node(node.id, "left", None)
        # A lost race means that another node got further, so this ends.
        while lapsed := lapsed_manifests(store.members(), 0):
            catalog.drop(store, lapsed)

    def _renew(self, local_jobs: LocalJobs) -> bool:
        node_state, settings = self._node_state, self._node_state.settings
        asked_at = self._clock.monotonic()
        result = node_state.store.renew(structs.replace(self._node, skew=node_state.time.skew()))
        node_state.time.observe(result.now, asked_at)
        if not result.alive:
            return False
        # Before the lease is published, or a new node could start work that is paused.
        catalog_changed = result.revision != node_state.revision
        if catalog_changed:
            self._read_controls(result.revision)
        node_state.confirmed_at = result.now
        old = node_state.trusted_lease()
        # Counted from before the request: the store cannot have started the lease any earlier.
        trusted_until = asked_at + settings.node_timeout / 1000 - settings.beat
        steady_since = min(old.steady_since if old else math.inf, self._clock.monotonic())
        node_state.lease = NodeLease(self._node, local_jobs, trusted_until, steady_since)
        node_state.lease_keeper.follow(self._node, asked_at + settings.beat, settings.beat)
        is_routine = old and old.local_jobs is local_jobs and old.steady_since < math.inf
        if catalog_changed or not is_routine:
            self._report_unrequired(local_jobs)
            self._on_change()
        return True

    def _report_unrequired(self, local_jobs: LocalJobs) -> None:
        member, was_unrequired = member_of(self._node), self._is_unrequired
        self._is_unrequired = member.exclusive and not member.required_by(
            local_jobs.manifest, self._node_state.controls
        )
        if self._is_unrequired and not was_unrequired:
            log.warning(
                "node %s is exclusive, but none of its jobs requires its labels or its name, so "
                "it runs nothing; give a job `require`, or correct the node's labels",
                self._node.id,
            )

    def _read_controls(self, revision: int) -> None:
        node_state = self._node_state
        node_state.controls = catalog.read_controls(node_state.store.controls())
        on_standby = node_name(self._node.id) in node_state.controls.standby
        if on_standby != node_state.on_standby:
            log.info("node %s is %s standby", self._node.id, "on" if on_standby else "off")
        node_state.on_standby = on_standby
        node_state.cancellations = {
            (run.id, run.token): run.cancel_reason
            for run in node_state.store.running([self._node.id])
            if run.cancel_reason
        }
        self._job_loader.refresh()
        node_state.revision = revision

    def _start_over(self) -> float:
        log.warning(
            "node %s was taken for dead, or the store has lost its data; "
            "its runs are told to stop, and it rejoins under a new id",
            self._node.id,
        )
        self._node_state.lease = self._node_state.revision = None
        self._node = self._new_identity()
        self._on_change()
        return 0

    def _leave(self) -> float:
        if not self.left.is_set():
            try:
                if self._node_state.lease:
                    self._node_state.store.end_node(self._node.id, "left", None)
                    log.info("node %s left", self._node.id)
            finally:
                # The node holds nothing, so if the store is away its record may as well expire.
                self.left.set()
        return IDLE

    def _new_identity(self) -> Node:
        settings = self._node_state.settings
        host, pid = socket.gethostname(), os.getpid()
        details = NodeDetails(
            host,
            pid,
            settings.labels,
            settings.capacity,
            settings.workers,
            settings.async_workers,
            exclusive=settings.exclusive,
        )
        node_id = new_node_id(settings.node_name or f"{host}:{pid}", self._node_state.random)
        return Node(node_id, "", settings.node_timeout, encode(details))

    def _report_skew(self) -> None:
        skew = self._node_state.time.skew()
        was_skewed = self._is_skewed
        self._is_skewed = abs(skew) > _SKEW_WORTH_A_WARNING
        if self._is_skewed and not was_skewed and self._throttle.allows("skew"):
            log.warning(
                "this host's clock is %.1f s %s the store's; schedules follow the store's",
                abs(skew) / 1000,
                "ahead of" if skew > 0 else "behind",
            )


class StoredJobLoader:
    """Adds the stored jobs that a node may run to those that its code declares.

    Only the heartbeat uses it, except that the dispatcher asks for `outdated`.
    """

    def __init__(
        self,
        node_state: NodeState,
        declared: Callable[[], LocalJobs],
        build: BuildStoredJob | None,
    ) -> None:
        """`build` is None on a node that runs no stored jobs."""
        self._node_state = node_state
        self._declared = declared
        self._build = build
        # The stored jobs in use. None stands for one that was refused, which is thus logged once.
        self._loaded: dict[_JobVersion, LocalJobs | None] = {}
        # What the store has, and the new ones that are built so far, until they replace the above.
        self._to_load: dict[_JobVersion, StoredJob] | None = None
        self._built: dict[_JobVersion, LocalJobs | None] = {}
        # The declared and the stored jobs together, and the declared ones that went into that.
        self._merged: LocalJobs | None = None
        self._merged_from: LocalJobs | None = None

    def local_jobs(self) -> LocalJobs:
        """All the jobs that the node can run: the same object for as long as nothing changes."""
        declared = self._declared()
        if not self._loaded:
            return declared
        if not self._merged or self._merged_from is not declared:
            self._merged = _merge(declared, filter(None, self._loaded.values()))
            self._merged_from = declared
        return self._merged

    def refresh(self) -> None:
        """Read which stored jobs there are. They take effect once `build_until` has built all."""
        if self._build:
            self._to_load = {(name, job.version): job for name, job in self._in_force().items()}

    def build_until(self, deadline: float) -> bool:
        """Build the jobs that `refresh` found, and return whether that is done.

        It stops at the deadline, because thousands of jobs take longer than a renewal may wait.
        """
        if not self._build or self._to_load is None:
            return True
        for key, job in self._to_load.items():
            if key not in self._loaded and key not in self._built:
                name, _ = key
                self._built[key] = _try_to_build(self._build, name, job)
                if self._node_state.clock.monotonic() >= deadline:
                    return False
        if self._to_load.keys() != self._loaded.keys():
            known = self._loaded | self._built
            self._merged = None
            self._loaded = {key: known[key] for key in self._to_load}
        self._to_load = None
        self._built = {}
        return True

    def outdated(self, runs: Iterable[Run], local_jobs: LocalJobs) -> set[str]:
        """Those of these runs' jobs that an import or a deploy has changed since `local_jobs`."""
        if not self._build:
            return set()
        versions = {
            run.job: version for run in runs if (version := local_jobs.definitions[run.job].stored)
        }
        in_force = self._in_force() if versions else {}
        outdated = set()
        for name, version in versions.items():
            current = in_force.get(local_jobs.names[name][0])
            if not current or current.version != version:
                outdated.add(name)
        return outdated

    def _in_force(self) -> Mapping[str, StoredJob]:
        return self._node_state.cluster_view.take(self._node_state.controls).stored


def _try_to_build(build: BuildStoredJob, name: str, job: StoredJob) -> LocalJobs | None:
    try:
        return build(name, job.table)
    except ConfigError as error:
        log.info("stored job %r is left to other nodes: %s", name, error)
    except Exception:
        # Whatever the store holds, the lease must be renewed.
        log.exception("stored job %r is unreadable", name)
    return None


def _merge(declared: LocalJobs, stored: Iterable[LocalJobs]) -> LocalJobs:
    """Add each stored job to the declared ones, unless one of its names is taken."""
    manifest, handlers = dict(declared.manifest), dict(declared.handlers)
    definitions, names = dict(declared.definitions), dict(declared.names)
    for job in stored:
        if manifest.keys().isdisjoint(job.manifest):
            manifest.update(job.manifest)
            handlers.update(job.handlers)
            definitions.update(job.definitions)
            names.update(job.names)
    return LocalJobs(manifest, handlers, definitions, names)

"""`Admin`: a cluster as seen from its store alone, without the application's code."""

from collections import Counter, defaultdict
from difflib import get_close_matches
from typing import Self

from msgspec.structs import replace

from onbeat.admin.records import JobRecord, NodeRecord, RunRecord
from onbeat.admin.views import has_lease, job_record, node_record, run_record
from onbeat.model.definitions import Plan, decode, encode
from onbeat.model.errors import ConfigError, shown
from onbeat.model.names import checked_name
from onbeat.model.operations import Amendment, JobChange
from onbeat.model.options import checked_choice, checked_count
from onbeat.model.records import RUN_STATES, Job, Run, RunState
from onbeat.stores import StoreChoice, StoreTarget
from onbeat.stores.protocols import Store, all_jobs

_DEADLINE = 5.0
_PAGE = 1000


class Admin:
    def __init__(self, store: "StoreTarget | None" = None, *, namespace: str | None = None) -> None:
        self._choice = StoreChoice(store, namespace, _DEADLINE)

    @classmethod
    def _on(cls, choice: StoreChoice) -> Self:
        admin = cls.__new__(cls)
        admin._choice = choice
        return admin

    @property
    def _store(self) -> Store:
        return self._choice.use()

    def jobs(self) -> list[JobRecord]:
        """Every job that a node has declared, retired ones too, in order of name."""
        members, catalog = self._store.members(), self._store.catalog()
        live = Counter(node.manifest for node in members.nodes if has_lease(node, members.now))
        declared: dict[str, Counter[str]] = defaultdict(Counter)
        for manifest, nodes in live.items():
            for name, definition in catalog.manifests.get(manifest, {}).items():
                declared[name][definition] += nodes
        return [job_record(job, declared[job.name], catalog.now) for job in all_jobs(self._store)]

    def runs(
        self, *, job: str | None = None, state: RunState | None = None, limit: int = 100
    ) -> list[RunRecord]:
        """Live and finished runs, the latest `due` first."""
        if job is not None:
            checked_name(job, "job")
        if state is not None:
            checked_choice(state, "state", RUN_STATES)
        checked_count(limit, "limit", most=10_000_000)
        found: list[Run] = []
        while len(found) < limit:
            size = min(limit - len(found), _PAGE)
            page = self._store.runs(
                job, state, (found[-1].due, found[-1].id) if found else None, size
            )
            found += page
            if len(page) < size:
                break
        return [run_record(run) for run in found]

    def nodes(self, *, ended: bool = False) -> list[NodeRecord]:
        """The cluster's nodes, oldest first; with `ended`, also those that lately died or left."""
        members = self._store.members()
        alive = [node.id for node in members.nodes if node.state == "alive"]
        running = Counter(run.node for run in self._store.running(alive))
        return [
            node_record(node, running[node.id], members.now)
            for node in sorted(members.nodes, key=lambda node: node.started)
            if ended or node.state == "alive"
        ]

    def reset_cursor(self, job: str) -> bool:
        """Bring a cursor that is ahead of the store's clock back to the present.

        Windows that ran while the clock was ahead will run again. Returns False, and changes
        nothing, if the cursor is not ahead.
        """
        while True:
            catalog, stored = self._store.catalog(), self._job(job)
            plan, now = decode(stored.plan, Plan), self._store.members().now
            if max(stored.cursor, plan.gap.until if plan.gap else 0) <= now:
                return False
            wake_at = None if plan.retired else now
            change = JobChange(job, encode(replace(plan, gap=None)), wake_at, now)
            if self._store.amend(Amendment(catalog.revision, [change])):
                return True

    def migrate(self) -> int:
        """Create or upgrade the store, as first use also does, and return its format version."""
        return self._store.migrate()

    def close(self) -> None:
        """Close the idle connections. A later call opens new ones."""
        self._choice.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _job(self, name: str) -> Job:
        jobs = {job.name: job for job in all_jobs(self._store)}
        if name not in jobs:
            near = get_close_matches(str(name), jobs, n=1)
            remedy = f"did you mean {near[0]!r}?" if near else "`onbeat jobs` lists them"
            raise ConfigError(f"there is no job {shown(name)}; {remedy}")
        return jobs[name]

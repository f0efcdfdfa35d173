"""`Admin`: a cluster as seen from its store alone, without the application's code."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from difflib import get_close_matches
from typing import Self

from msgspec.structs import replace

from onbeat import producer
from onbeat.admin.payloads import checked_payload
from onbeat.admin.records import JobRecord, NodeRecord, RunRecord
from onbeat.admin.views import has_lease, job_record, node_record, run_record
from onbeat.model.definitions import Definition, Plan, decode, encode
from onbeat.model.durations import Duration
from onbeat.model.errors import ConfigError, shown
from onbeat.model.names import checked_name
from onbeat.model.operations import Amendment, JobChange
from onbeat.model.options import checked_choice, checked_count
from onbeat.model.records import RUN_STATES, Job, Run, RunState
from onbeat.policies import outcomes
from onbeat.producer import Key, OnConflict
from onbeat.stores import StoreChoice, StoreTarget
from onbeat.stores.protocols import Store, all_jobs

_DEADLINE = 5.0
_PAGE = 200
_DEAD: tuple[RunState, ...] = ("failed", "lost")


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
        return [run_record(run) for page in self._pages(job, state, limit) for run in page]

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

    def enqueue(
        self,
        task: str,
        arguments: str = "{}",
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        key: Key | None = None,
        priority: int | None = None,
        on_conflict: OnConflict = "replace",
    ) -> str:
        """Enqueue a task that a node has declared, without its code, and return the run's id.

        `arguments` is JSON text: an object by name, or an array. Types are checked when it runs.
        """
        how = producer.delivery(delay, at, key, priority, on_conflict)
        definition = decode(decode(self._job(task).plan, Plan).definition, Definition)
        if definition.schedule:
            raise ConfigError(f"{task!r} is a scheduled job; only a task can be enqueued")
        payload = checked_payload(arguments, task, definition)
        submissions = [producer.submission(task, definition, payload, how)]
        return self._store.enqueue(submissions, producer.any_due_soon(submissions))[0]

    def retry(self, run_id: str) -> bool:
        """Make a failed, lost or cancelled run pending again, with all its retries.

        Returns False if it is in another state, or if its key already has a pending run.
        """
        run = self._run(run_id)
        return run.state in (*_DEAD, "cancelled") and self._replay([run]) == 1

    def retry_failed(self, job: str) -> int:
        """Retry every failed and lost run of a job, and return how many are pending again."""
        return sum(map(self._replay, self._dead_pages(job)))

    def discard(self, run_id: str) -> bool:
        """Delete a finished run, such as a dead letter. Returns False if it is not finished."""
        return self._store.delete_history([self._run(run_id).id]) == 1

    def discard_failed(self, job: str) -> int:
        """Delete every failed and lost run of a job, and return how many."""
        pages = self._dead_pages(job)
        return sum(self._store.delete_history([run.id for run in page]) for page in pages)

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

    def _pages(self, job: str | None, state: RunState | None, limit: float) -> Iterator[list[Run]]:
        before = None
        while (size := int(min(limit, _PAGE))) and (
            page := self._store.runs(job, state, before, size)
        ):
            yield page
            before, limit = (
                (page[-1].due, page[-1].id),
                limit - len(page) if len(page) == size else 0,
            )

    def _dead_pages(self, job: str) -> Iterator[list[Run]]:
        if not self._store.runs(checked_name(job, "job"), None, None, 1):
            self._job(job)
        # Lost runs last: one that is retried and then fails is not taken a second time.
        for state in _DEAD:
            yield from self._pages(job, state, math.inf)

    def _replay(self, runs: list[Run]) -> int:
        now = self._store.members().now
        return len(self._store.revive([outcomes.replayed(run, now) for run in runs]))

    def _run(self, run_id: str) -> Run:
        if not (run := self._store.run(checked_name(run_id, "run_id"))):
            raise ConfigError(f"there is no run {shown(run_id)}; `onbeat runs` lists them")
        return run

    def _job(self, name: str) -> Job:
        jobs = {job.name: job for job in all_jobs(self._store)}
        if name not in jobs:
            near = get_close_matches(str(name), jobs, n=1)
            remedy = f"did you mean {near[0]!r}?" if near else "`onbeat jobs` lists them"
            raise ConfigError(f"there is no job {shown(name)}; {remedy}")
        return jobs[name]

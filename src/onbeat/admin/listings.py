"""What operators read."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from onbeat import producer
from onbeat.admin import views
from onbeat.admin.base import PAGE, AdminBase, Change
from onbeat.admin.records import ChangeRecord, JobRecord, NodeRecord, RunRecord, ScheduleRecord
from onbeat.engine.catalog import read_controls
from onbeat.jobfiles import declaration
from onbeat.model.definitions import decode
from onbeat.model.errors import ConfigError
from onbeat.model.instants import from_epoch
from onbeat.model.names import checked_name
from onbeat.model.options import checked_choice, checked_count
from onbeat.model.records import RUN_STATES, Job, RunState
from onbeat.model.topics import CHANGES
from onbeat.policies.census import has_lease
from onbeat.policies.deploys import plan_of
from onbeat.policies.stored import StoredJob
from onbeat.producer import Key
from onbeat.stores.protocols import all_jobs

_MOST = 10_000_000
_DISPLACED = "the stored job of this name is not in force, as a node declares one of its names"


class Listings(AdminBase):
    def jobs(self) -> list[JobRecord]:
        """Every job that a node has declared, retired ones too, in order of name."""
        store, (declared, now) = self._store, self._declarations()
        census, records = self._census(), []
        for job in all_jobs(store):
            if not ((plan := plan_of(job)) and plan.alias_of):
                unserved = not declared[job.name] and job.name not in census.stored
                stranded = unserved and bool(store.runs(job.name, "pending", None, 1))
                record = views.job_record(job, declared[job.name], stranded, census.controls, now)
                if stored := census.stored.get(job.name):
                    if not record.nodes and (flaw := _flaw(job.name, stored)):
                        record.problems[:] = [flaw]
                    elif obstacle := census.obstacle(job.name):
                        record.problems.append(obstacle)
                elif record.nodes and (obstacle := census.obstacle(job.name)):
                    record.problems.append(obstacle)
                if job.name in census.displaced:
                    record.problems.append(_DISPLACED)
                records.append(record)
        return records

    def runs(
        self, *, job: str | None = None, state: RunState | None = None, limit: int = 100
    ) -> list[RunRecord]:
        """Live and finished runs, the latest `due` first."""
        if job is not None:
            checked_name(job, "job")
        if state is not None:
            checked_choice(state, "state", RUN_STATES)
        checked_count(limit, "limit", most=_MOST)
        runs = [run for page in self._pages(job, state, limit) for run in page]
        waiting = {run.job for run in runs if run.state == "pending"}
        census = self._census() if waiting else None
        obstacles = {name: census.obstacle(name) for name in waiting} if census else {}
        return [views.run_record(run, obstacles.get(run.job)) for run in runs]

    def nodes(self, *, ended: bool = False) -> list[NodeRecord]:
        """The cluster's nodes, oldest first; with `ended`, also those that lately died or left."""
        members, controls = self._store.members(), read_controls(self._store.controls())
        alive = [node.id for node in members.nodes if node.state == "alive"]
        running = Counter(run.node for run in self._store.running(alive))
        return [
            views.node_record(node, running[node.id], controls, members.now)
            for node in sorted(members.nodes, key=lambda node: node.started)
            if ended or node.state == "alive"
        ]

    def schedules(
        self, task: str, *, after: Key | None = None, limit: int | None = None
    ) -> list[ScheduleRecord]:
        """A task's run-time schedules, in order of key, starting beyond the key `after`."""
        found = self._store.schedules(checked_name(task, "task"), "", 1)
        names = views.names_of(found[0] if found and found[0].key else self._job(task))
        return self._schedules(names, after, limit)

    def changes(self, *, limit: int = 100) -> list[ChangeRecord]:
        """What operators have done in the last year, the newest first."""
        notes = self._store.notes(CHANGES, "", checked_count(limit, "limit", most=100_000))
        return [
            ChangeRecord(
                at=from_epoch(each.at),
                by=each.by,
                action=each.action,
                target=each.target,
                detail=each.detail,
            )
            for each in (decode(note.text or "", Change) for note in notes)
        ]

    def _schedules(
        self, names: tuple[str, ...], after: Key | None, limit: int | None
    ) -> list[ScheduleRecord]:
        beyond = "" if after is None else producer.checked_key(after)
        most = None if limit is None else checked_count(limit, "limit", most=_MOST)
        streams = [self._schedules_beyond(name, beyond) for name in names]
        merged = heapq.merge(*streams, key=lambda job: job.key)
        return [views.schedule_record(job, names[0]) for job in islice(merged, most)]

    def _schedules_beyond(self, name: str, key: str) -> Iterator[Job]:
        while page := [job for job in self._store.schedules(name, key, PAGE) if job.key != key]:
            yield from page
            key = page[-1].key

    def _declarations(self) -> tuple[defaultdict[str, Counter[str]], int]:
        """How many live nodes are behind each definition of each job, and the time."""
        members, catalog = self._store.members(), self._store.catalog()
        live = Counter(each.manifest for each in members.nodes if has_lease(each, members.now))
        declared: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for manifest, nodes in live.items():
            for name, definition in catalog.manifests.get(manifest, {}).items():
                declared[name][definition] += nodes
        return declared, catalog.now


def _flaw(name: str, stored: StoredJob) -> str | None:
    try:
        declaration(name, stored.table)
    except ConfigError as error:
        return f"its stored table cannot be read here: {error}"
    return None

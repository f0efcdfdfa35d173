"""Finding jobs, at a cost that does not grow with their number."""

import heapq
from bisect import bisect_right
from datetime import datetime
from typing import Literal, TypeAlias, get_args
from zoneinfo import ZoneInfo

from onbeat.admin import views
from onbeat.admin.directory import declarations_of
from onbeat.admin.insights import GroupRecord, Page, PreviewRecord
from onbeat.admin.listings import Listings
from onbeat.admin.paging import checked_limit, cut, position
from onbeat.admin.records import JobRecord
from onbeat.admin.typed import typed_trigger
from onbeat.engine.catalog import read_controls
from onbeat.model.errors import ConfigError, shown
from onbeat.model.instants import from_epoch
from onbeat.model.options import checked_choice, checked_count
from onbeat.model.records import Job
from onbeat.triggers.schedule import schedule_of
from onbeat.triggers.zones import read_zone

JobState: TypeAlias = Literal["active", "paused", "retired"]
JobKind: TypeAlias = Literal["job", "task", "stored"]

_LONGEST_SEARCH = 200


class JobSearch(Listings):
    def job(self, name: str) -> JobRecord:
        """A former name leads to the job that has it now."""
        return self._described([self._job(name)])[0]

    def find_jobs(
        self,
        *,
        search: str = "",
        group: str | None = None,
        state: JobState | None = None,
        kind: JobKind | None = None,
        after: str | None = None,
        limit: int = 50,
    ) -> Page[JobRecord]:
        """In order of name. Each word of `search` is in the name, group, description or aliases."""
        if not isinstance(search, str) or len(search) > _LONGEST_SEARCH:
            raise ConfigError(
                f"search={shown(search)} is not allowed; give up to {_LONGEST_SEARCH} characters"
            )
        if state is not None:
            checked_choice(state, "state", get_args(JobState))
        if kind is not None:
            checked_choice(kind, "kind", get_args(JobKind))
        most, beyond = checked_limit(limit), position(after)
        entries = self._directory.index(self._store).entries
        for word in search.casefold().split():
            entries = [each for each in entries if word in each.text]
        names = [
            each.name
            for each in entries
            if group in (None, each.group)
            and state in (None, each.state)
            and (each.stored if kind == "stored" else kind in (None, each.kind))
        ]
        start = bisect_right(names, beyond[1]) if beyond else 0
        page, token = cut(names[start : start + most + 1], most, lambda name: (0, name))
        return Page(items=self._described(self._read(page)), next=token, total=len(names))

    def groups(self) -> list[GroupRecord]:
        """In order of name. A paused group is listed even when no job is in it any more."""
        sizes = self._directory.index(self._store).groups
        paused = read_controls(self._store.controls()).groups
        return [
            GroupRecord(name=name, jobs=sizes[name], paused=views.decision(paused.get(name)))
            for name in sorted({*sizes, *paused})
        ]

    def upcoming(self, limit: int = 10) -> list[JobRecord]:
        """The jobs that are due soonest. Among thousands, it goes by a ranking up to 1 min old."""
        most, store, census = checked_limit(limit), self._store, self._census()
        likely = self._directory.likely_next(store, most, census.at)
        if likely is None:
            surveyed = self._directory.survey(store, census)
        else:
            surveyed = self._directory.surveyed(self._read(likely), census)
        timed = (each for each in surveyed if each.following is not None)
        first = heapq.nsmallest(most, timed, key=lambda each: each.following or 0)
        return self._described([each.job for each in first])

    def preview(
        self,
        expression: str,
        *,
        timezone: str | ZoneInfo = "UTC",
        dialect: str | None = None,
        count: int = 5,
    ) -> PreviewRecord:
        """When a cron expression, or an interval such as "every 5m", would fire."""
        checked_count(count, "count", most=100)
        schedule = schedule_of(typed_trigger(expression, dialect), read_zone(timezone).key)
        times, at = list[datetime](), self._store.members().now
        while len(times) < count and (following := schedule.next_after(at)) is not None:
            times.append(from_epoch(at := following, schedule.zone))
        return PreviewRecord(
            schedule=schedule.text, in_words=schedule.words, timezone=schedule.timezone, next=times
        )

    def _read(self, names: list[str]) -> list[Job]:
        """The names are in order, and often neighbours, which one call then finds together."""
        store, found, left = self._store, list[Job](), names
        while left:
            found += (job for job in store.schedules(left[0], "", 1) if not job.key)
            wanted = set(left[1:])
            ahead = store.jobs(left[0], len(wanted)) if wanted else []
            hits = [job for job in ahead if job.name in wanted]
            found += hits
            left = left[bisect_right(left, ahead[-1].name) :] if ahead else []
            if not hits:
                return found + [j for n in left for j in store.schedules(n, "", 1) if not j.key]
        return found

    def _described(self, jobs: list[Job]) -> list[JobRecord]:
        census = self._census()
        return [self._job_record(job, declarations_of(job.name, census), census) for job in jobs]

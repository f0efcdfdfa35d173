"""The doctor's reading of the store. The judgements on it are pure, and live beside this file."""

from collections.abc import Iterator

from onbeat.admin import health
from onbeat.admin.doctor import findings
from onbeat.admin.doctor.of_jobs import of_jobs
from onbeat.admin.doctor.of_locks import of_lock_records, of_lock_tallies
from onbeat.admin.doctor.of_nodes import of_nodes
from onbeat.admin.doctor.of_runs import of_runs
from onbeat.admin.doctor.of_store import of_refused_format, of_store
from onbeat.admin.insights import FindingRecord
from onbeat.admin.overview import Overview
from onbeat.model.errors import FormatTooNew, OnbeatError

_MOST_LOCKS = 10_000


class Doctor(Overview):
    def doctor(self) -> list[FindingRecord]:
        """What is wrong, the errors first. It changes nothing."""
        try:
            return findings.ranked(self._examine())
        except FormatTooNew as error:
            return [of_refused_format(error)]

    def _examine(self) -> Iterator[FindingRecord]:
        store = self._store
        yield from of_store(store.facts())
        survey, totals = self._survey(), self._totals()
        waiting = health.read_waiting(store, store.depths(1), survey.now)
        yield from of_nodes(survey, waiting)
        yield from of_jobs(survey, totals, waiting)
        running = store.running([node.id for node in health.live_nodes(survey)])
        yield from of_runs(running, survey, totals)
        yield from self._examine_locks(survey.now)
        yield from of_lock_tallies(totals, survey.now)

    def _examine_locks(self, now: int) -> Iterator[FindingRecord]:
        try:
            records = self._locks.records(limit=_MOST_LOCKS)
        except OnbeatError as error:
            # They may be on another server, and the rest is still worth knowing.
            yield findings.LOCKS_UNREADABLE.found(None, "The locks cannot be read", str(error))
        else:
            yield from of_lock_records(records, now)

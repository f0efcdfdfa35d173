"""The doctor, which says what is wrong with a cluster, why, and what to do about it.

`examine` reads the store, `checks` judges what was read without any I/O, and `findings` lists the
kinds of finding with their remedies. This package may import the rest of `admin`, except `Admin`.
"""

from collections.abc import Iterator
from heapq import nlargest
from importlib import metadata

from onbeat._core.definitions import decode
from onbeat._core.errors import FormatTooNew, FormatTooOld, OnbeatError
from onbeat._core.operations import HistoryCut
from onbeat._core.records import HISTORY_BUCKET, LAST_CUT_KEY
from onbeat._policy.stats import ClusterStats, Incident
from onbeat._shared.batches import open_batches
from onbeat.admin import health
from onbeat.admin.access import AdminContext
from onbeat.admin.directory import Survey
from onbeat.admin.doctor import checks, findings
from onbeat.admin.records import FindingRecord
from onbeat.stores.protocols import Reader, read_entry

_MOST_LOCKS = 10_000
# The oldest are looked at, and an abandoned batch becomes one of those.
_MOST_BATCHES = 100
# How many sharded jobs have their runs read to see whether they recovered. Each costs a few calls.
_MOST_CONFIRMED = 50


def examine(context: AdminContext) -> list[FindingRecord]:
    """Run every check, and return the findings with the errors first."""
    try:
        return findings.ranked(_run_checks(context))
    except FormatTooNew as error:
        summary = "This release cannot open the store's schema"
        return [findings.SCHEMA_NEWER.found(None, summary, str(error), error=True)]
    except FormatTooOld as error:
        # The rest of the message is the remedy, which a finding has apart.
        cause = str(error).rpartition(";")[0]
        return [findings.SCHEMA_OLDER.found(None, "The store needs upgrading", cause, error=True)]


def _run_checks(context: AdminContext) -> Iterator[FindingRecord]:
    store = context.store
    info = store.server_info()
    yield from checks.check_store(info)
    yield from checks.check_alembic(info, _alembic_version())
    survey = context.survey()
    stats = context.stats()
    yield from checks.check_history(_read_last_cut(store), survey.now)

    ready_times = health.read_ready_times(store, survey.now)
    yield from checks.check_nodes(survey, ready_times)
    crashing = health.read_crashing(store, survey, ready_times)
    failing = _read_failing(context.store, survey, stats)
    yield from checks.check_jobs(survey, stats, ready_times, failing, crashing)

    running = store.running([node.id for node in survey.live_nodes])
    yield from checks.check_runs(running, survey, stats)
    yield from checks.check_batches(open_batches(store, _MOST_BATCHES), survey.now)
    yield from _examine_locks(context, survey.now)
    yield from checks.check_lock_stats(stats, survey.now)


def _alembic_version() -> str | None:
    try:
        return metadata.version("alembic")
    except metadata.PackageNotFoundError:
        return None


def _read_last_cut(store: Reader) -> HistoryCut | None:
    """Read when the store last deleted history early to make room, if it ever has."""
    text = read_entry(store, HISTORY_BUCKET, LAST_CUT_KEY)
    return decode(text, HistoryCut) if text else None


def _read_failing(store: Reader, survey: Survey, stats: ClusterStats) -> dict[str, Incident]:
    """Return the jobs that have not succeeded since a run failed or was lost, with that incident.

    Tasks are left out, because one run's success says nothing about another's.
    """
    failing: dict[str, Incident] = {}
    unconfirmed: list[tuple[str, Incident]] = []
    for job, effective, _, _ in survey.jobs:
        if not (effective and effective.schedule and (job_stats := stats.jobs.get(job.name))):
            continue
        incidents = (each for kind, each in job_stats.incidents.items() if kind != "slow")
        if not (latest := max(incidents, key=lambda each: each.at, default=None)):
            continue
        if latest.at > (job_stats.last_success or 0):
            failing[job.name] = latest
        elif effective.definition.is_split:
            # The later success may be that of another shard, so the runs must confirm it.
            unconfirmed.append((job.name, latest))
    for name, latest in nlargest(_MOST_CONFIRMED, unconfirmed, key=lambda each: each[1].at):
        if not health.has_clean_window(store, name, latest):
            failing[name] = latest
    return failing


def _examine_locks(context: AdminContext, now: int) -> Iterator[FindingRecord]:
    try:
        records = context.locks.records(limit=_MOST_LOCKS)
    except OnbeatError as error:
        # The locks may be on another server, and the rest is still worth knowing.
        yield findings.LOCKS_UNREADABLE.found(None, "The locks cannot be read", str(error))
    else:
        yield from checks.check_lock_records(records, now)

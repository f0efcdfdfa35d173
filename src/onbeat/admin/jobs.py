"""Reading jobs: lists and searches, groups, shards and previews.

The functions without a docstring are described by the methods of `Admin` that call them.
"""

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Literal, TypeAlias, get_args
from zoneinfo import ZoneInfo

from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.placement import PER_NODE, Placement, decode_parameter
from onbeat._core.records import Job
from onbeat._core.time import from_epoch
from onbeat._core.validation import checked_choice, checked_count
from onbeat._jobfiles.tables import stored_declaration
from onbeat._policy.cluster import ClusterView, Member
from onbeat._policy.deploys import StoredJob
from onbeat._policy.disabled_shards import disabled_in_force
from onbeat._policy.effective_definition import effective_definition_of
from onbeat._policy.schedule_state import read_schedule_state
from onbeat._shared.catalog import read_controls
from onbeat._shared.cluster import ShardAssigner
from onbeat.admin import views
from onbeat.admin.access import AdminContext, checked_limit, cut_page, read_page_token
from onbeat.admin.controls import parse_trigger
from onbeat.admin.directory import IndexEntry, JobState, declarations, declarations_of, is_alias
from onbeat.admin.records import GroupRecord, JobRecord, Page, PreviewRecord, ShardRecord
from onbeat.stores.protocols import Reader, all_jobs
from onbeat.triggers.inputs import read_zone
from onbeat.triggers.schedule import schedule_of

JobKind: TypeAlias = Literal["job", "task", "stored"]

_LONGEST_SEARCH = 200
_MOST_PREVIEWED = 100
_DISPLACED = "the stored job of this name is not in force, as a node declares one of its names"


def list_jobs(context: AdminContext) -> list[JobRecord]:
    cluster_view = context.cluster_view()
    declared = declarations(cluster_view)
    return [
        _job_record(context, job, declared[job.name], cluster_view)
        for job in all_jobs(context.store)
        if not is_alias(job)
    ]


def describe_job(context: AdminContext, name: str) -> JobRecord:
    return _job_records(context, [context.get_job(name)])[0]


def find_jobs(
    context: AdminContext,
    search: str,
    group: str | None,
    state: JobState | None,
    kind: JobKind | None,
    after: str | None,
    limit: int,
) -> Page[JobRecord]:
    """Search the index, and read from the store only the jobs that are on the page."""
    if not isinstance(search, str) or len(search) > _LONGEST_SEARCH:
        raise ConfigError(
            f"search={short_repr(search)} is not allowed; give up to {_LONGEST_SEARCH} characters"
        )
    if state is not None:
        checked_choice(state, "state", get_args(JobState))
    if kind is not None:
        checked_choice(kind, "kind", get_args(JobKind))
    limit = checked_limit(limit)
    previous = read_page_token(after)

    entries = context.job_index().entries
    for word in search.casefold().split():
        entries = [entry for entry in entries if word in entry.search_text]
    names = [
        entry.name
        for entry in entries
        if group in (None, entry.group) and state in (None, entry.state) and _is_of(entry, kind)
    ]
    start = bisect_right(names, previous[1]) if previous else 0
    page, token = cut_page(names[start : start + limit + 1], limit, lambda name: (0, name))
    items = _job_records(context, _read_jobs(context.store, page))
    return Page(items=items, next=token, total=len(names))


def _is_of(entry: IndexEntry, kind: JobKind | None) -> bool:
    return entry.is_stored if kind == "stored" else kind in (None, entry.kind)


def upcoming_jobs(context: AdminContext, limit: int) -> list[JobRecord]:
    limit = checked_limit(limit)
    store, directory = context.store, context.directory
    cluster_view = context.cluster_view()
    likely = directory.likely_next(store, limit, cluster_view.at)
    if likely is None:
        surveyed = directory.survey(store, cluster_view)
    else:
        surveyed = directory.survey_jobs(_read_jobs(store, likely), cluster_view)
    scheduled = (each for each in surveyed if each.next_window is not None)
    soonest = heapq.nsmallest(limit, scheduled, key=lambda each: each.next_window or 0)
    return _job_records(context, [each.job for each in soonest])


def _read_jobs(store: Reader, names: list[str]) -> list[Job]:
    """Read the jobs with these sorted names. They are often neighbours, which one call finds."""
    found: list[Job] = []
    while names:
        first, rest = names[0], set(names[1:])
        found += _read_job(store, first)
        neighbours = store.jobs(first, len(rest)) if rest else []
        if not neighbours:
            break
        wanted = [job for job in neighbours if job.name in rest]
        found += wanted
        names = names[bisect_right(names, neighbours[-1].name) :]
        if not wanted:
            # The names are far apart, so it is cheaper to read them one by one.
            return found + [job for name in names for job in _read_job(store, name)]
    return found


def _read_job(store: Reader, name: str) -> list[Job]:
    """Return a list of the one job, which is empty if the job has been deleted."""
    return [job for job in store.schedules(name, "", 1) if not job.key]


def _job_records(context: AdminContext, jobs: list[Job]) -> list[JobRecord]:
    cluster_view = context.cluster_view()
    return [
        _job_record(context, job, declarations_of(job.name, cluster_view), cluster_view)
        for job in jobs
    ]


def _job_record(
    context: AdminContext, job: Job, declared: Counter[str], cluster_view: ClusterView
) -> JobRecord:
    """Describe a job, and add the problems that only the store and the nodes can show."""
    imported = cluster_view.stored.get(job.name)
    has_handler = bool(declared or imported)
    has_orphans = not has_handler and bool(context.store.runs(job.name, "pending", None, 1))
    record = views.job_record(job, declared, has_orphans, cluster_view.controls, cluster_view.at)
    if imported and not record.nodes and (problem := _table_problem(job.name, imported)):
        record.problems[:] = [problem]
    elif (imported or record.nodes) and (obstacle := cluster_view.obstacle(job.name)):
        record.problems.append(obstacle)
    if job.name in cluster_view.displaced:
        record.problems.append(_DISPLACED)
    if record.state != "retired":
        record.problems.extend(_upstream_problems(context, record, cluster_view))
    return record


def _upstream_problems(
    context: AdminContext, job: JobRecord, cluster_view: ClusterView
) -> Iterator[str]:
    for name in job.upstreams:
        state = context.job_index().states.get(cluster_view.controls.new_names.get(name, name))
        if state in (None, "retired"):
            fate = "is retired" if state else "does not exist"
            effect = "only its own schedule starts it" if job.next else "it never runs by itself"
            yield (
                f"it runs after {name!r}, which {fate}, so {effect}; "
                "bring that job back, or change what this one runs after"
            )


def _table_problem(name: str, imported: StoredJob) -> str | None:
    try:
        stored_declaration(name, imported.table)
    except ConfigError as error:
        return f"its stored table cannot be read here: {error}"
    return None


def list_groups(context: AdminContext) -> list[GroupRecord]:
    sizes = context.job_index().group_sizes
    paused = read_controls(context.store.controls()).groups
    return [
        GroupRecord(name=name, jobs=sizes[name], paused=views.decision(paused.get(name)))
        for name in sorted({*sizes, *paused})
    ]


def list_shards(context: AdminContext, name: str) -> list[ShardRecord]:
    job = context.get_job(name)
    cluster_view = context.cluster_view()
    effective = effective_definition_of(job.stored_definition)
    placement = effective.placement
    owners = _shard_owners(context, job, placement, cluster_view)
    if placement.shards == PER_NODE:
        count, disabled = len(owners), set[int]()
    else:
        count, disabled = placement.count, set(disabled_in_force(effective.stored_definition))
    parameters = placement.shards if isinstance(placement.shards, tuple) else ()
    return [
        ShardRecord(
            shard=shard,
            parameter=decode_parameter(parameters[shard] if parameters else None),
            node=owners[shard].node.name if owners else None,
            disabled=shard in disabled,
        )
        for shard in range(count)
    ]


def _shard_owners(
    context: AdminContext, job: Job, placement: Placement, cluster_view: ClusterView
) -> list[Member]:
    """Return the node for each shard of the next window, or nothing if that is not known."""
    if placement.shards == PER_NODE:
        candidates = cluster_view.candidates(job.name, placement)
        return [cluster_view.eligible[index] for index in candidates]
    # Only nodes have the code of a strategy that is a function.
    if not placement.has_owners or placement.strategy == "custom":
        return []
    rotation = read_schedule_state(job.schedule_state).bookmark.rotation + 1
    return ShardAssigner(context.store, save=False).of(job.name, placement, cluster_view, rotation)


def preview_schedule(
    context: AdminContext,
    expression: str,
    timezone: str | ZoneInfo,
    dialect: str | None,
    count: int,
) -> PreviewRecord:
    checked_count(count, "count", most=_MOST_PREVIEWED)
    zone = read_zone(timezone).key
    # UTC is the default, which gives way to a zone that the expression names.
    schedule = schedule_of(
        parse_trigger(expression, dialect, None if zone == "UTC" else zone), zone
    )
    times: list[datetime] = []
    previous = context.now()
    while len(times) < count and (window := schedule.next_after(previous)) is not None:
        times.append(from_epoch(window, schedule.zone))
        previous = window
    return PreviewRecord(
        schedule=schedule.text, in_words=schedule.words, timezone=schedule.timezone, next=times
    )

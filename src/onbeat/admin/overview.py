"""The cluster as a whole: its counts, nodes, queues, activity, locks and audit log.

The functions without a docstring are described by the methods of `Admin` that call them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.operations import QueueSize
from onbeat._core.records import CHANGES_BUCKET, KvEntry
from onbeat._core.time import HOUR, Duration, from_epoch
from onbeat._core.validation import checked_count
from onbeat._policy.cluster import has_lease
from onbeat._policy.queues import parse_queue_name
from onbeat._shared.catalog import read_controls
from onbeat._shared.stats import read_hours
from onbeat.admin import views
from onbeat.admin.access import BATCH, AdminContext, checked_limit, page_token, read_page_token
from onbeat.admin.records import (
    ActivityRecord,
    ChangeRecord,
    Decision,
    NodeRecord,
    Page,
    QueueRecord,
    SummaryRecord,
)
from onbeat.locks import LockRecord

# Counting stops at these.
_QUEUE_CAP = 100_000
_RUNNING_CAP = 1_000_000

_MOST_CHANGES = 100_000
# One page of a search reads no more of the audit log than this.
_MOST_SEARCHED = 5000
_LONGEST_SEARCH = 500


def summarize(context: AdminContext) -> SummaryRecord:
    cluster_view = context.cluster_view()
    states = context.job_index().state_counts
    sizes = context.store.queue_sizes(_QUEUE_CAP)
    return SummaryRecord(
        namespace=context.handle.namespace,
        store=str(context.handle.url),
        now=from_epoch(cluster_view.at),
        jobs=states["active"] + states["paused"],
        paused_jobs=states["paused"],
        paused=views.decision(cluster_view.controls.everything),
        nodes=sum(has_lease(node, cluster_view.at) for node in cluster_view.members.nodes),
        running=count_running(context),
        ready=sum(size.ready for size in sizes),
        pending=sum(size.pending for size in sizes),
        capped=any(size.pending >= _QUEUE_CAP for size in sizes),
    )


def count_running(context: AdminContext) -> int:
    """Count the runs that are in progress on all nodes."""
    return context.store.count(None, "running", _RUNNING_CAP)


def list_nodes(context: AdminContext, ended: bool) -> list[NodeRecord]:
    members = context.store.members()
    controls = read_controls(context.store.controls())
    alive = [node.id for node in members.nodes if node.state == "alive"]
    running = Counter(run.node for run in context.store.running(alive))
    return [
        views.node_record(node, running[node.id], controls, members.now)
        for node in sorted(members.nodes, key=lambda node: node.started)
        if ended or node.state == "alive"
    ]


def list_drained(context: AdminContext) -> dict[str, Decision]:
    standby = read_controls(context.store.controls()).standby
    return {
        name: Decision(by=audit.by, at=from_epoch(audit.at))
        for name, audit in sorted(standby.items())
    }


def list_queues(context: AdminContext) -> list[QueueRecord]:
    return queue_records(read_queue_sizes(context), context.now())


def read_queue_sizes(context: AdminContext) -> list[QueueSize]:
    return context.store.queue_sizes(_QUEUE_CAP)


def queue_records(queue_sizes: list[QueueSize], now: int) -> list[QueueRecord]:
    """Add up the store's queues by task. Those of windows are added up under None."""
    by_task: defaultdict[str | None, list[QueueSize]] = defaultdict(list)
    for size in queue_sizes:
        queue = parse_queue_name(size.queue)
        task = queue.job if queue and queue.kind == "task" else None
        by_task[task].append(size)
    return [
        QueueRecord(
            job=task,
            ready=sum(size.ready for size in sizes),
            pending=sum(size.pending for size in sizes),
            capped=any(size.pending >= _QUEUE_CAP for size in sizes),
            age=max(now - min(size.first for size in sizes), 0) / 1000,
        )
        for task, sizes in sorted(by_task.items(), key=lambda item: item[0] or "")
    ]


def read_activity(context: AdminContext, span: Duration) -> ActivityRecord:
    millis = views.checked_span(span)
    now = context.now()
    first_hour = views.first_minute(millis, now) // 60
    hours = read_hours(context.store, first_hour, now // HOUR - first_hour + 1)
    activity = views.activity_record(hours, millis, now)
    names = {name for name, _ in (*activity.slowest, *activity.failing)}
    return replace(activity, deleted=sorted(missing_jobs(context, names)))


def missing_jobs(context: AdminContext, names: Iterable[str]) -> set[str]:
    """Return those of these names that no job has, or had before it was renamed."""
    store = context.store
    return {name for name in set(names) if all(job.key for job in store.schedules(name, "", 1))}


def find_locks(context: AdminContext, prefix: str, held_only: bool, limit: int) -> Page[LockRecord]:
    limit = checked_limit(limit)
    found = context.locks.records(prefix=prefix, held_only=held_only, limit=limit + 1)
    # A store may remember who held a free lock last.
    items = [each if each.held else replace(each, holder=None) for each in found[:limit]]
    return Page(items=items, total=len(items), capped=len(found) > limit)


def force_open(context: AdminContext, name: str, lease: str | None) -> bool:
    audit = context.audit_stamp()
    if ended := context.locks._force_holder_out(name, lease):
        context.log_change(audit, "force open", name, ended.holder and f"held by {ended.holder}")
    return ended is not None


def list_changes(context: AdminContext, search: str, limit: int) -> list[ChangeRecord]:
    checked_count(limit, "limit", most=_MOST_CHANGES)
    words = _checked_words(search)
    changes = map(views.change_record, _entries_after(context, ""))
    return list(islice((each for each in changes if _has_words(each, words)), limit))


def find_changes(
    context: AdminContext,
    search: str,
    after: str | None,
    limit: int,
    as_shown: Callable[[ChangeRecord], ChangeRecord] = lambda change: change,
) -> Page[ChangeRecord]:
    """Return a page of changes. The search sees only what `as_shown` leaves of each."""
    limit, words = checked_limit(limit), _checked_words(search)
    _, last_key = read_page_token(after) or (0, "")
    items: list[ChangeRecord] = []
    for read, entry in enumerate(_entries_after(context, last_key)):
        change = as_shown(views.change_record(entry))
        is_match = _has_words(change, words)
        if read == _MOST_SEARCHED or (is_match and len(items) == limit):
            return Page(items=items, next=page_token((0, last_key)))
        if is_match:
            items.append(change)
        last_key = entry.key
    return Page(items=items)


def _entries_after(context: AdminContext, last_key: str) -> Iterator[KvEntry]:
    """Read the audit log from beyond this key to its oldest entry."""
    while True:
        entries = context.store.kv_entries(CHANGES_BUCKET, last_key, BATCH)
        yield from (entry for entry in entries if entry.key != last_key)
        if len(entries) < BATCH:
            return
        last_key = entries[-1].key


def _checked_words(search: str) -> list[str]:
    if not isinstance(search, str) or len(search) > _LONGEST_SEARCH:
        raise ConfigError(
            f"search={short_repr(search)} is not allowed; give up to {_LONGEST_SEARCH} characters"
        )
    return search.casefold().split()


def _has_words(change: ChangeRecord, words: list[str]) -> bool:
    fields = (change.by, change.action, change.target, change.detail, change.key)
    text = " ".join(filter(None, fields)).casefold()
    return all(word in text for word in words)

"""The cluster as a whole: its counts, nodes, queues, activity, locks and audit log.

The functions without a docstring are described by the methods of `Admin` that call them.
"""

from collections import Counter, defaultdict

from onbeat._core.operations import QueueSize
from onbeat._core.records import CHANGES_BUCKET
from onbeat._core.time import HOUR, Duration, from_epoch
from onbeat._core.validation import checked_count
from onbeat._policy.cluster import has_lease
from onbeat._policy.queues import parse_queue_name
from onbeat._shared.catalog import read_controls
from onbeat._shared.stats import read_hours
from onbeat.admin import views
from onbeat.admin.access import AdminContext, checked_limit, cut_page, read_page_token
from onbeat.admin.records import (
    ActivityRecord,
    ChangeRecord,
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
    return views.activity_record(hours, millis, now)


def find_locks(context: AdminContext, prefix: str, held_only: bool, limit: int) -> Page[LockRecord]:
    limit = checked_limit(limit)
    found = context.locks.records(prefix=prefix, held_only=held_only, limit=limit + 1)
    items = found[:limit]
    return Page(items=items, total=len(items), capped=len(found) > limit)


def force_open(context: AdminContext, name: str) -> bool:
    audit = context.audit_stamp()
    if opened := context.locks.force_open(name):
        context.log_change(audit, "force open", name)
    return opened


def list_changes(context: AdminContext, limit: int) -> list[ChangeRecord]:
    store = context.store
    entries = store.kv_entries(
        CHANGES_BUCKET, "", checked_count(limit, "limit", most=_MOST_CHANGES)
    )
    return [views.change_record(entry) for entry in entries]


def find_changes(context: AdminContext, after: str | None, limit: int) -> Page[ChangeRecord]:
    limit = checked_limit(limit)
    _, last_key = read_page_token(after) or (0, "")
    # Two more than fit: the last of the page before, and one that shows whether a page follows.
    entries = context.store.kv_entries(CHANGES_BUCKET, last_key, limit + 2)
    entries = [entry for entry in entries if entry.key != last_key]
    page, token = cut_page(entries, limit, lambda entry: (0, entry.key))
    return Page(items=[views.change_record(entry) for entry in page], next=token)

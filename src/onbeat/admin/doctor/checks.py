"""The doctor's checks of the store, the nodes, the jobs, the runs and the locks.

Each is a pure function from what was read to findings.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from onbeat._core.definitions import Definition, decode
from onbeat._core.errors import pluralize
from onbeat._core.operations import HistoryCut, ServerInfo, VacuumBlocker
from onbeat._core.records import Node, NodeDetails, Run, node_name
from onbeat._core.time import DAY, HOUR, MINUTE, SECOND, format_millis, from_epoch, to_epoch
from onbeat._policy.cluster import has_lease
from onbeat._policy.effective_definition import EffectiveDefinition, after_text
from onbeat._policy.stats import BOUNDS, OTHER_LOCKS, ClusterStats, Histogram, Incident
from onbeat._shared.batches import StoredBatch
from onbeat.admin import health
from onbeat.admin.directory import Survey, SurveyedJob
from onbeat.admin.doctor import findings
from onbeat.admin.health import ReadyTimes, format_span
from onbeat.admin.records import FindingRecord
from onbeat.admin.views import differing_nodes
from onbeat.locks import LockRecord
from onbeat.stores.protocols import FORMAT

_HARM = "so windows can run twice and acknowledged tasks can vanish"
# The values with which each commit is flushed.
_FLUSHED = {
    "fsync": ("on",),
    "innodb_flush_log_at_trx_commit": ("1", "3"),
    "sync_binlog": ("1",),
}
# For how long an early deletion of history is reported.
_CUT_REPORTED_FOR = 24 * HOUR
# A healthy store has at least this many dead rows before a node vacuums, so fewer do no harm.
_MANY_DEAD_ROWS = 10_000
_VACUUM_BLOCKERS = {
    "transaction": (findings.VACUUM_BLOCKED, "the transaction of process {}"),
    "prepared": (findings.VACUUM_BLOCKED_BY_PREPARED, "the prepared transaction {!r}"),
    "slot": (findings.VACUUM_BLOCKED_BY_SLOT, "the replication slot {!r}"),
    "standby": (findings.VACUUM_BLOCKED_BY_STANDBY, "the standby that process {} serves"),
}
_ALEMBIC_WITH_PLUGINS = (1, 18)

_SKEW_WARNING = 5 * SECOND
_SKEW_ERROR = MINUTE

_WHY_OVERDUE = {
    "unfired": "no node's planner is getting to it",
    "unstarted": "every worker that could take it is busy, or its nodes claim nothing",
    "no success": "its runs fail, are skipped or do not start",
}

# How long a handler may take to notice its timeout.
_TIME_TO_STOP = 10 * SECOND
# A run of a job that states no limit seems hung after this long, and this many times the usual.
_HUNG_AFTER = 15 * MINUTE
_HUNG_FACTOR = 10
_FIRST_RUN_HUNG_AFTER = 6 * HOUR

# More than clocks usually drift, and less than any two zones differ.
_LOCK_CLOCK_TOLERANCE = 5 * MINUTE
# A lock has only one holder after this many acquisitions in a row, and as many skips by others.
_ONE_HOLDER_AFTER = 20


# The store


def check_store(info: ServerInfo) -> Iterator[FindingRecord]:
    """Check the store's format, the server's settings that can lose data, and its dead rows."""
    if info.format > FORMAT:
        yield findings.SCHEMA_NEWER.found(
            None,
            f"The store is in format {info.format}, and this release knows format {FORMAT}",
            "a newer release has upgraded it; this one still works, without what is new",
        )
    yield from _check_eviction(info)
    yield from _check_persistence(info.settings)
    yield from _check_replication(info.settings)
    yield from _check_vacuum(info.vacuum_blocker)
    # SQL_ASCII converts nothing, so it keeps UTF-8 as it comes.
    if (encoding := info.settings.get("server_encoding", "UTF8")) not in ("UTF8", "SQL_ASCII"):
        yield findings.NARROW_ENCODING.found(
            None,
            "The database cannot hold every character",
            f"its encoding is {encoding}, so a write with any other character fails",
        )
    for name, value in info.settings.items():
        if name in _FLUSHED and value not in _FLUSHED[name]:
            yield findings.COMMITS_UNFLUSHED.found(
                None,
                f"{info.server} does not flush each commit",
                f"{name} is {value}; a crash loses the last commits, {_HARM}",
            )


def check_alembic(info: ServerInfo, installed: str | None) -> Iterator[FindingRecord]:
    """Check that an Alembic of the `installed` version would leave the store's tables alone."""
    if not (info.has_alembic and installed):
        return
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < _ALEMBIC_WITH_PLUGINS:
        yield findings.ALEMBIC_DROPS.found(
            None,
            "Alembic's autogenerate may drop onbeat's tables",
            f"Alembic shares their schema, and release {installed} cannot load onbeat's plugin",
        )


def _check_eviction(info: ServerInfo) -> Iterator[FindingRecord]:
    settings = info.settings
    policy = settings.get("maxmemory-policy")
    # Unless the URL accepts the risk, onbeat refuses such a server.
    refused = "accept_loss" not in settings
    if policy is None and info.server.startswith(("Redis", "Valkey")):
        cause = "the account may not run INFO, or the server leaves the policy out of it"
        summary = "Redis does not say whether it evicts keys"
        yield findings.REDIS_EVICTS.found(None, summary, cause, error=refused)
    if policy in (None, "noeviction") or settings.get("maxmemory") == "0":
        return
    # The volatile policies take only keys that expire, and of ours only locks do.
    takes_all = not str(policy).startswith("volatile")
    harm = f"any key can go, {_HARM}" if takes_all else "a held lock can go, and be taken twice"
    yield findings.REDIS_EVICTS.found(
        None,
        "Redis evicts keys when it is full",
        f"maxmemory-policy is {policy}: {harm}",
        error=refused,
    )


def _check_persistence(settings: Mapping[str, str]) -> Iterator[FindingRecord]:
    kind = findings.REDIS_FORGETS
    refused = "accept_loss" not in settings and settings.get("wait_replicas", "0") == "0"
    if settings.get("appendonly") == "no" and settings.get("save") == "":
        cause = f"appendonly is no and save is empty; a restart loses everything, {_HARM}"
        yield kind.found(None, "Redis does not persist its data", cause, error=refused)
    elif settings.get("appendonly") == "no":
        cause = f"appendonly is no; a crash loses all since the last snapshot, {_HARM}"
        yield kind.found(None, "Redis does not persist each write", cause, error=refused)
    elif settings.get("appendfsync") == "no":
        cause = f"appendfsync is no; a power cut loses about 30 s of writes, {_HARM}"
        yield kind.found(None, "Redis does not flush what it persists", cause)
    elif settings.get("no-appendfsync-on-rewrite") == "yes":
        cause = f"no-appendfsync-on-rewrite is yes; a power cut can lose about 30 s, {_HARM}"
        summary = "Redis does not flush while it rewrites its files"
        yield findings.COMMITS_UNFLUSHED.found(None, summary, cause)


def _check_replication(settings: Mapping[str, str]) -> Iterator[FindingRecord]:
    wanted, connected = settings.get("wait_replicas"), settings.get("connected_slaves")
    if wanted and connected and int(connected) < int(wanted):
        yield findings.FEW_REPLICAS.found(
            None,
            "Redis has too few replicas",
            f"wait_replicas is {wanted} and {connected} are connected, so every write fails",
            error=True,
        )
    for name, unset in (("wait_replicas", "0"), ("synchronous_standby_names", "")):
        if settings.get(name) == unset:
            yield findings.FAILOVER_LOSES.found(
                None,
                "Writes do not wait for a replica",
                f"{name} is not set; a failover loses the last writes, {_HARM}",
            )


def _check_vacuum(blocker: VacuumBlocker | None) -> Iterator[FindingRecord]:
    if not blocker or blocker.dead_rows < _MANY_DEAD_ROWS:
        return
    kind, template = _VACUUM_BLOCKERS[blocker.kind]
    holder = template.format(blocker.name)
    if blocker.application:
        holder += f" ({blocker.application})"
    if blocker.database:
        holder += f" in database {blocker.database!r}"
    if blocker.open_for is not None:
        holder += f", open for {format_span(blocker.open_for)},"
    yield kind.found(
        None,
        "PostgreSQL cannot vacuum onbeat's tables",
        f"{holder} keeps dead rows from being removed; there are about {blocker.dead_rows:,}, "
        "and the tables grow and get slower while it lasts",
    )


def check_history(cut: HistoryCut | None, now: int) -> Iterator[FindingRecord]:
    """Report that the store has lately deleted history early, to make room for live work."""
    if cut and now - cut.at < _CUT_REPORTED_FOR:
        limit = f" of {cut.memory / 2**20:,.0f} MiB" if cut.memory else ""
        at = from_epoch(cut.at).isoformat(timespec="seconds")
        yield findings.HISTORY_GIVES_WAY.found(
            None,
            "The history is giving way to live work",
            f"Redis was near its maxmemory{limit}, so {pluralize(cut.runs, 'finished run')} "
            f"went early at {at}, and their results cannot be fetched",
        )


# Nodes


def check_nodes(survey: Survey, ready_times: ReadyTimes) -> Iterator[FindingRecord]:
    """Check that nodes are running, are working, and have the right time."""
    if not survey.live_nodes:
        yield _no_nodes(survey, ready_times)
    if pause := survey.cluster_view.controls.everything:
        cause = f"{pause.by} paused it {format_span(survey.now - pause.at)} ago"
        yield findings.ALL_PAUSED.found(None, "Everything is paused", cause)
    for node in sorted(survey.nodes, key=lambda node: node.id):
        if has_lease(node, survey.now):
            yield from _check_live_node(node)
        elif node.state == "alive":
            name = node_name(node.id)
            yield findings.NODE_SILENT.found(
                name,
                f"Node {name} has been silent for {format_span(survey.now - node.seen)}",
                "it has crashed, is frozen, or cannot reach the store",
            )
    for member in survey.cluster_view.unrequired():
        yield findings.NODE_UNREQUIRED.found(
            member.node.name,
            f"Node {member.node.name} runs nothing",
            "it is exclusive, and none of its jobs requires its labels or its name",
        )


def _no_nodes(survey: Survey, ready_times: ReadyTimes) -> FindingRecord:
    if seen := [node.seen for node in survey.nodes]:
        cause = f"the last one was seen {format_span(survey.now - max(seen))} ago"
    else:
        cause = "none has joined this namespace" + (" lately" if survey.jobs else "")
    has_work = bool(ready_times) or any(each.next_window is not None for each in survey.jobs)
    return findings.NO_NODES.found(None, "No node is running", cause, error=has_work)


def _check_live_node(node: Node) -> Iterator[FindingRecord]:
    name = node_name(node.id)
    if stalled := decode(node.details, NodeDetails).stalled:
        yield findings.NODE_STALLED.found(
            name,
            f"Node {name} is alive, but not working",
            f"it renews its lease, but makes no progress in its {', '.join(stalled)}",
            error=True,
        )
    if (skew := abs(node.skew)) >= _SKEW_WARNING:
        way = "ahead of" if node.skew > 0 else "behind"
        yield findings.CLOCK_SKEW.found(
            name,
            f"The clock of node {name} is {format_span(skew + SECOND // 2)} {way} the store's",
            "one of the two clocks is wrong; jobs follow the store's, "
            "but handlers, logs and locks with clock='client' follow the node's",
            error=skew >= _SKEW_ERROR,
        )


# Jobs


def check_jobs(
    survey: Survey,
    stats: ClusterStats,
    ready_times: ReadyTimes,
    failing: Mapping[str, Incident],
    crashing: Mapping[str, str],
) -> Iterator[FindingRecord]:
    """Check every job.

    A job that crashes or has no node is not also called overdue or backlogged, because that would
    hide the cause.
    """
    explained = set(crashing)
    for job, cause in crashing.items():
        summary = f"Job {job} seems to kill its nodes, and is held back"
        yield findings.JOB_CRASHING.found(job, summary, cause, error=True)
    for orphan in health.unserved(survey, ready_times):
        explained.add(orphan.job)
        summary = f"Job {orphan.job} has no node to run it"
        yield findings.JOB_ORPHANED.found(
            orphan.job, summary, orphan.cause, error=not orphan.is_transient
        )
    has_nodes = bool(survey.live_nodes)
    for late in health.overdue(survey, stats, ready_times):
        if late.job not in explained:
            explained.add(late.job)
            cause = _WHY_OVERDUE[late.kind] if has_nodes else "no node is running"
            summary = f"Job {late.job} is overdue: it {late.text}"
            yield findings.JOB_OVERDUE.found(late.job, summary, cause, error=True)
    yield from _check_upstreams(survey)
    for each in survey.jobs:
        name, effective = each.job.name, each.effective
        if not effective:
            cause = "its stored definition is damaged, or is from a newer release"
            summary = f"Job {name} cannot be read"
            yield findings.JOB_UNREADABLE.found(name, summary, cause, error=True)
        elif not effective.stored_definition.retired:
            yield from _check_definition(each, effective, survey)
            if name not in explained and not health.is_paused(effective):
                yield from _check_progress(name, effective, failing, ready_times, survey.now)


def check_batches(batches: Sequence[StoredBatch], now: int) -> Iterator[FindingRecord]:
    """Report each batch whose producer has stopped before its last call."""
    for batch in batches:
        if batch.state_at(now) == "abandoned":
            yield findings.BATCH_ABANDONED.found(
                batch.id,
                f"Batch {batch.id} will never end",
                f"its producer stopped after {pluralize(batch.total, 'call')}, "
                f"{format_span(max(now - batch.changed, 0))} ago",
                error=True,
            )


def _check_upstreams(survey: Survey) -> Iterator[FindingRecord]:
    """Report each job that runs after one which is retired, or was never declared."""
    present = {
        each.job.name: each.effective
        for each in survey.jobs
        if not (each.effective and each.effective.stored_definition.retired)
    }
    new_names = survey.cluster_view.controls.new_names
    for name, effective in present.items():
        upstreams = effective.definition.upstreams if effective else ()
        if gone := [each for each in upstreams if new_names.get(each, each) not in present]:
            summary = f"Job {name} waits for a job that is gone"
            cause = f"it runs {after_text(gone)}, which no node declares"
            yield findings.UPSTREAM_GONE.found(name, summary, cause, error=True)


def _check_definition(
    surveyed: SurveyedJob, effective: EffectiveDefinition, survey: Survey
) -> Iterator[FindingRecord]:
    """Check that the nodes agree about the job, and that its cursor is not ahead."""
    name, declared = surveyed.job.name, surveyed.declared
    if others := differing_nodes(declared, effective):
        in_force_for = format_span(survey.now - effective.stored_definition.adopted)
        yield findings.DEFINITIONS_CONFLICT.found(
            name,
            f"The nodes disagree about job {name}",
            f"{others:,} of {declared.total():,} declare another definition than the one in force "
            f"for the last {in_force_for}",
        )
    elif name in survey.cluster_view.displaced:
        yield findings.DEFINITIONS_CONFLICT.found(
            name,
            f"Job {name} is both stored and declared",
            "the nodes' definition wins, so the stored one does nothing; `onbeat remove` drops it",
        )
    if effective.schedule and (ahead := surveyed.job.cursor - survey.now) > MINUTE:
        yield findings.CURSOR_AHEAD.found(
            name,
            f"Job {name} will not fire for {format_span(ahead)}",
            "the store's clock was once ahead, and a job never goes back over its windows",
            error=True,
        )


def _check_progress(
    name: str,
    effective: EffectiveDefinition,
    failing: Mapping[str, Incident],
    ready_times: ReadyTimes,
    now: int,
) -> Iterator[FindingRecord]:
    """Check that the job has no backlog, and has succeeded since it last failed."""
    if (waited := now - ready_times.get(name, now)) > health.LONG_WAIT:
        summary = f"Job {name} has a backlog: a ready run has waited {format_span(waited)}"
        cause = "its runs come faster than they are done"
        limits = effective.limits.as_text()
        if most := effective.limits.concurrency or effective.definition.most_running:
            cause += f", and only {most:,} may run at once"
        cause += "".join(f"; its {key} is {limits[key]}" for key in limits if key != "concurrency")
        if paused := len(effective.stored_definition.controls.paused_partitions):
            cause += f"; it has {pluralize(paused, 'paused partition')}"
        yield findings.BACKLOG.found(name, summary, cause)
    if incident := failing.get(name):
        # Not its reason, which is the application's text, as findings go into bug reports.
        cause = f"run {incident.run} failed or was lost {format_span(now - incident.at)} ago"
        yield findings.JOB_FAILING.found(
            name, f"Job {name} has not succeeded since it failed", cause
        )


# Runs


def check_runs(
    running: Sequence[Run], survey: Survey, stats: ClusterStats
) -> Iterator[FindingRecord]:
    """Find the running runs that seem hung."""
    definitions = {
        each.job.name: each.effective.definition for each in survey.jobs if each.effective
    }
    new_names = survey.cluster_view.controls.new_names
    for run in sorted(running, key=lambda run: (run.started or 0, run.id)):
        job = new_names.get(run.job, run.job)
        if not (definition := definitions.get(job)):
            continue
        took = survey.now - (run.started or survey.now)
        past = stats.jobs[job].duration if job in stats.jobs else Histogram()
        if verdict := _why_hung(took, definition, past):
            node = node_name(run.node or "")
            summary = f"A run of {job} seems hung, after {format_span(took)} on {node}"
            cause, is_certain = verdict
            yield findings.RUN_HUNG.found(run.id, summary, cause, error=is_certain)


def _why_hung(took: int, definition: Definition, past: Histogram) -> tuple[str, bool] | None:
    """Return why a run that has lasted this long seems hung, and whether that is certain."""
    timeout, warn_after = definition.timeout, definition.warn_after
    if timeout and took > timeout + _TIME_TO_STOP:
        return f"it timed out after {format_millis(timeout)}, but its code has not stopped", True
    if warn_after and took > warn_after:
        return f"its warn_after is {format_millis(warn_after)}", False
    if timeout or warn_after or definition.continuous:
        return None
    if not (count := sum(past.counts)):
        return ("no run of it has ever ended", False) if took > _FIRST_RUN_HUNG_AFTER else None
    usual = past.total // count
    # The last bucket has no bound, so a run that is in it lasted at least the one before.
    buckets = zip([*BOUNDS, BOUNDS[-1]], past.counts, strict=True)
    longest = max(bound for bound, runs in buckets if runs)
    if took > max(_HUNG_AFTER, usual * _HUNG_FACTOR, longest):
        return f"its runs usually take {format_span(usual)}", False
    return None


# Locks


def check_lock_records(held: Sequence[LockRecord], now: int) -> Iterator[FindingRecord]:
    """Find held locks that are stuck or are in the wrong zone, Java's too."""
    for record in held:
        name = record.name
        stuck = f"Lock {name} seems stuck"
        taken = to_epoch(record.locked_at, "locked_at") if record.locked_at else now
        by = f"{record.holder} took it" if record.holder else "it was taken"
        if not record.lock_until:
            cause = f"{by} with no readable deadline, so it never opens by itself"
            yield findings.LOCK_STUCK.found(name, stuck, cause, error=True)
        elif taken > now + _LOCK_CLOCK_TOLERANCE:
            lead = format_span(round((taken - now) / MINUTE) * MINUTE)
            yield findings.LOCK_ZONE.found(
                name,
                f"The deadline of lock {name} suggests a time-zone mismatch",
                f"{by} {lead} in the future, so its clients disagree about the zone or the time; "
                "some are shut out, and two can hold it together",
                error=True,
            )
        elif (left := to_epoch(record.lock_until, "lock_until") - now) > DAY:
            yield findings.LOCK_STUCK.found(name, stuck, f"{by} for {format_span(left)} more")
        elif now - taken > DAY:
            yield findings.LOCK_STUCK.found(name, stuck, f"{by} {format_span(now - taken)} ago")


def check_lock_stats(stats: ClusterStats, now: int) -> Iterator[FindingRecord]:
    """Find the locks that, by the nodes' counts, no node gets or only one does."""
    skipped = dict(health.always_skipped(stats, now))
    for name, lock in skipped.items():
        lasted = format_span(now - (lock.starved_since or now))
        cause = f"no node has got it in {lock.starved:,} tries over {lasted}"
        cause += f"; {lock.holder} held it last" if lock.holder else ""
        yield findings.LOCK_SKIPPED.found(name, f"Lock {name} is always skipped", cause)
    for name, lock in sorted(stats.locks.items()):
        if name == OTHER_LOCKS or name in skipped:
            continue
        is_current = now - (lock.last_acquired or 0) <= DAY
        if is_current and min(lock.streak, lock.rivals) >= _ONE_HOLDER_AFTER:
            yield findings.LOCK_ONE_HOLDER.found(
                name,
                f"Lock {name} is always held by {lock.taker}",
                f"it took the lock the last {lock.streak:,} times, while others were skipped "
                f"{lock.rivals:,} times; usually its clock is ahead",
            )

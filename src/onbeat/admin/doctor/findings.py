"""Every kind of finding, with its remedy. The docstring of `FindingRecord` lists them too."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec.structs import replace

from onbeat.admin.records import FindingRecord

_MOST_ALIKE = 10


class FindingKind(NamedTuple):
    """What all findings with one code have in common."""

    code: str
    about: Literal["store", "cluster", "job", "node", "lock", "run", "batch"]
    remedy: str

    def found(
        self, subject: str | None, summary: str, cause: str, *, error: bool = False
    ) -> FindingRecord:
        """Return a finding of this kind, which is a warning unless `error` is set."""
        return FindingRecord(
            code=self.code,
            severity="error" if error else "warning",
            about=self.about,
            subject=subject,
            summary=summary,
            cause=cause,
            remedy=self.remedy,
        )


STORE_AWAY = FindingKind("store-away", "store", "check the URL, the server and the network to it")
SCHEMA_NEWER = FindingKind("schema-newer", "store", "upgrade onbeat here, and on any older node")
SCHEMA_OLDER = FindingKind(
    "schema-older",
    "store",
    "stop the older release's nodes, and then run `onbeat migrate` or start a node of this one",
)
REDIS_EVICTS = FindingKind(
    "redis-evicts", "store", "set maxmemory-policy to noeviction, or give onbeat its own Redis"
)
REDIS_FORGETS = FindingKind(
    "redis-forgets", "store", "set appendonly to yes, and appendfsync to everysec or always"
)
COMMITS_UNFLUSHED = FindingKind(
    "commits-unflushed",
    "store",
    "have the server flush each commit, unless the work may be repeated",
)
NARROW_ENCODING = FindingKind(
    "narrow-encoding", "store", "keep the store in a database encoded in UTF8"
)
ALEMBIC_DROPS = FindingKind(
    "alembic-drops",
    "store",
    "upgrade Alembic to 1.18 or later, or pass include_object from onbeat.integrations.alembic "
    "to context.configure in env.py",
)
FAILOVER_LOSES = FindingKind(
    "failover-loses",
    "store",
    "add wait_replicas=1 to a Redis URL, or set synchronous_standby_names on PostgreSQL",
)
HISTORY_GIVES_WAY = FindingKind(
    "history-gives-way", "store", "raise maxmemory, return smaller results, or shorten `history`"
)
FEW_REPLICAS = FindingKind(
    "few-replicas", "store", "bring the replicas back, or lower wait_replicas"
)
VACUUM_BLOCKED = FindingKind(
    "vacuum-blocked",
    "store",
    "let it finish, or end it with pg_terminate_backend; idle_in_transaction_session_timeout ends "
    "forgotten transactions, and long reads can go to a standby without hot_standby_feedback",
)
VACUUM_BLOCKED_BY_PREPARED = VACUUM_BLOCKED._replace(
    remedy="have its transaction manager finish it, "
    "or run COMMIT PREPARED or ROLLBACK PREPARED in its database"
)
VACUUM_BLOCKED_BY_STANDBY = VACUUM_BLOCKED._replace(
    remedy="end the long transaction on that standby, or turn off its hot_standby_feedback"
)
VACUUM_BLOCKED_BY_SLOT = VACUUM_BLOCKED._replace(
    remedy="have the slot's standby catch up, and end any long transaction there; "
    "if it is gone for good, drop the slot with pg_drop_replication_slot"
)
NO_NODES = FindingKind(
    "no-nodes", "cluster", "start one with `onbeat run`, and check its store and its namespace"
)
ALL_PAUSED = FindingKind("all-paused", "cluster", "`onbeat resume --all` lifts the pause")
CLOCK_SKEW = FindingKind("clock-skew", "node", "run NTP on the node's host and on the store's")
NODE_STALLED = FindingKind(
    "node-stalled", "node", "read its log and restart it; /healthz as a liveness probe does that"
)
NODE_UNREQUIRED = FindingKind(
    "node-unrequired", "node", "give a job `require`, correct the node's labels, or stop the node"
)
NODE_SILENT = FindingKind(
    "node-silent", "node", "check its process and its log; another node will take its runs"
)
JOB_OVERDUE = FindingKind(
    "job-overdue",
    "job",
    "mend any finding about nodes first; then see its last runs with `onbeat runs --job`",
)
JOB_ORPHANED = FindingKind(
    "job-orphaned",
    "job",
    "start or undrain a node that can run it; if it was renamed, list its old name in `aliases`; "
    "if it is gone for good, `onbeat delete --force` drops its pending runs once it is retired",
)
UPSTREAM_GONE = FindingKind(
    "upstream-gone",
    "job",
    "correct its `after`; if the upstream was renamed, list the old name in that job's `aliases`",
)
BATCH_ABANDONED = FindingKind(
    "batch-abandoned",
    "batch",
    "make it again with the same key and calls, or give it up with `onbeat cancel-batch`",
)
JOB_FAILING = FindingKind(
    "job-failing", "job", "`onbeat runs --tracebacks --job` shows why; `onbeat retry` runs it again"
)
JOB_CRASHING = FindingKind(
    "job-crashing",
    "job",
    "the nodes' logs show how they died; mend the handler, or give it isolate=True so that a crash "
    "fails only its run; `onbeat pause` stops the tries meanwhile",
)
JOB_UNREADABLE = FindingKind(
    "job-unreadable", "job", "upgrade onbeat here, or deploy the job again"
)
CURSOR_AHEAD = FindingKind(
    "cursor-ahead", "job", "correct the store's clock, then run `onbeat reset-cursor`"
)
DEFINITIONS_CONFLICT = FindingKind(
    "definitions-conflict",
    "job",
    "finish the deploy; if two applications share this namespace, give each its own",
)
BACKLOG = FindingKind(
    "backlog", "job", "add nodes or workers, raise its `concurrency`, or make its handler faster"
)
RUN_HUNG = FindingKind(
    "run-hung",
    "run",
    "`onbeat cancel` tells it to stop, and a restart of its node ends it; "
    "give the job a `timeout`, with isolate=True if its code never looks for a stop",
)
LOCKS_UNREADABLE = FindingKind(
    "locks-unreadable", "lock", "give the doctor the same lock options as the application"
)
LOCK_STUCK = FindingKind(
    "lock-stuck", "lock", "make sure that its holder has stopped, then `onbeat locks --force-open`"
)
LOCK_ZONE = FindingKind(
    "lock-time-zone",
    "lock",
    "give all of its clients the same clock, storage_timezone and, on MySQL, connection_timezone; "
    "then `onbeat locks --force-open`",
)
LOCK_SKIPPED = FindingKind(
    "lock-always-skipped",
    "lock",
    "if no other application does the work, see its holder in `onbeat locks`, "
    "and keep at_least below the job's interval",
)
LOCK_ONE_HOLDER = FindingKind(
    "lock-one-holder",
    "lock",
    "check that host's clock; to spread the work over nodes, make it a job",
)


def ranked(findings: Iterable[FindingRecord]) -> list[FindingRecord]:
    """Group findings by kind, with the errors first.

    One outage can touch every job, so a long group is cut short.
    """
    alike: defaultdict[tuple[str, str], list[FindingRecord]] = defaultdict(list)
    for finding in findings:
        alike[finding.severity, finding.code].append(finding)
    groups = sorted(alike.values(), key=lambda group: group[0].severity != "error")
    return [finding for group in groups for finding in _shortened(group)]


def _shortened(group: list[FindingRecord]) -> list[FindingRecord]:
    if len(group) <= _MOST_ALIKE:
        return group
    *kept, last = group[:_MOST_ALIKE]
    summary = f"{last.summary}, and {len(group) - _MOST_ALIKE:,} more are like it"
    return [*kept, replace(last, subject=None, summary=summary)]

"""The REST operations on the cluster as a whole: its health, nodes, locks and audit log."""

from onbeat._core.time import to_epoch
from onbeat.admin.records import (
    ActivityRecord,
    ChangeRecord,
    Decision,
    FindingRecord,
    NodeRecord,
    Page,
    SummaryRecord,
)
from onbeat.stores.lock_protocol import LockRecord
from onbeat.web import redaction
from onbeat.web.access import Visitor
from onbeat.web.rest.operations import DEFAULT_LIMIT, After, Changed, Limit, OperationGroup, paged

api = OperationGroup("cluster")


@api.read("/summary")
def get_summary(visitor: Visitor) -> SummaryRecord:
    """How many jobs, nodes and live runs there are."""
    return visitor.admin.summary()


@api.read("/activity")
def get_activity(visitor: Visitor, *, span: str = "1h") -> ActivityRecord:
    """Throughput, failures and lateness over a span of up to 7d."""
    return visitor.admin.activity(span)


@api.read("/doctor")
def list_findings(visitor: Visitor) -> Page[FindingRecord]:
    """What is wrong, each with its cause and remedy."""
    findings = redaction.redact_findings(visitor.admin.doctor(), visitor)
    return Page(items=findings, total=len(findings))


@api.read("/namespaces")
def list_namespaces(
    visitor: Visitor, *, after: After = "", limit: Limit = DEFAULT_LIMIT
) -> Page[str]:
    """The namespaces that `?namespace=` may name."""
    return paged(visitor.namespaces(), lambda name: (0, name), after, limit)


@api.read("/changes")
def list_changes(
    visitor: Visitor, *, search: str = "", after: After = "", limit: Limit = DEFAULT_LIMIT
) -> Page[ChangeRecord]:
    """The audit log, the newest first. With `search`, a page may be empty and have a `next`."""
    return redaction.find_changes(visitor, search, after or None, limit)


@api.read("/nodes")
def list_nodes(
    visitor: Visitor, *, ended: bool = False, after: After = "", limit: Limit = DEFAULT_LIMIT
) -> Page[NodeRecord]:
    """The nodes, oldest first. With `ended`, also those that lately died or left."""
    nodes = visitor.admin.nodes(ended=ended)
    return paged(nodes, lambda each: (to_epoch(each.started, "started"), each.id), after, limit)


@api.read("/drained")
def list_drained(visitor: Visitor) -> dict[str, Decision]:
    """Each name that is on standby, even if no such node is running."""
    return visitor.admin.drained()


@api.read("/locks")
def list_locks(
    visitor: Visitor, *, prefix: str = "", held_only: bool = True, limit: Limit = 200
) -> Page[LockRecord]:
    """Locks, whoever took them. There is one page: if it is `capped`, narrow it by `prefix`."""
    return redaction.find_locks(visitor, prefix, held_only, limit)


@api.write("/pause")
def pause_everything(visitor: Visitor) -> Changed:
    """Stop every job of the namespace from starting runs."""
    return Changed(visitor.admin.pause(everything=True))


@api.write("/resume")
def resume_everything(visitor: Visitor) -> Changed:
    """Lift the pause of everything. Those of jobs and groups stay."""
    return Changed(visitor.admin.resume(everything=True))


@api.write("/nodes/{name}/drain")
def drain(visitor: Visitor, name: str) -> Changed:
    """Put the nodes of this name or id on standby: they finish their runs, and take no more."""
    return Changed(visitor.admin.drain(name))


@api.write("/nodes/{name}/undrain")
def undrain(visitor: Visitor, name: str) -> Changed:
    """Let drained nodes take runs again."""
    return Changed(visitor.admin.undrain(name))


@api.write("/locks/{name}/force-open")
def force_open(visitor: Visitor, name: str, *, lease: str | None = None) -> Changed:
    """Free a lock. Its holder is not stopped. With its record's `lease`, any other is refused."""
    return Changed(visitor.admin.force_open(name, lease=lease))

"""From what the store keeps to what an operator reads."""

from collections import Counter

from onbeat.admin.records import JobRecord, NodeRecord, RunRecord
from onbeat.model.definitions import Definition, Plan, decode
from onbeat.model.durations import MINUTE, format_millis
from onbeat.model.errors import ConfigError
from onbeat.model.instants import from_epoch
from onbeat.model.names import node_name
from onbeat.model.records import Job, Node, NodeDetails, Run
from onbeat.triggers.schedule import schedule_from_data


def job_record(job: Job, declared: Counter[str], now: int) -> JobRecord:
    """`declared` counts the live nodes behind each definition of this job."""
    problems = []
    try:
        plan = decode(job.plan, Plan)
        definition = decode(plan.definition, Definition)
        schedule = schedule_from_data(definition.schedule) if definition.schedule else None
    except ConfigError as error:
        return _unreadable(job, declared.total(), f"{error}; deploy the job again")
    after = max(job.cursor, plan.gap.until if plan.gap else job.cursor)
    following = schedule.next_after(after) if schedule else None
    if schedule and following is None:
        problems.append("its schedule never fires again")
    if schedule and job.cursor > now + MINUTE:
        ahead = format_millis((job.cursor - now) // MINUTE * MINUTE)
        problems.append(
            f"its cursor is {ahead} ahead of the store's clock; reset-cursor resumes it at once"
        )
    if outdated := declared.total() - declared[plan.definition]:
        problems.append(f"{outdated} of its {declared.total()} nodes declare an older definition")
    if not declared and not plan.retired:
        problems.append("no live node declares it")
    return JobRecord(
        name=job.name,
        state="retired" if plan.retired else "active",
        schedule=schedule.text if schedule else "task",
        timezone=schedule.timezone if schedule else "UTC",
        next=None if following is None or plan.retired else from_epoch(following),
        failover=definition.failover,
        group=definition.group,
        description=definition.description,
        nodes=declared.total(),
        problems=problems,
    )


def _unreadable(job: Job, nodes: int, problem: str) -> JobRecord:
    return JobRecord(
        name=job.name,
        state="active",
        schedule="",
        timezone="UTC",
        next=None,
        failover=False,
        group=None,
        description=None,
        nodes=nodes,
        problems=[problem],
    )


def run_record(run: Run) -> RunRecord:
    return RunRecord(
        id=run.id,
        job=run.job,
        state=run.state,
        reason=run.reason,
        due=from_epoch(run.due),
        windows=run.windows,
        shard=run.shard,
        key=run.key,
        attempt=run.attempt,
        node=run.node and node_name(run.node),
        node_id=run.node,
        started=None if run.started is None else from_epoch(run.started),
        finished=None if run.finished is None else from_epoch(run.finished),
        error=run.error,
        arguments=run.payload,
        result=run.result,
    )


def node_record(node: Node, running: int, now: int) -> NodeRecord:
    details = decode(node.details, NodeDetails)
    return NodeRecord(
        id=node.id,
        name=node_name(node.id),
        state="silent" if node.state == "alive" and not has_lease(node, now) else node.state,
        host=details.host,
        pid=details.pid,
        labels=details.labels,
        capacity=details.capacity,
        started=from_epoch(node.started),
        last_seen=from_epoch(node.seen),
        clock_offset=node.skew / 1000,
        running=running,
    )


def has_lease(node: Node, now: int) -> bool:
    return node.state == "alive" and now < node.seen + node.timeout

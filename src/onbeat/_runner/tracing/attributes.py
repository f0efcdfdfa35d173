"""The attributes of spans. Arguments, keys, results and the text of errors are never among them.

The `messaging.` attributes follow OpenTelemetry's conventions. The destination is the job, the
message is the run, and the client is the attempt's node. `onbeat.outcome` is the run's final state,
"retried" after a failure, or "postponed" if it waits again for another reason. `error.type` is the
exception's class, "timeout" or "interrupted".
"""

from collections.abc import Sequence
from typing import TypeAlias

from onbeat._core.records import Run, node_name
from onbeat._core.time import from_epoch
from onbeat._policy.run_meta import read_meta, shard_of

Attributes: TypeAlias = dict[str, str | int]

DESTINATION = "messaging.destination.name"
MESSAGE_ID = "messaging.message.id"


def of_enqueue(runs: Sequence[Run]) -> Attributes:
    """The attributes of the span that enqueues these runs."""
    attributes = _operation("enqueue", "send")
    if len({run.job for run in runs}) == 1:
        attributes[DESTINATION] = runs[0].job
    if len(runs) > 1:
        attributes["messaging.batch.message_count"] = len(runs)
    return attributes


def of_attempt(run: Run, job: str) -> Attributes:
    """The attributes of an attempt's span.

    `job` is the job's name now, which the run may predate.
    """
    attributes: Attributes = {
        **_operation("process", "process"),
        DESTINATION: job,
        MESSAGE_ID: run.id,
        "messaging.client.id": node_name(run.node or ""),
        "onbeat.attempt": run.attempt,
        "onbeat.due": from_epoch(run.due).isoformat(),
    }
    if hook := read_meta(run.meta).hook:
        attributes["onbeat.hook"] = hook
    elif run.shards > 1:
        attributes |= {"onbeat.shard": shard_of(run), "onbeat.shards": run.shards}
    return attributes


def span_name(attributes: Attributes) -> str:
    """The operation, and the job if there is just one: "process send_report"."""
    operation, destination = attributes["messaging.operation.name"], attributes.get(DESTINATION)
    return f"{operation} {destination}" if destination else str(operation)


def outcome_label(run: Run, outcome: Run) -> str:
    """The final state, or why the run is pending again."""
    if outcome.state != "pending":
        return outcome.state
    return "retried" if outcome.failures > run.failures else "postponed"


def _operation(name: str, kind: str) -> Attributes:
    return {
        "messaging.system": "onbeat",
        "messaging.operation.name": name,
        "messaging.operation.type": kind,
    }

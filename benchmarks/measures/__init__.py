"""What is measured, and against which targets. `docs/performance.md` has the method."""

from benchmarks.measures import (
    batches,
    drain,
    endurance,
    enqueue,
    flow_control,
    growth,
    idle,
    locks,
    names,
    nodes,
    punctuality,
    snapshot,
)
from benchmarks.measures.recurring import RECURRING

MEASURES = {
    "recurring": RECURRING,
    "drain": drain.NEARBY,
    "distant": drain.DISTANT,
    "slow": drain.SLOW,
    "enqueue": enqueue.ENQUEUE,
    "lateness": punctuality.LATENESS,
    "tick": punctuality.TICK,
    "idle": idle.IDLE,
    "locks": locks.LOCKS,
    "growth": growth.GROWTH,
    "nodes": nodes.NODES,
    "names": names.NAMES,
    "snapshot": snapshot.SNAPSHOT,
    "tenants": flow_control.TENANTS,
    "partitions": flow_control.PARTITIONS,
    "rate": flow_control.RATE,
    "batch": batches.DRAIN,
    "batch-memory": batches.MEMORY,
    "endurance": endurance.ENDURANCE,
}

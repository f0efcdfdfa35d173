"""The pending run that an enqueue stores, where that depends on the store's clock or its records.

The memory store and the SQL stores use this. Redis has the same steps in `lua/enqueue.lua`.
"""

from msgspec.structs import replace

from onbeat._core.limits import LimitEntry, unique_keys
from onbeat._core.operations import InsertParams
from onbeat._core.partitions import partition_queue, position_after
from onbeat._core.records import Run


def timed(insert: InsertParams, now: int, pending: Run | None = None) -> Run:
    """The run with its times. If it is debounced, it takes the place of the key's `pending` run."""
    run, due, first_enqueued = insert.run, insert.when.resolve(now), None
    if insert.max_delay is not None:
        first_enqueued = now if not pending or pending.started is None else pending.started
        due = min(due, first_enqueued + insert.max_delay)
    expires_at = None
    if insert.expires is not None:
        # However long a key has waited, its latest call has only just been made.
        expires_at = (max(due, now) if pending else due) + insert.expires
    run = replace(run, due=due, ready_at=due, started=first_enqueued, finished=expires_at)
    if not pending:
        return run
    run = replace(run, id=pending.id, attempt=pending.attempt, token=pending.token)
    old, new = partition_queue(pending.queue), partition_queue(run.queue)
    # Otherwise a steady stream would keep it at the end of its partition.
    if old and new and old.position and new.position and old.partition == new.partition:
        return replace(run, queue=new._replace(position=old.position).name)
    return run


def placed_after(run: Run, last_queue: str, now: int) -> Run:
    """An ordered run with its position. `last_queue` is that of the run before it, or is empty."""
    queue, last = partition_queue(run.queue), partition_queue(last_queue)
    if not queue:
        return run
    position = position_after(last.position if last else "", now)
    return replace(run, queue=queue._replace(position=position).name)


def reservation(insert: InsertParams, run_id: str, now: int) -> LimitEntry:
    """The entry by which an insert's unique key stands for this run."""
    run = insert.run
    return LimitEntry(unique_keys(run.job), run.key or "", now + (insert.unique_for or 0), run_id)


def frees_its_key(run: Run) -> bool:
    """Whether a key that is unique to this run is no longer so."""
    return run.key is not None and run.state not in ("pending", "running", "succeeded")

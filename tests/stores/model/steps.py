"""One random use of each of a store's operations."""

from collections import Counter

from msgspec.structs import replace

from onbeat._core.operations import (
    CatalogUpdate,
    ClaimRequest,
    DynamicSchedule,
    Firing,
    InsertParams,
    JobChange,
    When,
)
from onbeat._core.records import RUN_STATES, KvEntry
from onbeat.stores.protocols import REPLACED, SUPERSEDED, share_of
from onbeat.stores.sql.history_blocks import pack
from onbeat.testing.store_contract.rig import BLOCKED
from tests.stores.model.world import BUCKETS, EVERY, JOBS, KEYS, MANIFESTS, QUEUES, TEXTS

# Each appears as often as its weight.
STEPS = []


def step(weight):
    def add(function):
        STEPS.extend([function] * weight)
        return function

    return add


def begin(world):
    jobs = [JobChange(name, "stored", world.twins.now, 0) for name in JOBS]
    world.call("update_catalog", CatalogUpdate(0, jobs, MANIFESTS))
    world.call("join", world.new_node())


def compare_everything(world):
    world.call("stored_format")
    world.call("members")
    world.call("catalog")
    world.call("runs", None, None, None, EVERY)
    world.call("queue_sizes", EVERY)
    for job in JOBS:
        world.call("schedules", job, "", EVERY)
    for bucket in BUCKETS:
        world.call("kv_entries", bucket, "", EVERY)


@step(5)
def advance(world):
    world.twins.advance(world.one(1, 1, 500, 1000, 60_000))


@step(2)
def swap_clients(world):
    world.twins.swap_clients()


@step(3)
def join(world):
    node = world.new_node() if len(world.living()) < 2 else world.one(*world.nodes)
    heartbeat = world.call("join", replace(node, details=world.one("{}", '{"host": "é"}')))
    world.count_if("an ended node joins", not heartbeat.alive)


@step(2)
def renew(world):
    world.call("renew", replace(world.node(), skew=world.one(0, -5, 180_000)))


@step(2)
def end_node(world):
    seen = [node.seen for node in world.model.members().nodes]
    world.call("end_node", world.node().id, world.one("dead", "left"), world.one(None, 0, *seen))
    if not world.living():
        world.call("join", world.new_node())


@step(1)
def forget_nodes(world):
    world.call("forget_nodes", [node.id for node in world.some(world.nodes)])


@step(3)
def update_catalog(world):
    known = [job.name for job in world.model.jobs("", EVERY)]
    names = world.some(JOBS)
    deleted = [names.pop()] if world.chance(0.15) else []
    changes = [
        JobChange(
            name,
            world.one(*TEXTS),
            world.one(None, world.instant(), world.instant()),
            None if name in known and world.chance(0.5) else world.instant(),
            world.one(None, None, None, *known),
        )
        for name in names
    ]
    dropped = world.one([], [], [], ["all"], ["some"])
    added = {name: each for name, each in MANIFESTS.items() if name not in dropped}
    revision = world.model.revision() - world.chance(0.15)
    controls = world.one(None, "", *TEXTS)
    updated = world.call(
        "update_catalog", CatalogUpdate(revision, changes, added, dropped, controls, deleted)
    )
    world.count_if("a catalog update is refused", not updated)


@step(3)
def put_schedules(world):
    places = world.some([(job, key) for job in JOBS for key in KEYS])
    schedules = [
        DynamicSchedule(*each, world.one(*TEXTS), world.one("{}", "[1]")) for each in places
    ]
    world.call("put_schedules", schedules)


@step(1)
def drop_schedule(world):
    world.call("drop_schedule", world.one(*JOBS), world.one("", *KEYS))


@step(2)
def append_messages(world):
    world.call("append_messages", world.messages())


@step(2)
def move_schedules(world):
    moved = world.call("move_schedules", *world.dice.sample(JOBS, 2), world.limit())
    world.count_if("a job's schedules are moved", moved)


@step(1)
def write_kv(world):
    world.call("write_kv", world.new_entries())


@step(2)
def swap_kv(world):
    bucket = world.one(*BUCKETS)
    guard = world.one(world.new_entry(), *world.model.kv_entries(bucket, "", EVERY))
    rewritten = world.one([], [KvEntry(guard.bucket, guard.key, world.one(None, *TEXTS))])
    world.call("swap_kv", guard, [*rewritten, *world.new_entries()])


@step(3)
def acquire_due(world):
    node, limit = world.node(), world.limit()
    declared = [each for each in world.records() if each.name in MANIFESTS[node.manifest]]
    groups = {}
    for each in declared:
        if each.wake_at is not None and each.wake_at <= world.twins.now:
            groups.setdefault(each.key and each.name, []).append(each.wake_at)
    if groups.keys() - {""}:
        # With a lower limit, it is left open which groups get a share.
        limit = max(limit, len(groups) + len(groups.get("", [])))
    while any(
        _past_ties(share := share_of(limit, len(groups)), sorted(group)) != share
        for group in groups.values()
    ):
        limit += 1
    taken = world.call("acquire_due", node, limit, 500)
    world.count_if("a job is taken", taken.jobs)


def _past_ties(limit, instants):
    """Which of two with the same instant goes first is left open, so no limit may part them."""
    while 0 < limit < len(instants) and instants[limit] == instants[limit - 1]:
        limit += 1
    return limit


@step(8)
def fire(world):
    firings = [_firing(world, record) for record in world.some(world.records())]
    if world.firings and world.chance(0.3):
        late = world.one(*world.firings)
        # Its runs are new, as no planner sends the same ones again once the cursor has moved back.
        runs = [world.new_run(late.job, late.key or None)]
        others = [each for each in firings if (each.job, each.key) != (late.job, late.key)]
        firings = [replace(late, runs=runs), *others]
    world.firings += firings
    fired = world.call("fire", world.one(None, world.node(), world.node()), firings, BLOCKED)
    world.count_if("a dynamic schedule fires", any(firings[each].key for each in fired.applied))
    world.count_if("a firing is refused", len(fired.applied) < len(firings))
    world.count_if("a run is blocked", fired.blocked)


def _firing(world, record):
    pending = world.one(0, 1, 1) if record.key else world.one(0, 1, 2, 3)
    runs = [world.new_run(record.name, record.key or None) for _ in range(pending)]
    if world.chance(0.2):
        missed = world.ended(world.new_run(record.name, record.key or None))
        runs.append(replace(missed, state="skipped", dead_letter=False, windows=world.one(1, 40)))
    return Firing(
        record.name,
        record.version,
        record.cursor,
        record.cursor + world.one(0, 1, 1000),
        world.one(None, world.instant(), world.instant()),
        runs,
        most_live=world.one(None, None, 1, 2),
        only_if_idle=world.chance(0.15),
        busy_wake_at=world.one(None, world.instant()),
        schedule_state=world.one(None, None, "", *TEXTS),
        key=record.key,
        last=bool(record.key) and world.chance(0.2),
        spare_key=world.one("", f"{record.key}\x1f") if record.key else "",
    )


@step(8)
def enqueue(world):
    places = {world.job_and_key(): None for _ in range(world.one(0, 1, 2))}
    unkeyed = [(world.one(*JOBS), None) for _ in range(world.one(0, 1, 2) if places else 1)]
    inserts = [
        InsertParams(world.new_run(*each), world.when(), world.chance(0.3))
        for each in [*places, *unkeyed]
    ]
    ids = world.call("enqueue", inserts, world.chance(0.5))
    world.count_if("a key's run is kept", ids != [each.run.id for each in inserts])
    world.count_if("a key's run is replaced", any(run.reason == REPLACED for run in world.runs()))


@step(14)
def claim(world):
    node = world.node()
    running = Counter(run.job for run in world.runs("running"))
    requests = [_claim_request(world, node, queue, running) for queue in world.some(QUEUES)]
    claimed = world.call("claim", node, requests, world.chance(0.5)).runs
    world.claims += claimed
    world.count_if("a run is claimed again", any(run.attempt > 1 for run in claimed))
    world.count_if("an ended node claims", node not in world.living() and world.runs("pending"))


def _claim_request(world, node, queue, running):
    """`running` counts each job's runs, and gains those that this request should get."""
    waiting = world.model.waiting(queue, None, EVERY)
    busy = {(run.job, run.key) for run in world.runs("running") if run.key}
    since = world.one(0, 0, 0, *(run.ready_at + 1 for run in waiting[:1]))
    ready = [run for run in waiting if since <= run.ready_at <= world.twins.now]
    free = [r for r in ready if r.job in MANIFESTS[node.manifest] and (r.job, r.key) not in busy]
    world.count_if("a run waits for its key", any((run.job, run.key) in busy for run in ready))
    instants = [run.ready_at for run in free]
    request = ClaimRequest(queue, _past_ties(world.limit(), instants), since=since)
    room = request.limit
    if len({run.job for run in waiting}) == 1 and world.chance(0.7):
        job = waiting[0].job
        aliases = world.one((), *((other,) for other in JOBS if other != job))
        taken = sum(running[each] for each in (job, *aliases))
        room = _past_ties(world.one(0 if taken else 1, 1, 2), instants)
        request = replace(request, job=job, most_running=taken + room, aliases=aliases)
        world.count_if("a concurrency limit holds a run back", room < min(request.limit, len(free)))
    running.update(run.job for run in free[: min(request.limit, room)])
    return request


@step(12)
def complete(world):
    runs = [world.one(world.ended, world.returned)(run) for run in world.held()]
    effects = {run.id: world.effects() for run in runs if world.chance(0.4)}
    refused = world.call("complete", runs, effects or None)
    after = [world.model.run(run.id) for run in runs if run.id not in refused]
    world.count_if("an outcome is refused", refused)
    world.count_if("a run is superseded", any(run.reason == SUPERSEDED for run in after))


@step(4)
def complete_a_burst(world):
    """Enough runs of one job succeed together for an SQL store to keep them in a block."""
    job, now = world.one(*JOBS), world.twins.now
    inserts = [
        InsertParams(replace(world.new_run(job, None), queue="burst"), When(now - early, False))
        for early in world.dice.choices([0, 0, 0, 1, 1000], k=world.one(7, 9))
    ]
    world.call("enqueue", inserts, False)
    claimed = world.call("claim", world.node(), [ClaimRequest("burst", EVERY)], False).runs
    world.claims += claimed
    runs = [
        replace(world.ended(run), state="succeeded", dead_letter=False, finished=world.instant())
        for run in claimed
    ]
    if runs and world.chance(0.3):
        # Its outcome has come before, and so is refused.
        world.call("complete", [world.one(*runs)], None)
    effects = {run.id: world.effects() for run in runs if world.chance(0.05)}
    refused = world.call("complete", runs, effects or None)
    plain = [run for run in runs if run.id not in effects]
    in_blocks = {run.id for block in pack(plain)[0] for run in block.runs()}
    world.count_if("a run of a block is refused", in_blocks.intersection(refused))
    if not refused:
        world.in_blocks |= in_blocks


@step(2)
def complete_in_a_transaction(world):
    """A handler's transaction must come to the same as `complete`."""

    def in_a_transaction(store, runs, effects):
        if store.migration_script() is None:
            return store.complete(runs, effects)
        with store.transaction(20) as transaction:
            return [] if transaction.complete(runs[0], effects[runs[0].id]) else [runs[0].id]

    for run in world.held():
        succeeded = replace(world.ended(run), state="succeeded", dead_letter=False)
        world.call("complete", [succeeded], {run.id: world.effects()}, instead=in_a_transaction)


@step(3)
def take_key(world):
    for run in world.held():
        stored = world.model.run(run.id)
        if run.key and stored and stored.key:
            own = replace(run, key=world.one(*KEYS), meta=world.one(None, *TEXTS))
            world.count_if("a running run takes a key", world.call("take_key", own))


@step(2)
def set_progress(world):
    reason, progress = world.one(None, *TEXTS), world.one(None, *TEXTS)
    report = {"reason": reason, "progress": progress, "output": world.one(None, *TEXTS)}
    world.call("set_progress", [replace(run, **report) for run in world.held()])


@step(3)
def cancel(world):
    result = world.call(
        "cancel", world.run_id(), world.one(*TEXTS), world.one(None, world.effects())
    )
    world.count_if("a running run is cancelled", result.value == "started")


@step(3)
def act_by_key(world):
    job, key = world.job_and_key()
    method, *rest = world.one(["pending_id"], ["cancel_by_key"], ["reschedule", world.when()])
    world.call(method, job, key, *rest)


@step(3)
def retry(world):
    runs = {run.id: run for run in world.some(world.claims, 1) + world.some(world.history())}
    retried = world.call("retry", [world.returned(run) for run in runs.values()])
    world.count_if("a run is retried", retried)
    world.count_if("a run is retried from a block", world.in_blocks.intersection(retried))
    world.in_blocks.difference_update(retried)


@step(1)
def delete_history(world):
    run_ids = [world.run_id() for _ in range(world.one(0, 1, 3))]
    in_blocks = [run.id for run in world.history() if run.id in world.in_blocks]
    run_ids += world.some(in_blocks)
    world.call("delete_history", run_ids)
    world.count_if("a run is deleted from a block", in_blocks)


@step(2)
def shorten_history(world):
    """Which runs go first is left open, so each call is repeated until none is left."""
    arguments = ("prune_history", world.instant(), world.limit())
    while world.call(*arguments):
        world.count_if("history is shortened")
    world.call("compact")


@step(6)
def read(world):
    job, state = world.one(None, *JOBS), world.one(*RUN_STATES)
    world.call("runs", job, world.one(None, state), world.position(), world.limit())
    world.call("count", job, state, world.limit())
    reads = [
        ("controls",),
        ("revision",),
        ("jobs", world.one("", *JOBS), world.limit()),
        ("schedules", world.one(*JOBS), world.one("", *KEYS), world.limit()),
        ("kv_entries", world.one(*BUCKETS), world.one("", *KEYS), world.limit()),
        ("queue_sizes", world.limit()),
        ("waiting", world.one(*QUEUES), world.position(), world.limit()),
        ("history_groups",),
        ("finished", world.one(0, world.instant()), world.instant(), world.one(1, 2, 100)),
        ("run", world.run_id()),
        ("running", [node.id for node in world.some(world.nodes)]),
        ("busy_shards", world.one(*JOBS), world.some([0, 1, 2])),
    ]
    for each in world.dice.sample(reads, 4):
        world.call(*each)

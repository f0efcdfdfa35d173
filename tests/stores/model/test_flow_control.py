"""Random uses of limits and partitions give the same answers on each store as in memory."""

from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from onbeat._core import limits
from onbeat._core.limits import LimitEntry, Rate
from onbeat._core.operations import ClaimRequest, Effects, InsertParams, PartitionRules, When
from onbeat._core.partitions import LAST, PartitionQueue, all_partitions, range_of_ordered
from tests.stores.model import steps
from tests.stores.model.twins import Twins
from tests.stores.model.world import EVERY, JOBS, KEYS, World

TASK, OLD_NAME = JOBS[:2]
PARTITIONS = ["", "p", "P", "p é"]
# Each parent queue, with its task and whether it is ordered.
PARENTS = {"loose": (TASK, False), "ordered": (TASK, True), "ordered, of old": (OLD_NAME, True)}
ENTRIES = [
    *((limits.STARTS_OF_TASKS, TASK), (limits.HELD_TASKS, TASK)),
    *((limits.starts_of_partitions(TASK), each) for each in PARTITIONS),
    *((limits.unique_keys(TASK), each) for each in KEYS),
]


def unused_time(world):
    """Stores may break ties between runs as they like."""
    used = {run.ready_at for run in world.runs("pending")}
    time = world.twins.now + world.one(-50, 0, 0, 0, 100)
    while time in used:
        time -= 1
    return time


def enqueue(world):
    parent = world.one("plain", *PARENTS, *PARENTS)
    job, is_ordered = PARENTS.get(parent, (TASK, False))
    queue = PartitionQueue(job, world.one(*PARTITIONS), LAST if is_ordered else "", parent).name
    run = world.new_run(job, world.one(None, None, *KEYS))
    run = replace(run, queue=parent if parent == "plain" else queue, shard=0)
    options = [{}, {"keep": True}, {"max_delay": 70}, {"unique_for": 300}] if run.key else [{}]
    when = When(unused_time(world), is_delay=False)
    insert = InsertParams(run, when, expires=world.one(None, None, 150), **world.one(*options))
    if world.call("enqueue", [insert], True) != [run.id]:
        world.count_if("debounced", insert.max_delay)
        world.count_if("not unique", insert.unique_for)


def claim(world):
    parent, rates = world.one("plain", *PARENTS, *PARENTS), (None, Rate(2, 200))
    job, is_ordered = PARENTS.get(parent, (TASK, False))
    concurrency, paused = world.one(None, 1, 2), world.one((), (), ("p",))
    rules = PartitionRules(
        job, is_ordered, concurrency, world.one(*rates), paused, world.chance(0.2)
    )
    request = ClaimRequest(parent, world.one(1, 2, 5), TASK, world.one(None, None, 4), (OLD_NAME,))
    request = replace(request, rate=world.one(None, *rates))
    request = request if parent == "plain" else replace(request, partitions=rules)
    claimed = world.call("claim", world.node(), [request], world.chance(0.3))
    world.count_if(f"claimed from {parent}", claimed.runs)
    world.count_if("told to ask again", claimed.ask_again)


def complete(world):
    for run in world.some(world.runs("running")):
        returned = replace(run, state="pending", node=None, started=None)
        outcome = world.one(replace(returned, ready_at=unused_time(world)), world.ended(run))
        held = (limits.HELD_TASKS, TASK), (limits.held_partitions(TASK), world.one(*PARTITIONS))
        hold = LimitEntry(*world.one(*held), world.twins.now + world.one(20, 100))
        world.call("complete", [outcome], {run.id: Effects(holds=(hold,) * world.chance(0.2))})


def change_pending(world):
    when = When(unused_time(world), is_delay=False)
    calls = [
        ("cancel", world.run_id(), "no longer wanted"),
        ("cancel_by_key", *world.job_and_key()),
        ("reschedule", *world.job_and_key(), when),
    ]
    world.call(*world.one(*calls))


def tidy(world):
    world.twins.advance(world.one(1, 10, 60, 250))
    world.twins.swap_clients()
    if world.chance(0.4):
        ended = [world.ended(run) for run in world.call("expired", EVERY).runs]
        world.count_if("expired", world.call("expire", ended, {}))
        world.call("prune_limit_entries", EVERY)


def read(world):
    world.call("limit_entries", ENTRIES)
    world.call("queue_sizes", world.limit())
    world.call("waiting", all_partitions(TASK), None, world.limit())
    world.call("fronts", [range_of_ordered(TASK, each) for each in PARTITIONS], EVERY)
    world.call("runs", None, None, None, EVERY)


@pytest.mark.slow
def test_a_store_keeps_to_limits_as_the_memory_store_does(store_url):
    met = Counter()
    for seed in range(3):
        world = World(Twins(store_url))
        world.dice = Random(seed)
        try:
            steps.begin(world)
            for _ in range(250):
                world.one(*[enqueue, claim] * 3, complete, complete, change_pending, tidy, read)(
                    world
                )
            read(world)
        finally:
            print(*world.twins.log[-30:], sep="\n")
            world.twins.close()
        met += world.met
    assert len(met) == 8, met

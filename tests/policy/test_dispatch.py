"""Whatever the queues hold, what a node asks for is within what it can start."""

import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onbeat._core.limits import Limits
from onbeat._core.operations import ClaimResult, QueueHead
from onbeat._core.records import Run
from onbeat._policy.dispatch import Capacity, Claim, JobRouting, QueueTracker
from onbeat._policy.queues import QueueSpec, group_size, parse_queue_name, queue_name, with_affinity

ROUTINGS = {
    "plain": JobRouting("threads"),
    "a/=b": JobRouting("coroutines"),
    "limited": JobRouting("threads", Limits(2)),
}
POOLS = st.sampled_from(["threads", "coroutines"])
COMMON = {
    "priority": st.integers(-2, 2),
    "suspicion": st.integers(0, 4),
    "affinity": st.none(),
    "node": st.none(),
    "partitioning": st.sampled_from([None, "partitioned"]),
}
QUEUES = st.builds(
    QueueSpec, kind=st.just("window"), pool=POOLS, job=st.none(), **COMMON
) | st.builds(
    QueueSpec,
    kind=st.just("task"),
    job=st.sampled_from([*ROUTINGS, "unknown"]),
    pool=st.none(),
    heavy=st.booleans(),
    **COMMON,
)


@given(QUEUES, st.sampled_from(["offered", "placed", "pinned"]))
def test_a_queues_name_reads_back(queue, affinity):
    assert parse_queue_name(with_affinity(queue_name(queue), affinity, "0f")) == queue._replace(
        affinity=affinity, node="0f"
    )
    assert parse_queue_name(queue_name(queue)) == queue


def test_a_queue_of_a_later_release_is_left_alone():
    names = ["", "task", "shard/0/0/light/threads", "window/0/0/light/gpu", "task/x/0/light/=a"]
    assert [parse_queue_name(name) for name in names] == [None] * 5


@given(
    st.sets(QUEUES),
    st.integers(0, 20),
    st.integers(0, 20),
    st.integers(0, 2),
    st.sampled_from(["all", "windows", "nothing"]),
)
def test_claim_requests_fit_the_node_and_leave_no_work_waiting(
    queues, threads, coroutines, here, takes
):
    tracker = QueueTracker()
    capacity = Capacity({"threads": threads, "coroutines": coroutines}, takes=takes)
    for name in sorted(map(queue_name, queues)):
        tracker.expect(name, 0)
    shortlist = tracker.shortlist(0, ROUTINGS, capacity)
    if ready := shortlist.suspects(capacity):
        capacity = capacity._replace(suspects=ready[0]._replace(here=here))
    requests = shortlist.claim(capacity).requests
    slots, for_tasks = Counter(), Counter()
    for request in requests:
        queue = parse_queue_name(request.queue)
        pool = queue.pool or ROUTINGS[queue.job].pool
        slots[pool] += request.limit
        for_tasks[pool] += request.limit * (queue.kind == "task")
        if most := group_size(queue):
            assert request.queue == ready[0].queue
            assert request.limit + here <= most
        else:
            assert takes == "all" or (takes, queue.kind) == ("windows", "window")
    assert all(slots[pool] <= free for pool, free in capacity.free.items())
    assert all(for_tasks[pool] <= max(free - 1, 0) for pool, free in capacity.free.items())
    assert sum(request.job == "limited" for request in requests) <= 1
    # Else the dispatcher would either spin or sleep on work.
    assert bool(requests) == (shortlist.next_ask(capacity) < math.inf)


def many_ready_tasks(count, priority_of=lambda number: 0):
    """A tracker that knows so many tasks' queues, the routings of those, and the queues' names."""
    tracker, routings, names = QueueTracker(), {}, []
    for number in range(count):
        routings[str(number)] = JobRouting("threads")
        names.append(queue_name(QueueSpec("task", priority_of(number), str(number))))
        tracker.expect(names[-1], 5)
    return tracker, routings, names


def claim_in_full(tracker, routings, capacity):
    """One round, in which each queue gives all that it is asked for, and has more."""
    requests = tracker.shortlist(9, routings, capacity).claim(capacity).requests
    runs = [Run("", "", 5, each.queue, 5) for each in requests for _ in range(each.limit)]
    heads = [QueueHead(each.queue, 5, None) for each in requests]
    tracker.observe(Claim(requests, False, False), ClaimResult(9, runs, heads))
    return requests


@pytest.mark.parametrize("slots", [1, 10, 256])
def test_many_tasks_take_turns_and_fill_every_slot(slots):
    tracker, routings, names = many_ready_tasks(320)
    capacity, asked = Capacity({"threads": slots + 1, "coroutines": 0}), []
    while len(asked) < 2 * len(names):
        requests = claim_in_full(tracker, routings, capacity)
        assert len(requests) <= 32
        assert sum(request.limit for request in requests) == slots
        asked += (request.queue for request in requests)
    assert asked == (names * 3)[: len(asked)]


def test_a_higher_priority_and_a_window_wait_for_no_turn():
    tracker, routings, names = many_ready_tasks(100, lambda number: int(number == 99))
    capacity = Capacity({"threads": 9, "coroutines": 0})
    window = queue_name(QueueSpec("window", -1, pool="threads"))
    tracker.expect(window, 5)
    for _ in range(3):
        requests = claim_in_full(tracker, routings, capacity)
        assert [(each.queue, each.limit) for each in requests] == [(names[99], 8), (window, 1)]


def test_an_awaited_task_waits_for_no_turn():
    tracker, routings, names = many_ready_tasks(100)
    free = {"threads": 1, "coroutines": 0}
    capacity = Capacity(free, lent={"threads": 1}, awaited=frozenset({"99"}))
    assert [each.queue for each in claim_in_full(tracker, routings, capacity)] == [names[99]]


def test_paused_and_unknown_tasks_take_no_place_from_the_others():
    tracker, routings, names = many_ready_tasks(100)
    known = {name: routing for name, routing in routings.items() if int(name) >= 50}
    capacity = Capacity({"threads": 9, "coroutines": 0}, frozenset(map(str, range(99))))
    assert [each.queue for each in claim_in_full(tracker, known, capacity)] == [names[99]]


def test_only_a_survey_shows_that_a_queue_which_was_not_asked_is_empty():
    tracker, routings, names = many_ready_tasks(1)
    capacity = Capacity({"threads": 9, "coroutines": 0})
    for survey, expected in ((False, names), (True, [])):
        tracker.observe(Claim([], survey, False), ClaimResult(9, [], []))
        requests = tracker.shortlist(9, routings, capacity).claim(capacity).requests
        assert [each.queue for each in requests] == expected


def test_a_request_starts_at_the_earliest_run_that_the_node_has_heard_of():
    tracker, routings, (name,) = many_ready_tasks(1)
    capacity = Capacity({"threads": 9, "coroutines": 0})
    for ready_at, since in ((7, 5), (3, 3)):
        tracker.expect(name, ready_at)
        (request,) = tracker.shortlist(9, routings, capacity).claim(capacity).requests
        assert request.since == since


def claim_one(tracker, routings, *, has_more):
    """One round with one slot, which returns the queue asked. Only `has_more` stay known."""
    capacity = Capacity({"threads": 2, "coroutines": 0})
    (request,) = tracker.shortlist(9, routings, capacity).claim(capacity).requests
    heads = [QueueHead(request.queue, 5, None)] if request.queue in has_more else []
    claimed = ClaimResult(9, [Run("", "", 5, request.queue, 5)], heads)
    tracker.observe(Claim([request], False, False), claimed)
    return request.queue


def test_a_queue_that_keeps_running_empty_waits_for_its_turn_like_the_others():
    tracker, routings, (brief, *long) = many_ready_tasks(4)
    asked = []
    for _ in range(12):
        asked.append(claim_one(tracker, routings, has_more=long))
        tracker.expect(brief, 5)
    assert asked == [brief, *long] * 3


def test_a_queue_that_has_been_empty_for_a_whole_turn_comes_first():
    tracker, routings, (brief, *long) = many_ready_tasks(4)
    for _ in range(6):
        claim_one(tracker, routings, has_more=long)
    tracker.expect(brief, 5)
    assert claim_one(tracker, routings, has_more=long) == brief


def test_each_pool_has_its_own_turns():
    tracker, routings, names = many_ready_tasks(100)
    routings["99"] = JobRouting("coroutines")
    requests = claim_in_full(tracker, routings, Capacity({"threads": 2, "coroutines": 2}))
    assert {each.queue for each in requests} == {names[0], names[99]}


def test_the_queues_that_wait_for_a_turn_are_only_those_that_the_node_could_take():
    tracker, routings, names = many_ready_tasks(40)
    capacity = Capacity({"threads": 9, "coroutines": 0}, frozenset({"0", "39"}))
    top = tracker.shortlist(9, routings, capacity).top_queues(capacity)["threads"]
    assert (top.queues, [name for name, _ in top.later]) == (names[1:33], names[33:39])


def test_a_round_looks_at_few_of_many_ready_queues():
    class Counting(dict):
        def get(self, name):
            looked_at.append(name)
            return super().get(name)

    looked_at = []
    tracker, routings, _ = many_ready_tasks(1000)
    routings, capacity = Counting(routings), Capacity({"threads": 9, "coroutines": 0})
    claim_in_full(tracker, routings, capacity)
    looked_at.clear()
    claim_in_full(tracker, routings, capacity)
    assert len(set(looked_at)) == 32


def test_a_node_makes_no_room_for_a_suspect_of_a_pool_that_cannot_work():
    tracker = QueueTracker()
    tracker.expect(queue_name(QueueSpec("task", 0, "a/=b", suspicion=2)), 0)
    busy = Capacity({"threads": 3, "coroutines": 0})
    unfit = busy._replace(closed=frozenset(["coroutines"]))
    assert len(tracker.shortlist(0, ROUTINGS, busy).suspects(busy)) == 1
    assert tracker.shortlist(0, ROUTINGS, unfit).suspects(unfit) == []

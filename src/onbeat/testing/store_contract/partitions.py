"""The contract for partitions: their turns, their limits, and the order of their runs."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from onbeat._core.limits import LimitEntry, Rate, held_partitions
from onbeat._core.operations import (
    ClaimRequest,
    ClaimResult,
    Effects,
    InsertParams,
    PartitionRules,
    QueueHead,
    QueueSize,
    When,
)
from onbeat._core.partitions import (
    LAST,
    LONGEST_PARTITION,
    PartitionQueue,
    all_partitions,
    partition_queue,
    range_of_ordered,
)
from onbeat._core.records import Node, Run
from onbeat._core.validation import LONGEST_NAME
from onbeat.stores.protocols import Store
from onbeat.testing.store_contract.rig import AWKWARD_NAMES, QUEUE, START, ContractBase, Rig

PARENT = "parent"


def _insert(rig: Rig, partition: str, position: str = "", **fields: Any) -> InsertParams:
    """`fields` are those of the run, and its `delay` and `parent`."""
    job, delay = fields.pop("job", "task"), fields.pop("delay", 0)
    queue = PartitionQueue(job, partition, position, fields.pop("parent", PARENT))
    return InsertParams(rig.run(job, queue=queue.name, payload="{}", **fields), When(delay))


def _enqueue(rig: Rig, partitions: str | list[str], position: str = "", **fields: Any) -> list[str]:
    """Enqueue one batch, with a run for each letter or name."""
    return rig.store.enqueue([_insert(rig, each, position, **fields) for each in partitions], True)


def _claim(store: Store, node: Node, limit: int, **rules: Any) -> ClaimResult:
    partitions = replace(PartitionRules("task"), **rules)
    return store.claim(node, [ClaimRequest(PARENT, limit, "task", partitions=partitions)], False)


def _partitions(runs: list[Run]) -> list[str]:
    return [queue.partition for run in runs if (queue := partition_queue(run.queue))]


def _letters(rig: Rig, node: Node, limit: int, **rules: Any) -> str:
    return "".join(_partitions(_claim(rig.store, node, limit, **rules).runs))


class PartitionsContract(ContractBase):
    """Partitions whose runs have no order."""

    def test_partitions_take_turns(self, rig: Rig) -> None:
        node = rig.node("task")
        _enqueue(rig, "a" * 20)
        _enqueue(rig, "bbbc")
        assert [_letters(rig, node, 1) for _ in range(4)] == ["a", "b", "c", "a"]
        _enqueue(rig, "d")
        assert _letters(rig, node, 4) == "dbab"
        assert _letters(rig, node, 4) == "aaaa"

    def test_of_the_first_in_line_the_one_with_the_fewest_running_goes_first(
        self, rig: Rig
    ) -> None:
        node = rig.node("task")
        _enqueue(rig, "aaa")
        assert _letters(rig, node, 1) == "a"
        _enqueue(rig, "b")
        assert [_letters(rig, node, 1) for _ in range(2)] == ["b", "a"]

    def test_a_partition_that_enqueues_often_gets_no_more_turns(self, rig: Rig) -> None:
        node, quiet = rig.node("task"), [f"quiet {number}" for number in range(20)]
        for partition in quiet:
            for _ in range(3):
                _enqueue(rig, ["noisy"])
            _enqueue(rig, [partition])
        served = [_partitions(_claim(rig.store, node, 1).runs) for _ in range(23)]
        assert [each for one in served for each in one][:22] == ["noisy", *quiet, "noisy"]

    def test_a_run_from_the_past_does_not_jump_the_line(self, rig: Rig) -> None:
        node = rig.node("task")
        _enqueue(rig, "a")
        rig.store.enqueue([replace(_insert(rig, "b"), when=When(5, is_delay=False))], True)
        assert _letters(rig, node, 1) == "a"

    def test_nothing_starts_early_and_the_head_says_when(self, rig: Rig) -> None:
        node = rig.node("task")
        _enqueue(rig, "a")
        _enqueue(rig, "ab", delay=50)
        rig.enqueue("task", None, 7)
        plain = QueueHead(QUEUE, START + 7, START + 7)
        assert [head.first for head in rig.store.claim(node, []).heads] == [plain.first, START]
        claimed = _claim(rig.store, node, 9)
        later = QueueHead(PARENT, START + 50, START + 50)
        assert (_partitions(claimed.runs), claimed.heads) == (["a"], [later])
        assert rig.store.claim(node, []).heads == [plain, later]
        rig.now += 50
        claimed = _claim(rig.store, node, 9)
        assert (sorted(_partitions(claimed.runs)), claimed.heads) == (["a", "b"], [])

    def test_a_full_partition_waits_and_blocks_no_other(self, rig: Rig) -> None:
        node = rig.node("task")
        _enqueue(rig, "a" * 30)
        first, _ = _claim(rig.store, node, 9, concurrency=2).runs
        _enqueue(rig, "bbb")
        assert [_letters(rig, node, 1, concurrency=2) for _ in range(3)] == ["b", "b", ""]
        assert _claim(rig.store, node, 9, concurrency=2).ask_again == {}
        rig.store.complete([rig.finished(first)])
        assert _letters(rig, node, 9, concurrency=2) == "a"

    def test_limits_hold_when_nodes_race(self, rig: Rig) -> None:
        nodes = [rig.node("task") for _ in range(6)]
        _enqueue(rig, "abc" * 10)
        claims = rig.race([partial(_claim, node=node, limit=2, concurrency=3) for node in nodes])
        assert sorted(_partitions([run for each in claims for run in each.runs])) == [*"aaabbbccc"]

    def test_each_partition_has_its_own_rate_within_that_of_the_task(self, rig: Rig) -> None:
        node, rate = rig.node("task"), Rate(2, 1000)
        _enqueue(rig, "aaaaa")
        assert _letters(rig, node, 9, rate=rate) == "aa"
        rig.now += 999
        _enqueue(rig, "abbb")
        rules = PartitionRules("task", rate=rate)
        request = ClaimRequest(PARENT, 9, "task", rate=Rate(1, 1), partitions=rules)
        assert _partitions(rig.store.claim(node, [request]).runs) == ["b"]
        claimed = _claim(rig.store, node, 9, rate=rate)
        assert (_partitions(claimed.runs), claimed.heads[0].first) == (["b"], START + 1000)
        rig.now += 1
        assert _letters(rig, node, 9, rate=rate) == "aa"

    def test_a_held_or_paused_partition_waits(self, rig: Rig) -> None:
        node = rig.node("task")
        _enqueue(rig, "aabc")
        (run,) = _claim(rig.store, node, 1).runs
        hold = LimitEntry(held_partitions("task"), "a", START + 100)
        rig.store.complete([rig.finished(run)], {run.id: Effects(holds=(hold,))})
        assert _letters(rig, node, 9, paused=("b",)) == "c"
        assert _letters(rig, node, 9) == "b"
        rig.now += 100
        assert _letters(rig, node, 9) == "a"

    def test_a_run_that_waits_for_its_key_holds_up_no_other(self, rig: Rig) -> None:
        node = rig.node("task")
        _enqueue(rig, "a", key="key")
        (first,) = _claim(rig.store, node, 1).runs
        (second,) = _enqueue(rig, "a", key="key")
        rig.now += 1
        other = _enqueue(rig, "a")
        assert [run.id for run in _claim(rig.store, node, 1).runs] == other
        rig.store.complete([rig.finished(first)])
        rig.now += 250
        assert [run.id for run in _claim(rig.store, node, 1).runs] == [second]

    def test_a_run_has_a_turn_however_it_comes_to_be_ready(self, rig: Rig) -> None:
        node = rig.node("task")
        _enqueue(rig, "a", key="key", delay=9000)
        rig.store.reschedule("task", "key", When(0))
        (run,) = _claim(rig.store, node, 9).runs
        rig.store.complete([rig.released(run)])
        (run,) = _claim(rig.store, node, 9).runs
        rig.store.complete([rig.finished(run, "failed")])
        rig.store.retry([rig.released(run)])
        assert _letters(rig, node, 9) == "a"
        for partition, delay in (("b", 9000), ("c", 0)):
            insert = _insert(rig, partition, key="other", delay=delay)
            rig.store.enqueue([replace(insert, max_delay=9000)], True)
        assert _letters(rig, node, 9) == "c"

    def test_a_claim_that_finds_only_emptied_partitions_says_to_ask_again(self, rig: Rig) -> None:
        node = rig.node("task")
        for run_id in _enqueue(rig, [str(number) for number in range(20)]):
            rig.store.cancel(run_id, "no longer wanted")
        _enqueue(rig, "a")
        claimed = _claim(rig.store, node, 1)
        assert (claimed.runs, claimed.ask_again) == ([], {PARENT: START})
        assert _letters(rig, node, 1) == "a"

    def test_only_a_live_node_that_declares_the_task_takes_its_runs(self, rig: Rig) -> None:
        other, dead, node = rig.node("other"), rig.node("task"), rig.node("task")
        rig.store.end_node(dead.id, "dead", None)
        _enqueue(rig, "a")
        assert [_letters(rig, each, 9) for each in (other, dead, node)] == ["", "", "a"]

    def test_names_are_kept_apart_and_may_be_long(self, rig: Rig) -> None:
        names, job = [*AWKWARD_NAMES, "", "🕗" * LONGEST_PARTITION], "🕗" * LONGEST_NAME
        node, parent = rig.node(job), f"task:partitioned/-1000/10/heavy/={job}"
        _enqueue(rig, names * 2, LAST, job=job, parent=parent)
        rules = PartitionRules(job, True, 1, Rate(1, 1000))
        runs = rig.store.claim(node, [ClaimRequest(parent, 99, job, partitions=rules)]).runs
        assert sorted(_partitions(runs)) == sorted(names)
        assert rig.store.complete([rig.finished(run, "failed") for run in runs]) == []

    def test_listings_give_a_tasks_partitions_as_one_queue(self, rig: Rig) -> None:
        late, early = _enqueue(rig, "a", delay=9), _enqueue(rig, "b")
        _enqueue(rig, "a", LAST, job="task 2")
        rig.enqueue("task", None)
        queue, other = all_partitions("task"), all_partitions("task 2")
        sizes = QueueSize(QUEUE, START, 1, 1), QueueSize(queue, START, 1, 2)
        assert rig.store.queue_sizes(9) == [*sizes, QueueSize(other, START, 1, 1)]
        assert [run.id for run in rig.store.waiting(queue, None, 9)] == early + late
        assert [run.id for run in rig.store.waiting(queue, (START, early[0]), 9)] == late


class OrderContract(ContractBase):
    """Partitions whose runs have positions."""

    def _next(self, rig: Rig, node: Node, parent: str = PARENT) -> list[Run]:
        job = "old" if parent == "of old" else "task"
        rules = PartitionRules(job, is_ordered=True, concurrency=1)
        request = ClaimRequest(parent, 9, "task", aliases=("old",), partitions=rules)
        return rig.store.claim(node, [request]).runs

    def test_runs_go_one_at_a_time_in_the_order_of_their_enqueueing(self, rig: Rig) -> None:
        node = rig.node("task")
        # Neither their ids nor the clock has that order.
        ids = _enqueue(rig, "aaaa", LAST)
        rig.now -= 500
        ids += _enqueue(rig, "aa", LAST)
        rig.now += 500
        (front,) = rig.store.fronts([range_of_ordered("task", "a")], 3)
        assert [run.id for run in front] == ids[:3]
        for run_id in ids:
            (run,) = self._next(rig, node)
            assert (run.id, self._next(rig, node)) == (run_id, [])
            rig.store.complete([rig.finished(run)])

    def test_a_run_that_is_not_ready_holds_those_behind_it(self, rig: Rig) -> None:
        node = rig.node("task")
        first, second, other = _enqueue(rig, "aab", LAST)
        run, _ = self._next(rig, node)
        rig.store.complete([rig.released(run, ready_at=START + 100)])
        assert (run.id, self._next(rig, node)) == (first, [])
        rig.now += 100
        (run,) = self._next(rig, node)
        rig.store.complete([rig.finished(run, "failed")])
        assert [run.id, *(each.id for each in self._next(rig, node))] == [first, second]
        assert rig.fate(other) == ("running", None)

    def test_the_next_run_goes_when_a_pending_one_ends(self, rig: Rig) -> None:
        node = rig.node("task")
        inserts = [_insert(rig, each, LAST, key=each, delay=9000) for each in "abcd"]
        inserts[2] = replace(inserts[2], expires=0, when=When(1))
        by_id, _, expiring, _ = rig.store.enqueue(inserts, True)
        behind = _enqueue(rig, "abcd", LAST)
        assert self._next(rig, node) == []
        rig.store.cancel(by_id, "no longer wanted")
        rig.store.cancel_by_key("task", "b")
        _enqueue(rig, "d", LAST, key="d", delay=9000)
        rig.now += 2
        outcomes = [rig.finished(run, "skipped") for run in rig.store.expired(9).runs]
        assert rig.store.expire(outcomes, {}) == [expiring]
        assert sorted(run.id for run in self._next(rig, node)) == sorted(behind)

    def test_the_order_spans_parent_queues_and_old_names(self, rig: Rig) -> None:
        node = rig.node("task", "old")
        ids = _enqueue(rig, "a", LAST, job="old", parent="of old")
        rig.now += 1
        ids += _enqueue(rig, "a", LAST) + _enqueue(rig, "a", LAST, parent="urgent")
        parents = ["of old", PARENT, "urgent"]
        for run_id, parent in zip(ids, parents, strict=True):
            assert [self._next(rig, node, each) for each in parents if each != parent] == [[], []]
            (run,) = self._next(rig, node, parent)
            assert run.id == run_id
            rig.store.complete([rig.finished(run)])

    def test_a_run_behind_one_of_another_name_is_not_forgotten(self, rig: Rig) -> None:
        node = rig.node("task", "old")
        (first,) = _enqueue(rig, "a", LAST, job="old", parent="of old")
        rig.now += 1
        behind = _enqueue(rig, "a", LAST)
        assert self._next(rig, node) == []
        rig.store.cancel(first, "no longer wanted")
        rig.now += 5000
        assert [run.id for run in self._next(rig, node)] == behind

    def test_a_debounced_run_keeps_its_position(self, rig: Rig) -> None:
        node = rig.node("task")
        for _ in range(2):
            insert = replace(_insert(rig, "a", LAST, key="key"), max_delay=100)
            (first,) = rig.store.enqueue([insert], True)
            _enqueue(rig, "a", LAST)
        assert [run.id for run in self._next(rig, node)] == [first]

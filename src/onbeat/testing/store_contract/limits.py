"""The contract for rates, holds, expiry, debouncing and unique keys."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from onbeat._core.limits import HELD_TASKS, LimitEntry, Rate, unique_keys
from onbeat._core.operations import (
    ClaimRequest,
    ClaimResult,
    Effects,
    ExpiredRuns,
    InsertParams,
    When,
)
from onbeat._core.records import FINISHED_STATES, KvEntry, Node, Run
from onbeat.stores.protocols import Store
from onbeat.testing.store_contract.rig import QUEUE, START, ContractBase, Rig


def _enqueue(rig: Rig, key: str | None = None, delay: int = 0, **options: Any) -> str:
    insert = replace(rig.insert_params("task", key, delay), **options)
    return rig.store.enqueue([insert], True)[0]


def _backlog(rig: Rig, size: int, job: str = "task") -> None:
    rig.store.enqueue([rig.insert_params(job, None) for _ in range(size)], True)


def _claim(store: Store, node: Node, limit: int, rate: Rate, **fields: Any) -> ClaimResult:
    return store.claim(node, [replace(ClaimRequest(QUEUE, limit, "task", rate=rate), **fields)])


def _read(rig: Rig, run_id: str) -> Run:
    run = rig.store.run(run_id)
    assert run
    return run


class RatesContract(ContractBase):
    """Rates and holds of whole tasks."""

    def test_no_period_holds_more_starts_than_the_rate(self, rig: Rig) -> None:
        node, rate, answers = rig.node("task"), Rate(5, 1000), []
        _backlog(rig, 20)
        for at, limit in [(0, 2), (400, 9), (999, 9), (1000, 9), (1399, 9), (1400, 1), (9000, 9)]:
            rig.now = START + at
            claimed = _claim(rig.store, node, limit, rate)
            answers.append((len(claimed.runs), claimed.ask_again.get(QUEUE, START) - START))
        assert answers == [(2, 0), (3, 1000), (0, 1000), (2, 1400), (0, 1400), (1, 0), (5, 10_000)]

    def test_a_rate_holds_when_nodes_race(self, rig: Rig) -> None:
        nodes = [rig.node("task") for _ in range(6)]
        _backlog(rig, 40)
        claims = rig.race([partial(_claim, node=node, limit=4, rate=Rate(9, 50)) for node in nodes])
        assert sum(len(each.runs) for each in claims) == 9

    def test_a_large_rate_is_nearly_reached_and_kept_in_little_room(self, rig: Rig) -> None:
        node, rate, starts = rig.node("task"), Rate(100, 640), []
        _backlog(rig, 200)
        for step in range(220):
            rig.now = START + 4 * step
            starts += [rig.now] * len(_claim(rig.store, node, 1, rate).runs)
        gaps = [later - earlier for earlier, later in zip(starts, starts[100:], strict=False)]
        assert (len(gaps), min(gaps)) == (60, 640)
        (log,) = rig.store.limit_entries([("starts", "task")])
        assert len(log.text.split()) < 100

    def test_starts_under_an_old_name_count(self, rig: Rig) -> None:
        node, rate = rig.node("task", "old"), Rate(3, 1000)
        _backlog(rig, 2, "old")
        assert len(_claim(rig.store, node, 9, rate, job="old").runs) == 2
        _backlog(rig, 5)
        assert len(_claim(rig.store, node, 9, rate, aliases=("old",)).runs) == 1

    def test_a_step_back_of_the_clock_costs_a_rate_only_one_period(self, rig: Rig) -> None:
        node, rate = rig.node("task"), Rate(1, 1000)
        _backlog(rig, 1)
        assert _claim(rig.store, node, 9, rate).runs
        rig.now -= 3_600_000
        _backlog(rig, 1)
        assert _claim(rig.store, node, 9, rate).ask_again == {QUEUE: rig.now + 1000}
        rig.now += 1000
        assert _claim(rig.store, node, 9, rate).runs

    def test_an_expired_run_uses_none_of_a_rate(self, rig: Rig) -> None:
        node, rate = rig.node("task"), Rate(1, 1000)
        expired = _enqueue(rig, expires=5)
        rig.now += 6
        fresh = _enqueue(rig)
        first, second = (_claim(rig.store, node, 9, rate) for _ in range(2))
        assert ([run.id for run in first.runs], first.ask_again) == ([expired], {QUEUE: rig.now})
        assert [run.id for run in second.runs] == [fresh]

    def test_a_hold_stops_its_task_until_its_end_and_is_never_shortened(self, rig: Rig) -> None:
        node = rig.node("task")
        _backlog(rig, 3)
        for run, length in zip(rig.claim(node, 2), (500, 100), strict=True):
            effects = Effects(holds=(LimitEntry(HELD_TASKS, "task", START + length),))
            rig.store.complete([rig.finished(run)], {run.id: effects})
        rig.now += 499
        plain, renamed = ClaimRequest(QUEUE, 9, "task"), ClaimRequest(QUEUE, 9, "new", 5, ("task",))
        assert rig.store.claim(node, [plain]).runs == rig.store.claim(node, [renamed]).runs == []
        assert _claim(rig.store, node, 9, Rate(9, 1)).ask_again == {QUEUE: START + 500}
        rig.now += 1
        assert len(rig.store.claim(node, [plain]).runs) == 1

    def test_entries_lapse_and_are_pruned(self, rig: Rig) -> None:
        node = rig.node("task")
        _backlog(rig, 1)
        (run,) = rig.claim(node)
        holds = tuple(LimitEntry("bucket", f"é {n}", START + n) for n in (1, 2, 3))
        rig.store.complete([rig.finished(run)], {run.id: Effects(holds=holds)})
        keys = [(each.bucket, each.key) for each in holds]
        assert rig.store.prune_limit_entries(9) == 0
        rig.now += 2
        assert rig.store.limit_entries([*keys, ("other", "é 3")]) == [holds[2]]
        assert [rig.store.prune_limit_entries(1) for _ in range(3)] == [1, 1, 0]
        assert rig.store.limit_entries(keys) == [holds[2]]


class ExpiryContract(ContractBase):
    """Pending runs that may only start until a time."""

    def test_expired_runs_are_listed_earliest_first(self, rig: Rig) -> None:
        assert rig.store.expired(9) == ExpiredRuns(START, [], None)
        late, early = _enqueue(rig, delay=10, expires=20), _enqueue(rig, expires=20)
        _enqueue(rig)
        rig.now += 20
        assert rig.store.expired(9) == ExpiredRuns(rig.now, [], START + 20)
        rig.now += 11
        assert [run.id for run in rig.store.expired(9).runs] == [early, late]
        assert rig.store.expired(1) == ExpiredRuns(rig.now, [_read(rig, early)], START + 20)

    def test_only_a_pending_run_expires(self, rig: Rig) -> None:
        node = rig.node("task")
        _enqueue(rig, expires=20)
        _enqueue(rig, "cancelled", expires=20)
        rig.store.cancel_by_key("task", "cancelled")
        (run,) = rig.claim(node)
        rig.now += 50
        assert (run.finished, rig.store.expired(9).earliest) == (START + 20, None)
        assert rig.store.expire([rig.finished(run, "skipped")], {}) == []
        rig.store.complete([rig.released(run)])
        assert rig.store.expired(9).runs == [rig.released(run)]

    def test_a_run_is_expired_once_with_its_effects(self, rig: Rig) -> None:
        run_id = _enqueue(rig, "key", expires=20)
        outcome = replace(_read(rig, run_id), state="skipped", finished=START + 21)
        effects = {run_id: Effects(kv_entries=(KvEntry("bucket", "key", "text"),))}
        assert rig.store.expire([outcome], effects) == []
        rig.now += 21
        assert rig.store.expire([replace(outcome, token=7)], effects) == []
        assert rig.kv_entries("bucket") == {}
        answers = rig.race([lambda store: store.expire([outcome], effects)] * 3)
        assert sorted(answers) == [[], [], [run_id]]
        assert (rig.runs(), rig.kv_entries("bucket")) == ([outcome], {"key": "text"})
        assert rig.store.pending_id("task", "key") is None

    def test_rescheduling_moves_the_expiry(self, rig: Rig) -> None:
        run_id = _enqueue(rig, "key", 100, expires=20)
        for delay in (500, 300):
            rig.store.reschedule("task", "key", When(delay))
            assert _read(rig, run_id).finished == START + delay + 20
            assert rig.store.expired(9).earliest == START + delay + 20


class DebounceContract(ContractBase):
    """Enqueues with `max_delay`."""

    def test_a_stream_of_calls_is_one_run_with_the_last_arguments(self, rig: Rig) -> None:
        ids, dues = set(), []
        for number in range(5):
            rig.now = START + 20 * number
            run = rig.run("task", key="key", payload=f"[{number}]")
            ids.update(rig.store.enqueue([InsertParams(run, When(30), max_delay=60)], True))
            dues += [each.due - START for each in rig.runs()]
        (run,) = rig.claim(rig.node("task"))
        assert ({run.id}, run.payload, run.started) == (ids, "[4]", rig.now)
        assert dues == [30, 50, 60, 60, 60]
        assert _read(rig, _enqueue(rig, "key", 30, max_delay=60)).due == rig.now + 30

    def test_racing_calls_leave_no_cancelled_run(self, rig: Rig) -> None:
        inserts = [replace(rig.insert_params("task", "key", 30), max_delay=60) for _ in range(6)]
        ids = rig.race([partial(_enqueue_one, insert) for insert in inserts])
        assert {run.id for run in rig.runs()} == set(ids)
        assert len(set(ids)) == 1

    def test_the_last_call_decides_the_expiry(self, rig: Rig) -> None:
        run_id = _enqueue(rig, "key", 10, max_delay=10, expires=5)
        rig.now += 100
        _enqueue(rig, "key", 10, max_delay=10, expires=5)
        assert (_read(rig, run_id).due, rig.store.expired(9).earliest) == (START + 10, START + 105)
        rig.store.cancel_by_key("task", "key")
        assert _read(rig, run_id).started is None


class UniqueKeysContract(ContractBase):
    """Enqueues with `unique_for`."""

    def test_a_key_stands_for_its_run_while_that_waits_runs_or_has_succeeded(
        self, rig: Rig
    ) -> None:
        node, first = rig.node("task"), _enqueue(rig, "key", unique_for=100)
        assert _enqueue(rig, "key", unique_for=100) == first
        (run,) = rig.claim(node)
        assert _enqueue(rig, "key", unique_for=100) == first
        rig.store.complete([rig.finished(run)])
        rig.store.delete_history([first])
        rig.now += 99
        assert (_enqueue(rig, "key", unique_for=100), rig.runs()) == (first, [])
        assert _enqueue(rig, "Key", unique_for=100) != first
        rig.now += 1
        second = _enqueue(rig, "key", unique_for=100)
        assert second != first
        assert _enqueue(rig, "key", unique_for=100) == second

    def test_a_run_that_ends_without_success_frees_its_key(self, rig: Rig) -> None:
        node, entry = rig.node("task"), [(unique_keys("task"), "key")]
        for state in set(FINISHED_STATES) - {"succeeded"}:
            _enqueue(rig, "key", unique_for=100)
            assert rig.store.limit_entries(entry)
            rig.store.complete([rig.finished(run, state) for run in rig.claim(node)])
            assert rig.store.limit_entries(entry) == []
        rig.store.cancel(_enqueue(rig, "key", unique_for=100), "no longer wanted")
        assert rig.store.limit_entries(entry) == []
        _enqueue(rig, "key", unique_for=100)
        rig.store.cancel_by_key("task", "key")
        assert rig.store.limit_entries(entry) == []
        run = _read(rig, _enqueue(rig, "key", unique_for=100, expires=1))
        rig.now += 2
        rig.store.expire([rig.finished(run, "skipped")], {})
        assert rig.store.limit_entries(entry) == []

    def test_an_earlier_run_does_not_free_the_key_of_a_later(self, rig: Rig) -> None:
        node = rig.node("task")
        _enqueue(rig, "key", unique_for=100)
        (first,) = rig.claim(node)
        rig.now += 100
        second = _enqueue(rig, "key", unique_for=100)
        rig.store.complete([rig.finished(first, "failed")])
        assert _enqueue(rig, "key", unique_for=100) == second

    def test_a_key_stands_for_the_pending_run_that_was_kept(self, rig: Rig) -> None:
        kept = _enqueue(rig, "key")
        assert _enqueue(rig, "key", unique_for=100, keep=True) == kept
        assert _enqueue(rig, "key", unique_for=100) == kept

    def test_of_racing_producers_one_adds_its_run(self, rig: Rig) -> None:
        for _ in range(2):
            inserts = [replace(rig.insert_params("task", "key"), unique_for=50) for _ in range(6)]
            ids = rig.race([partial(_enqueue_one, insert) for insert in inserts])
            assert {run.id for run in rig.runs("task", "pending")} == set(ids)
            rig.now += 50
        assert sorted(run.state for run in rig.runs()) == ["cancelled", "pending"]


def _enqueue_one(insert: InsertParams, store: Store) -> str:
    return store.enqueue([insert], True)[0]

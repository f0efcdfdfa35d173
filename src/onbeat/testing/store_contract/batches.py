"""The contract for batches and steps: guarded enqueues, members, and a run's own writes."""

from functools import partial
from random import Random
from typing import Any

from msgspec.structs import replace

from onbeat._core.batches import MOST_MEMBERS, member_id, new_batch_id
from onbeat._core.operations import InsertParams, When
from onbeat._core.records import KvEntry, Run
from onbeat._shared.batches import StoredBatch, count_members, read_results
from onbeat.stores.protocols import Store
from onbeat.testing.store_contract.rig import AWKWARD_TEXT, ContractBase, Rig


def _add_members(
    rig: Rig, count: int, expires: int | None = None, **fields: Any
) -> tuple[str, list[str]]:
    batch = new_batch_id(rig.now, Random())
    ids = [member_id(batch, index) for index in range(count)]
    rig.store.enqueue(
        [
            InsertParams(rig.run("task", id=each, **fields), When(0), expires=expires)
            for each in ids
        ],
        True,
    )
    return batch, ids


def _live(rig: Rig, batch: str) -> list[str]:
    span = member_id(batch, 0), member_id(batch, MOST_MEMBERS)
    found = rig.store.live_ids(*span, 10_000)
    assert rig.store.count_live(*span) == len(found)
    return found[::-1]


def _counts(rig: Rig, batch: str, total: int) -> tuple[int, int, int]:
    return count_members(rig.store, StoredBatch(batch, "running", 0, total=total))


class BatchesContract(ContractBase):
    """Enqueueing under a guard, finding a batch's live members, and keeping their successes."""

    def test_runs_and_entries_are_written_only_if_the_guard_holds(self, rig: Rig) -> None:
        absent, first = KvEntry("t", "guard", None), KvEntry("t", "guard", AWKWARD_TEXT)
        inserts = [rig.insert_params("task", key) for key in (None, "key")]
        assert rig.store.enqueue_if(first, [first], inserts) == absent
        assert (rig.runs(), rig.kv_entries("t")) == ([], {})
        assert rig.store.enqueue_if(absent, [first, KvEntry("t", "other", "1")], inserts) is None
        late = [rig.insert_params("task", None)]
        for guard in (absent, replace(first, text=AWKWARD_TEXT.upper())):
            assert rig.store.enqueue_if(guard, [KvEntry("t", "other", "2")], late) == first
        assert {run.id for run in rig.runs()} == {each.run.id for each in inserts}
        assert rig.kv_entries("t") == {"guard": AWKWARD_TEXT, "other": "1"}
        assert rig.store.enqueue_if(first, [absent, KvEntry("t", "other", None)], []) is None
        assert rig.store.enqueue_if(absent, [], []) is None
        assert rig.kv_entries("t") == {}

    def test_one_of_many_with_the_same_guard_enqueues(self, rig: Rig) -> None:
        def contend(guard: KvEntry, number: int, store: Store) -> KvEntry | None:
            entry = replace(guard, text=f"{guard.text} {number}")
            return store.enqueue_if(guard, [entry], [rig.insert_params("task", None)])

        for count in (1, 2):
            guard = KvEntry("t", "guard", rig.kv_entries("t").get("guard"))
            answers = rig.race([partial(contend, guard, number) for number in range(6)])
            assert (answers.count(None), len(rig.runs())) == (1, count)

    def test_live_members_are_listed_downwards_within_their_range(self, rig: Rig) -> None:
        _add_members(rig, 3)
        _, ids = _add_members(rig, 20)
        assert rig.store.live_ids(ids[2], ids[17], 3) == [ids[16], ids[15], ids[14]]
        assert rig.store.live_ids(ids[2], ids[4], 9) == [ids[3], ids[2]]
        assert (rig.store.count_live(ids[2], ids[17]), rig.store.count_live(ids[2], ids[2])) == (
            15,
            0,
        )

    def test_a_member_is_live_until_it_ends_in_any_way(self, rig: Rig) -> None:
        node, (batch, ids) = rig.node("task"), _add_members(rig, 4)
        succeeded, failed, released = rig.claim(node, 3)
        assert _live(rig, batch) == ids
        dead_letter = replace(rig.finished(failed, "failed"), dead_letter=True)
        rig.store.complete([rig.finished(succeeded), dead_letter, rig.released(released)])
        rig.store.cancel(ids[3], "cancelled")
        assert (_live(rig, batch), _counts(rig, batch, 4)) == ([ids[2]], (1, 2, 1))
        rig.store.retry([rig.released(failed)])
        assert (_live(rig, batch), _counts(rig, batch, 4)) == (ids[1:3], (1, 1, 2))

        replaced, _ = _add_members(rig, 1, key="key")
        rig.enqueue("task", "key")
        expired, (run_id,) = _add_members(rig, 1, expires=1)
        rig.now += 2
        rig.store.expire(
            [rig.finished(run, "skipped") for run in rig.runs() if run.id == run_id], {}
        )
        assert _live(rig, replaced) == _live(rig, expired) == []

    def test_successes_outlast_the_history_in_the_order_of_the_calls(self, rig: Rig) -> None:
        node, (batch, ids) = rig.node("task"), _add_members(rig, 600)
        results = [None, '"é🕗 \\n \\\\ %(x)s"', f'"{"x" * 5000}"', *map(str, range(3, 600))]
        claimed = zip(rig.claim(node, 600), results, strict=True)
        outcomes = [replace(rig.finished(run), result=result) for run, result in claimed]
        for some in (outcomes[301:], outcomes[1:301:2], outcomes[:1], outcomes[2:301:2]):
            assert rig.store.complete(some) == []
        rig.store.delete_history(ids)
        expected = [(index, "task", result or "") for index, result in enumerate(results)]
        assert (list(read_results(rig.store, batch)), _counts(rig, batch, 600)) == (
            expected,
            (600, 0, 0),
        )

    def test_a_stale_or_repeated_success_is_not_kept(self, rig: Rig) -> None:
        node, (batch, _) = rig.node("task"), _add_members(rig, 40)
        outcomes = [replace(rig.finished(run), result="1") for run in rig.claim(node)]
        stale = replace(outcomes[1], token=outcomes[1].token + 1)
        assert rig.store.complete(outcomes[:1]) == []
        assert set(rig.store.complete([outcomes[0], stale, *outcomes[2:]])) == {
            outcomes[0].id,
            stale.id,
        }
        assert [index for index, _, _ in read_results(rig.store, batch)] == [0, *range(2, 40)]
        assert _counts(rig, batch, 40) == (39, 0, 1)

    def test_successes_that_are_written_at_once_are_all_kept(self, rig: Rig) -> None:
        node, (batch, _) = rig.node("task"), _add_members(rig, 600)
        outcomes = list(map(rig.finished, rig.claim(node, 600)))

        def complete(first: int, store: Store) -> list[str]:
            return store.complete(outcomes[first::6][:: 1 if first % 2 else -1])

        assert rig.race([partial(complete, first) for first in range(6)]) == [[]] * 6
        assert [index for index, _, _ in read_results(rig.store, batch)] == list(range(600))
        assert _counts(rig, batch, 600) == (600, 0, 0)


class StepsContract(ContractBase):
    """Entries that a run writes under its token."""

    def test_only_the_holder_of_a_run_writes_for_it(self, rig: Rig) -> None:
        def write(run_as_claimed: Run, text: str) -> bool:
            return rig.store.write_kv_for(run_as_claimed, [KvEntry("t", "step", text)])

        node = rig.node("task")
        rig.enqueue("task", None)
        (first,) = rig.claim(node)
        assert write(first, AWKWARD_TEXT)
        rig.store.complete([rig.released(first)])
        assert not write(first, "pending")
        (second,) = rig.claim(node)
        assert not write(first, "stale")
        assert rig.kv_entries("t") == {"step": AWKWARD_TEXT}
        assert write(second, "second")
        rig.store.complete([rig.finished(second)])
        assert (write(second, "finished"), rig.kv_entries("t")) == (False, {"step": "second"})

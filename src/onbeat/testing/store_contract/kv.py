"""The contract for key-value entries, and for the effects that are written with a completion."""

from functools import partial

import pytest
from msgspec.structs import replace

from onbeat._core.operations import Effects, Envelope
from onbeat._core.records import KvEntry
from onbeat.stores.protocols import UNSCHEDULED, Store
from onbeat.testing.store_contract.rig import AWKWARD_NAMES, AWKWARD_TEXT, ContractBase, Rig


class KeyValueContract(ContractBase):
    """Writing and listing entries, alone or as a run's effects."""

    def test_entries_are_written_replaced_and_deleted(self, rig: Rig) -> None:
        rig.store.write_kv([KvEntry(bucket, key, "old") for bucket in "tu" for key in "abc"])
        rig.store.write_kv(
            [KvEntry("t", "a", ""), KvEntry("t", "b", None), KvEntry("t", "z", None)]
        )
        assert rig.kv_entries("t") == {"a": "", "c": "old"}
        assert (rig.kv_entries("u"), rig.kv_entries("unknown")) == (dict.fromkeys("abc", "old"), {})
        assert rig.open("elsewhere").kv_entries("t", "", 9) == []

    def test_the_later_of_two_entries_holds(self, rig: Rig) -> None:
        writes = [("a", "2"), ("b", "1"), ("c", None), ("a", "1"), ("b", None), ("c", "1")]
        rig.store.write_kv([KvEntry("bucket", key, text) for key, text in writes])
        assert rig.kv_entries("bucket") == {"a": "1", "c": "1"}

    def test_entries_are_only_text_and_are_paged_in_order_of_code_points(self, rig: Rig) -> None:
        names = sorted([*AWKWARD_NAMES, "", "\t", "a\t", "a\n"])
        entries = {t: [KvEntry(t, key, t + AWKWARD_TEXT + key) for key in names] for t in names[1:]}
        rig.store.write_kv([entry for bucket in entries.values() for entry in bucket[::-1]])
        assert {bucket: rig.store.kv_entries(bucket, "", 99) for bucket in entries} == entries
        for at, first in enumerate(names):
            assert rig.store.kv_entries("a", first, 3) == entries["a"][at : at + 3]
        assert [entry.key for entry in rig.store.kv_entries("a", "~", 9)] == ["á", "报告🕗"]

    def test_the_longest_entries_fit(self, rig: Rig) -> None:
        bucket, stem = "🕗" * 255, "🕘" * 254
        entries = [
            KvEntry(bucket, stem + "🕙", 'é\\"' * 2**18),
            KvEntry(bucket, stem + "🕚", "x" * 2**20),
        ]
        rig.store.write_kv(entries)
        # Compared here, to spare pytest a diff of megabytes.
        same = rig.store.kv_entries(bucket, "", 9) == entries
        assert same

    def test_a_batch_may_have_thousands_of_entries(self, rig: Rig) -> None:
        entries = [KvEntry("bucket", f"{number:04}", "text") for number in range(2100)]
        rig.store.write_kv(entries)
        assert rig.store.kv_entries("bucket", "", 5000) == entries
        rig.store.write_kv([replace(entry, text=None) for entry in entries])
        assert rig.kv_entries("bucket") == {}

    def test_effects_are_written_once_and_only_for_accepted_runs(self, rig: Rig) -> None:
        node = rig.node("job")
        rig.fire(node, *(rig.run("job", due) for due in range(5)))
        ended, returned, stale, plain, absent = rig.claim(node)
        outcomes = [rig.finished(run) for run in (ended, plain, replace(stale, token=0))]
        outcomes.append(rig.released(returned))
        effects = {
            run.id: Effects((Envelope("job", f"{run.id}\n"),), (KvEntry("bucket", run.id, "text"),))
            for run in (ended, returned, stale, absent)
        }
        assert rig.store.complete(outcomes, effects) == [stale.id]
        job = rig.job("job")
        assert sorted(job.schedule_state.split()) == sorted([ended.id, returned.id])
        assert job.wake_at == rig.now
        assert rig.kv_entries("bucket") == {ended.id: "text", returned.id: "text"}
        rig.store.write_kv([KvEntry("bucket", ended.id, None)])
        assert len(rig.store.complete(outcomes, effects)) == 4
        assert (rig.job("job"), rig.kv_entries("bucket")) == (job, {returned.id: "text"})

    def test_effects_enqueue_their_runs_once_and_only_for_accepted_runs(self, rig: Rig) -> None:
        node = rig.node("job", "follower")
        rig.fire(node, *(rig.run("job", due) for due in range(3)))
        held = failed, unscheduled, stale = rig.claim(node)
        rig.store.cancel(unscheduled.id, UNSCHEDULED)
        outcomes = [rig.finished(run, "failed") for run in (failed, unscheduled)]
        outcomes.append(rig.finished(replace(stale, token=0), "failed"))
        effects = {run.id: Effects(runs=(rig.run("follower", payload=run.id),)) for run in held}
        assert rig.store.complete(outcomes, effects) == [stale.id]
        assert len(rig.store.complete(outcomes, effects)) == 3
        assert rig.store.run(effects[failed.id].runs[0].id) == effects[failed.id].runs[0]
        claimed = [run.payload or "" for run in rig.claim(node)]
        assert sorted(claimed) == sorted([failed.id, unscheduled.id])

    def test_the_effects_of_a_cancel_enqueue_their_runs(self, rig: Rig) -> None:
        node, follower = rig.node("task", "follower"), rig.run("follower")
        rig.store.cancel(rig.enqueue("task", None), "why", Effects(runs=(follower,)))
        assert [run.id for run in rig.claim(node)] == [follower.id]

    def test_effects_may_reach_schedules_miss_jobs_and_delete_entries(self, rig: Rig) -> None:
        node = rig.node("task")
        rig.schedule("task", "key")
        rig.store.write_kv([KvEntry("bucket", "old", "text")])
        rig.enqueue("task", "key")
        (run,), firing = rig.claim(node), rig.firing("task", [], key="key")
        messages = (
            Envelope("task", "b", "key"),
            Envelope("unknown", "x"),
            Envelope("task", "a", "key"),
        )
        effects = {run.id: Effects(messages, (KvEntry("bucket", "old", None),))}
        assert rig.store.complete([rig.finished(run)], effects) == []
        assert (rig.job("task", "key").schedule_state, rig.kv_entries("bucket")) == ("ba", {})
        assert rig.apply(firing).applied == []


class SwappingContract(ContractBase):
    """Entries that are written only if another is as it was read."""

    def test_a_swap_needs_exactly_the_guards_text(self, rig: Rig) -> None:
        rig.store.write_kv([KvEntry("t", "guard", "á"), KvEntry("u", "old", "text")])
        entries = [
            KvEntry("t", "guard", AWKWARD_TEXT),
            KvEntry("u", "old", None),
            KvEntry("u", "new", "1"),
        ]
        for wrong in (None, "", "a", "Á", "á "):
            assert rig.store.swap_kv(KvEntry("t", "guard", wrong), entries) is False
        assert (rig.kv_entries("t"), rig.kv_entries("u")) == ({"guard": "á"}, {"old": "text"})
        assert rig.store.swap_kv(KvEntry("t", "guard", "á"), entries) is True
        assert (rig.kv_entries("t"), rig.kv_entries("u")) == ({"guard": AWKWARD_TEXT}, {"new": "1"})
        assert rig.store.swap_kv(entries[0], [KvEntry("t", "guard", None)])
        assert rig.kv_entries("t") == {}

    def test_an_absent_guard_is_not_an_empty_one(self, rig: Rig) -> None:
        absent, empty = KvEntry("bucket", "", None), KvEntry("bucket", "", "")
        assert not rig.store.swap_kv(empty, [empty])
        assert rig.kv_entries("bucket") == {}
        assert rig.store.swap_kv(absent, [empty])
        assert not rig.store.swap_kv(absent, [absent])
        assert rig.store.swap_kv(empty, [])
        assert rig.kv_entries("bucket") == {"": ""}
        assert rig.open(f"{rig.namespace}_other").swap_kv(absent, [])

    @pytest.mark.parametrize("text", [None, "text"])
    def test_a_guard_that_is_not_rewritten_stays(self, rig: Rig, text: str | None) -> None:
        guard = KvEntry("bucket", "guard", text)
        rig.store.write_kv([guard])
        before = rig.kv_entries("bucket")
        assert rig.store.swap_kv(
            guard, [KvEntry("bucket", "key", "1"), KvEntry("bucket", "key", "2")]
        )
        assert rig.kv_entries("bucket") == before | {"key": "2"}

    @pytest.mark.parametrize("text", [None, "text"])
    def test_one_of_racing_swaps_wins(self, rig: Rig, text: str | None) -> None:
        guards = [KvEntry(f"bucket {number}", "guard", text) for number in range(5)]
        rig.store.write_kv(guards)

        def contend(name: str, store: Store) -> list[bool]:
            keys = ("a", "guard", name)
            return [
                store.swap_kv(g, [KvEntry(g.bucket, key, name) for key in keys]) for g in guards
            ]

        names = "uvwxyz"
        won = rig.race([partial(contend, name) for name in names])
        for at, guard in enumerate(guards):
            (winner,) = [name for name, each in zip(names, won, strict=True) if each[at]]
            assert rig.kv_entries(guard.bucket) == dict.fromkeys(("a", "guard", winner), winner)

    def test_a_swap_may_carry_megabytes(self, rig: Rig) -> None:
        guard = KvEntry("guards", "guard", "x" * 2**20)
        entries = [
            KvEntry("bucket", f"{number:04}", f"{number:04}" * 256) for number in range(1024)
        ]
        assert rig.store.swap_kv(KvEntry("guards", "guard", None), [guard])
        assert not rig.store.swap_kv(KvEntry("guards", "guard", "x" * (2**20 - 1) + "y"), entries)
        assert rig.kv_entries("bucket") == {}
        assert rig.store.swap_kv(guard, entries)
        # Compared here, to spare pytest a diff of megabytes.
        same = rig.store.kv_entries("bucket", "", 5000) == entries
        assert same

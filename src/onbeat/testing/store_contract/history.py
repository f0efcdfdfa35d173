"""Listing runs, and forgetting them."""

from itertools import product

from onbeat.model.operations import HistoryGroup
from onbeat.model.records import FINAL_STATES, RUN_STATES, Run
from onbeat.testing.store_contract.rig import START, Rig, Rigged


class HistoryContract(Rigged):
    def test_every_filter_pages_from_the_highest_position_down(self, rig: Rig) -> None:
        node = rig.node("a", "ab")
        dues = [9, 10, 10, START]
        final = [
            rig.finished(rig.run(job, due), state)
            for job, due, state in product(("a", "ab"), dues, FINAL_STATES)
        ]
        live = [rig.run(job, due) for job, due in product(("a", "ab"), dues * 2)]
        rig.fire(node, *final, *live)
        latest = {run.id: run for run in (*final, *live, *rig.claim(node, 9))}
        ordered = sorted(latest.values(), key=lambda run: (run.due, run.id), reverse=True)
        for job, state in product((None, "a", "unknown"), (None, *RUN_STATES)):
            listed: list[Run] = []
            while page := rig.store.runs(
                job, state, (listed[-1].due, listed[-1].id) if listed else None, 3
            ):
                assert len(page) <= 3
                listed += page
            assert listed == [
                run for run in ordered if job in (None, run.job) and state in (None, run.state)
            ]

    def test_pruning_goes_by_when_a_run_finished_and_spares_live_runs(self, rig: Rig) -> None:
        node = rig.node("job")
        old = [rig.run("job", state="failed", finished=START - 1) for _ in range(5)]
        kept = [rig.run("job", 2, state="succeeded", finished=START), rig.run("job", 1)]
        rig.fire(node, *old, *kept)
        assert [rig.store.prune_history(START, 3) for _ in range(3)] == [3, 2, 0]
        assert rig.runs() == rig.runs("job") == kept

    def test_trimming_keeps_the_highest_of_each_group_asked_for(self, rig: Rig) -> None:
        node = rig.node("a", "ab", "c")
        groups = [HistoryGroup(job, "succeeded") for job in ("a", "ab", "c")]
        groups.append(HistoryGroup("a", "failed"))
        for group in groups:
            rig.fire(
                node, *(rig.finished(rig.run(group.job, n), group.state) for n in range(8, 13))
            )
        trimmed = [groups[0], groups[2], HistoryGroup("unknown", "lost")]
        assert [rig.store.trim_history(trimmed, 2, 4) for _ in range(3)] == [4, 2, 0]
        kept = [[run.due for run in rig.runs(group.job, group.state)] for group in groups]
        assert kept == [[12, 11], [12, 11, 10, 9, 8]] * 2
        assert len(rig.runs()) == rig.store.prune_history(START + 1, 99) == 14

    def test_compacting_changes_no_record(self, rig: Rig) -> None:
        node = rig.node("job")
        rig.fire(node, rig.run("job"), rig.finished(rig.run("job")))
        before = rig.runs(), rig.job("job")
        rig.store.compact()
        assert (rig.runs(), rig.job("job")) == before

"""Manifests and jobs."""

from onbeat.model.operations import Amendment, JobChange
from onbeat.model.records import Job
from onbeat.stores.protocols import all_jobs
from onbeat.testing.store_contract.rig import AWKWARD_NAMES, START, Rig, Rigged


class CatalogContract(Rigged):
    def test_an_amendment_applies_whole(self, rig: Rig) -> None:
        manifests = {"m1": {"a": '{"x": 1}', "b": "ü"}, "empty": {}}
        jobs = [JobChange("a", "plan a", START, 5), JobChange("b", "plan b", None, START)]
        assert rig.amend(jobs=jobs, add=manifests)
        assert (rig.store.catalog().revision, rig.store.catalog().manifests) == (1, manifests)
        assert rig.store.members().manifests == ["empty", "m1"]
        assert rig.store.jobs("", 10) == [
            Job("a", "plan a", 1, 5, START),
            Job("b", "plan b", 1, START, None),
        ]

    def test_a_stale_amendment_changes_nothing(self, rig: Rig) -> None:
        rig.amend()
        assert not rig.store.amend(Amendment(0, [JobChange("a", "plan", 1, 1)], {"m": {"a": ""}}))
        assert (rig.store.catalog().manifests, rig.store.jobs("", 10)) == ({}, [])

    def test_one_of_many_first_amendments_wins(self, rig: Rig) -> None:
        amendment = Amendment(0, [JobChange("a", "plan", 1, 1)], {"m": {"a": ""}})
        assert sum(rig.race([lambda store: store.amend(amendment)] * 6)) == 1

    def test_changing_a_job_keeps_its_cursor_unless_one_is_given(self, rig: Rig) -> None:
        rig.amend(jobs=[JobChange(name, "old", 1, START) for name in "abc"])
        rig.amend(jobs=[JobChange("a", "new", None), JobChange("b", "new", 9, 7)])
        assert rig.store.jobs("", 10) == [
            Job("a", "new", 2, START, None),
            Job("b", "new", 2, 7, 9),
            Job("c", "old", 1, START, 1),
        ]

    def test_a_manifest_is_dropped_only_when_no_live_node_has_it(self, rig: Rig) -> None:
        node, other = rig.node("a"), rig.node("a")
        assert not rig.amend(drop=[node.manifest], jobs=[JobChange("a", "retired", None)])
        assert rig.job("a").plan == "plan"
        rig.store.end_node(node.id, "left", None)
        assert rig.amend(drop=[node.manifest])
        assert rig.store.catalog().manifests == {other.manifest: {"a": "definition"}}

    def test_jobs_are_paged_in_order_of_code_points(self, rig: Rig) -> None:
        rig.node(*AWKWARD_NAMES)
        assert [job.name for job in all_jobs(rig.store, page=4)] == sorted(AWKWARD_NAMES)

    def test_a_manifest_may_have_thousands_of_jobs(self, rig: Rig) -> None:
        names = [f"job {number:04}" for number in range(4500)]
        node = rig.node(*names)
        assert sorted(rig.store.catalog().manifests[node.manifest]) == names
        assert [job.name for job in rig.store.jobs("", 5000)] == names

    def test_listeners_hear_of_amendments_and_of_pending_runs(self, rig: Rig) -> None:
        listener = rig.open().listen()
        if listener is None:
            return
        try:
            node = rig.node("job")
            assert listener.wait(30) == {"jobs"}
            rig.fire(node, rig.run("job"))
            assert listener.wait(30) == {"runs"}
            (run,) = rig.claim(node)
            assert listener.wait(0) == set()
            rig.store.settle([rig.run("job", id=run.id, token=run.token)])
            assert listener.wait(30) == {"runs"}
        finally:
            listener.close()

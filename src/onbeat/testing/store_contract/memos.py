"""Memos, and the posts that are added to them."""

from functools import partial

from msgspec.structs import replace

from onbeat.model.operations import Fired, Firing, JobChange, Post
from onbeat.stores.protocols import Store
from onbeat.testing.store_contract.rig import AWKWARD_TEXT, BLOCKED, Rig, Rigged


class MemosContract(Rigged):
    def test_only_a_firing_with_a_memo_raises_the_version(self, rig: Rig) -> None:
        node = rig.node("job")
        for memo in (AWKWARD_TEXT * 3000, ""):
            version = rig.job("job").version
            rig.apply(rig.firing("job", [], memo=memo))
            written = rig.job("job")
            assert (written.memo == memo, written.version > version) == (True, True)
            rig.apply(rig.firing("job", [], wake_at=1))
            (taken,) = rig.store.take_due(node, 9, 500).jobs
            assert (taken.memo, taken.version) == (written.memo, written.version)
            assert rig.store.jobs("", 9) == [taken]

    def test_a_repeated_firing_that_only_changes_the_memo_does_nothing(self, rig: Rig) -> None:
        rig.node("job")
        for count in (1, 2):
            firing = rig.firing("job", [rig.run("job")], cursor=0, memo="the same")
            assert rig.apply(firing) == Fired([0], [])
            once = rig.job("job")
            assert rig.apply(firing) == Fired([], [])
            assert (rig.job("job"), len(rig.runs())) == (once, count)

    def test_posts_are_added_in_order_and_wake_the_job(self, rig: Rig) -> None:
        node = rig.node("job", "other")
        rig.schedule("job", "key")
        rig.apply(rig.firing("job", [], memo="own "), rig.firing("job", [], key="key"))
        rig.apply(rig.firing("other", []))
        before = rig.store.schedules("job", "", 9)
        rig.now += 5
        rig.store.post([Post("job", "z\n"), Post("job", AWKWARD_TEXT, "key"), Post("job", "a\n")])
        rig.store.post([Post("job", "z\n"), Post("unknown", "x"), Post("job", "x", "unknown")])
        after = rig.store.schedules("job", "", 9)
        for old, new, memo in zip(before, after, ["own z\na\nz\n", AWKWARD_TEXT], strict=True):
            assert new == replace(old, memo=memo, wake_at=rig.now, version=new.version)
            assert new.version > old.version
        assert len(rig.store.take_due(node, 9, 500).jobs) == 2
        assert rig.keys("unknown") == []
        rig.node("unknown")
        assert rig.job("unknown").memo == ""

    def test_a_post_defeats_a_firing_that_was_planned_before_it(self, rig: Rig) -> None:
        rig.node("job")
        firing = rig.firing("job", [rig.run("job")])
        rig.store.post([Post("job", "line")])
        assert rig.apply(firing) == rig.apply(replace(firing, memo="")) == Fired([], [])
        assert (rig.job("job").memo, rig.job("job").wake_at, rig.runs()) == ("line", rig.now, [])

    def test_an_amendment_keeps_the_memo_and_never_lowers_the_version(self, rig: Rig) -> None:
        rig.node("job")
        for _ in range(3):
            rig.store.post([Post("job", "x")])
        version = rig.job("job").version
        rig.amend(jobs=[JobChange("job", "new", None, 5)])
        assert (rig.job("job").memo, rig.job("job").version > version) == ("xxx", True)

    def test_no_line_is_lost_while_planners_empty_the_memo(self, rig: Rig) -> None:
        rig.node("job")
        lines = [f"{number:02}" for number in range(40)]

        def post(mine: list[str], store: Store) -> list[str]:
            for line in mine:
                store.post([Post("job", f"{line}\n")])
            return []

        def plan(rounds: int, store: Store) -> list[str]:
            read = []
            for _ in range(rounds):
                (job,) = store.jobs("", 1)
                firing = Firing("job", job.version, 0, 0, None, [], memo="")
                if store.fire(None, [firing], BLOCKED).applied:
                    read += job.memo.split()
            return read

        results = rig.race(
            [partial(post, lines[:20]), partial(post, lines[20:]), *[partial(plan, 20)] * 2]
        )
        read = [line for result in results for line in result]
        assert sorted(read + rig.job("job").memo.split()) == lines

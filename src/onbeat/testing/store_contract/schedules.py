"""The contract for dynamic schedules, which tasks are given at run time."""

from msgspec.structs import replace

from onbeat._core.operations import (
    CancelResult,
    ClaimRequest,
    DueJobs,
    DynamicSchedule,
    Envelope,
    FireResult,
    JobChange,
)
from onbeat._core.records import Job, Run
from onbeat.stores.protocols import REPLACED, Store
from onbeat.testing.store_contract.rig import (
    AWKWARD_NAMES,
    AWKWARD_TEXT,
    BLOCKED,
    QUEUE,
    START,
    ContractBase,
    Rig,
)


class SchedulesContract(ContractBase):
    """Dynamic schedules, and how their windows meet other runs of their key."""

    def test_a_new_schedule_starts_now_and_is_not_a_job(self, rig: Rig) -> None:
        rig.node("task")
        rig.now += 5
        for job in ("task", "undeclared"):
            rig.schedule(job, "key", stored_definition=AWKWARD_TEXT, payload=AWKWARD_TEXT * 2)
        task = Job("task", "stored", START, 0, START)
        schedule = Job("task", AWKWARD_TEXT, rig.now, rig.now, rig.now, "", "key", AWKWARD_TEXT * 2)
        assert rig.store.schedules("task", "", 9) == [task, schedule]
        assert rig.store.schedules("undeclared", "", 9) == [replace(schedule, name="undeclared")]
        assert rig.store.jobs("", 9) == [task]
        assert rig.store.catalog().revision == 1
        assert rig.open("elsewhere").schedules("task", "", 9) == []

    def test_a_schedule_keeps_its_place_unless_its_definition_differs(self, rig: Rig) -> None:
        cursors = {"ahead": START + 99, "behind": START + 1, "same": START + 1}
        rig.schedule("task", *cursors)
        rig.apply(
            *(
                rig.firing("task", [], key=k, cursor=at, schedule_state="m")
                for k, at in cursors.items()
            )
        )
        planned = [rig.firing("task", [], key=key) for key in cursors]
        rig.now += 10
        definitions = {"ahead": "Stored", "behind": "stored ", "same": "stored"}
        rig.store.put_schedules(
            [DynamicSchedule("task", key, stored, "[]") for key, stored in definitions.items()]
        )
        assert [replace(job, version=0) for job in rig.store.schedules("task", "", 9)] == [
            Job("task", "Stored", 0, START + 99, rig.now, "mrestarted\n", "ahead", "[]"),
            Job("task", "stored ", 0, rig.now, rig.now, "mrestarted\n", "behind", "[]"),
            Job("task", "stored", 0, START + 1, rig.now, "m", "same", "[]"),
        ]
        assert all(rig.job("task", firing.key).version > firing.version for firing in planned)
        assert rig.apply(*planned).applied == []

    def test_schedules_are_paged_in_order_of_code_points(self, rig: Rig) -> None:
        rig.node("a", "a ", "ab")
        for job in ("a", "a ", "ab"):
            rig.schedule(job, *AWKWARD_NAMES)
        keys = ["", *sorted(AWKWARD_NAMES)]
        for at, first in enumerate(keys):
            page = rig.store.schedules("a", first, 3)
            assert [(job.name, job.key) for job in page] == [("a", k) for k in keys[at : at + 3]]
        assert [job.key for job in rig.store.schedules("a", "~", 9)] == ["á", "报告🕗"]
        assert [job.name for job in rig.store.jobs("a", 1)] == ["a "]
        fired = rig.apply(*(rig.firing("a", [rig.run("a", key=k)], 1, key=k) for k in keys[1:]))
        assert fired == FireResult(list(range(13)), [])

    def test_a_dropped_schedule_fires_no_more(self, rig: Rig) -> None:
        node = rig.node("task")
        rig.schedule("task", "a", "A")
        rig.store.append_messages([Envelope("task", "line", "a")])
        firing = rig.firing("task", [rig.run("task", key="a")], key="a")
        assert not rig.open("elsewhere").drop_schedule("task", "a")
        assert [rig.store.drop_schedule("task", key) for key in "aab"] == [True, False, False]
        assert (rig.apply(firing), rig.keys("task")) == (FireResult([], []), ["", "A"])
        assert sorted(job.key for job in rig.store.acquire_due(node, 9, 500).jobs) == ["", "A"]
        rig.now += 100
        rig.schedule("task", "a")
        assert rig.job("task", "a") == Job(
            "task", "stored", rig.now, rig.now, rig.now, "", "a", "{}"
        )
        assert (rig.apply(firing), rig.runs()) == (FireResult([], []), [])

    def test_a_job_is_not_dropped_as_a_schedule(self, rig: Rig) -> None:
        rig.node("task")
        assert (rig.store.drop_schedule("task", ""), rig.keys("task")) == (False, [""])

    def test_a_schedule_state_and_schedules_are_moved(self, rig: Rig) -> None:
        node = rig.node("old", "new")
        rig.schedule("old", "a", "b", "c", stored_definition="theirs", payload="[1]")
        rig.schedule("new", "b", "c")
        cursors = {("old", "b"): START + 2, ("new", "b"): START + 1, ("new", "c"): START + 3}
        rig.apply(*(rig.firing(job, [], key=k, cursor=at) for (job, k), at in cursors.items()))
        rig.store.append_messages(
            [Envelope("new", "1"), Envelope("old", "2"), Envelope("old", "3", "a")]
        )
        rig.store.append_messages([Envelope("new", "dropped", "b")])
        planned = [rig.firing(job, [], key=key) for job in ("old", "new") for key in ("", "b")]
        rig.now += 10
        assert not rig.store.move_schedules("old", "missing", 2)
        assert not rig.store.move_schedules("missing", "new", 2)
        assert rig.store.move_schedules("old", "new", 2)
        assert rig.keys("old") == ["", "c"]
        assert (rig.job("old").schedule_state, rig.job("new").schedule_state) == ("", "12")
        assert [rig.store.move_schedules("old", "new", 2) for _ in range(2)] == [True, False]
        assert [replace(job, version=0) for job in rig.store.schedules("new", "a", 9)] == [
            Job("new", "theirs", 0, START, rig.now, "3", "a", "[1]"),
            Job("new", "theirs", 0, START + 2, rig.now, "", "b", "[1]"),
            Job("new", "theirs", 0, START + 3, rig.now, "", "c", "[1]"),
        ]
        assert (rig.apply(*planned).applied, rig.job("new").wake_at) == ([], rig.now)
        taken = {(job.name, job.key) for job in rig.store.acquire_due(node, 9, 500).jobs if job.key}
        assert taken == {("new", key) for key in "abc"}

    def test_schedules_are_taken_with_their_task_earliest_first(self, rig: Rig) -> None:
        node = rig.node("a", "b", "job")
        wakes = {"a": None, "b": START + 4, "job": START + 2}
        rig.update_catalog(jobs=[JobChange(name, "stored", at) for name, at in wakes.items()])
        rig.schedule("foreign", *map(str, range(30)))
        for at, job, key in [(1, "a", "z"), (3, "b", "y"), (5, "a", "x"), (6, "b", "w")]:
            rig.now = START + at
            rig.schedule(job, key)
        rig.store.append_messages([Envelope("b", "line", "w")])
        rig.now += 1
        rig.apply(rig.firing("a", [], key="x", wake_at=START + 99))

        def take(limit: int) -> tuple[set[Job], int | None]:
            taken = rig.store.acquire_due(node, limit, 500)
            return set(taken.jobs), taken.earliest

        assert take(3) == ({rig.job("a", "z"), rig.job("job"), rig.job("b", "y")}, START + 1)
        assert take(9) == ({rig.job("b"), rig.job("b", "w")}, START + 4)
        assert take(9) == (set(), START + 99)
        assert rig.job("b", "w").wake_at == rig.now + 500
        rig.store.drop_schedule("a", "x")
        assert take(9) == (set(), rig.now + 500)
        assert rig.store.acquire_due(rig.node(), 9, 500) == DueJobs(rig.now, [], None)

    def test_a_crowd_of_due_schedules_holds_up_no_job_and_no_other_task(self, rig: Rig) -> None:
        node = rig.node("crowded", "quiet", "job")
        wakes = {"crowded": None, "quiet": None, "job": START + 2}
        rig.update_catalog(jobs=[JobChange(name, "stored", at) for name, at in wakes.items()])
        rig.schedule("crowded", *map(str, range(30)))
        rig.now = START + 3
        rig.schedule("quiet", "key")

        def take() -> list[str]:
            return sorted(job.name for job in rig.store.acquire_due(node, 9, 500).jobs)

        assert take() == ["crowded"] * 3 + ["job", "quiet"]
        assert take() == ["crowded"] * 9

    def test_a_batch_may_have_thousands_of_schedules(self, rig: Rig) -> None:
        node, keys = rig.node("task"), [f"{number:04}" for number in range(2100)]
        rig.schedule("task", *keys)
        assert len(rig.store.acquire_due(node, 5000, 500).jobs) == 2101
        assert rig.update_catalog(delete=["task"])
        assert rig.keys("task") == []

    def test_a_firing_changes_only_its_own_schedule(self, rig: Rig) -> None:
        rig.node("task")
        rig.schedule("task", "a", "b", "c")
        task, a, b, c = rig.store.schedules("task", "", 9)
        run = rig.run("task", key="c")
        firings = [
            rig.firing("task", [], key="a", expected=5),
            rig.firing("task", [run], key="c", wake_at=7),
            rig.firing("task", [], key="b"),
        ]
        assert (rig.apply(*firings), rig.runs()) == (FireResult([1, 2], []), [run])
        assert rig.store.schedules("task", "", 9) == [
            task,
            a,
            replace(b, cursor=START + 1, wake_at=None),
            replace(c, cursor=START + 1, wake_at=7),
        ]

    def test_the_last_firing_deletes_the_schedule(self, rig: Rig) -> None:
        node, run = rig.node("task"), rig.run("task", key="key")
        rig.schedule("task", "key")
        firing = rig.firing("task", [run], key="key", last=True, schedule_state="m", wake_at=START)
        assert (rig.apply(replace(firing, version=1)).applied, rig.keys("task")) == (
            [],
            ["", "key"],
        )
        assert [rig.apply(firing).applied for _ in range(2)] == [[0], []]
        assert (rig.keys("task"), rig.runs()) == ([""], [run])
        assert [job.key for job in rig.store.acquire_due(node, 9, 500).jobs] == [""]

    def test_only_runs_of_its_key_block_a_schedule(self, rig: Rig) -> None:
        node = rig.node("task")
        rig.schedule("task", "key")
        for job, key in [("task", None), ("task", "other"), ("foreign", "key")]:
            rig.enqueue(job, key, 99)

        def is_blocked(most_live: int | None) -> bool:
            run = rig.run("task", key="key")
            missed = rig.finished(rig.run("task", key="key"), "skipped")
            fired = rig.apply(rig.firing("task", [missed, run], most_live, key="key"))
            assert fired in (FireResult([0], []), FireResult([0], [run.id]))
            assert rig.fate(run.id) == (
                ("skipped", BLOCKED) if fired.blocked else ("pending", None)
            )
            return bool(fired.blocked)

        assert [is_blocked(most) for most in (1, 1, 2, None)] == [False, True, True, True]
        (running,) = rig.claim(node)
        assert [is_blocked(most) for most in (1, 2, None)] == [True, False, True]
        rig.store.cancel_by_key("task", "key")
        rig.store.complete([rig.finished(running)])
        assert not is_blocked(1)

    def test_a_window_takes_the_spare_key_beside_a_run_not_yet_due(self, rig: Rig) -> None:
        node = rig.node("task")
        rig.schedule("task", "key")
        later = rig.enqueue("task", "key", 99)

        def fire(most_live: int | None, only_if_idle: bool = False) -> Run | None:
            run = rig.run("task", key="key")
            fields = {"key": "key", "spare_key": "spare\x1f🕗", "only_if_idle": only_if_idle}
            rig.apply(rig.firing("task", [run], most_live, **fields))
            return rig.store.run(run.id)

        def fate(most_live: int | None) -> tuple[str, str | None]:
            run = fire(most_live)
            assert run
            return run.state, run.key

        first = fire(1, only_if_idle=True)
        assert first
        assert rig.store.pending_id("task", "spare\x1f🕗") == first.id
        assert rig.store.pending_id("task", "key") == later
        assert [fate(most) for most in (1, 2, None)] == [("skipped", "key")] * 3
        (running,) = rig.claim(node)
        assert (running.id, running.key) == (first.id, "spare\x1f🕗")
        assert (fire(None, only_if_idle=True), fate(1)) == (None, ("skipped", "key"))
        assert fate(2) == ("pending", "spare\x1f🕗")
        rig.store.complete([rig.finished(running)])
        rig.store.cancel_by_key("task", "key")
        assert fate(None) == ("skipped", "key")
        rig.store.cancel_by_key("task", "spare\x1f🕗")
        rig.enqueue("task", "key", 99)
        rig.now += 99
        assert fate(None) == ("skipped", "key")

    def test_a_running_run_takes_a_key_that_no_other_is_running_with(self, rig: Rig) -> None:
        node = rig.node("task")
        rig.enqueue("task", "key")
        (holder,) = rig.claim(node)
        later, _ = rig.enqueue("task", "key"), rig.enqueue("task", "spare")
        (spare,) = rig.claim(node)
        own = replace(spare, key="key", meta=AWKWARD_TEXT)
        assert not rig.store.take_key(own)
        rig.store.complete([rig.finished(holder)])
        assert not rig.store.take_key(replace(own, token=own.token + 1))
        assert [rig.store.take_key(own) for _ in range(2)] == [True, True]
        assert (rig.store.running([node.id]), rig.claim(node)) == ([own], [])
        assert rig.store.cancel_by_key("task", "spare") is CancelResult.NOT_FOUND
        assert rig.store.complete([rig.released(own, key="spare")]) == []
        assert not rig.store.take_key(own)
        assert {run.id: run.key for run in rig.claim(node)} == {later: "key", own.id: "spare"}

    def test_a_key_is_taken_or_claimed_but_never_both(self, rig: Rig) -> None:
        node, keys = rig.node("task"), [f"{number:02}" for number in range(20)]
        for key in keys:
            rig.enqueue("task", f"spare {key}")
        own = [replace(run, key=(run.key or "")[-2:]) for run in rig.claim(node)]
        for key in keys:
            rig.enqueue("task", key)
        taken, claimed = rig.race(
            [
                lambda store: [run for run in own if store.take_key(run)],
                lambda store: [
                    run for _ in keys for run in store.claim(node, [ClaimRequest(QUEUE, 1)]).runs
                ],
            ]
        )
        assert sorted(run.key or "" for run in taken + claimed) == keys

    def test_a_schedule_can_wait_for_its_key_to_be_idle(self, rig: Rig) -> None:
        node = rig.node("task")
        rig.schedule("task", "busy", "idle")
        rig.enqueue("task", "busy")
        busy, idle = (
            rig.firing("task", [], key=key, only_if_idle=True, busy_wake_at=9, last=True)
            for key in ("busy", "idle")
        )
        assert (rig.apply(busy, idle).applied, rig.job("task", "busy").wake_at) == ([1], 9)
        (run,) = rig.claim(node)
        assert rig.apply(busy).applied == []
        rig.store.complete([rig.finished(run)])
        assert rig.apply(busy).applied == [0]

    def test_a_firing_and_an_enqueue_of_its_key_leave_one_pending_run(self, rig: Rig) -> None:
        keys = [f"{number:02}" for number in range(30)]
        rig.schedule("task", *keys)
        firings = [rig.firing("task", [rig.run("task", key=key)], key=key) for key in keys]
        inserts = [rig.insert_params("task", key, keep=int(key) % 2 == 0) for key in keys]

        def fire(store: Store) -> list[str]:
            answers = [store.fire(None, [firing], BLOCKED) for firing in firings]
            assert all(fired.applied for fired in answers)
            return [run_id for fired in answers for run_id in fired.blocked]

        def enqueue(store: Store) -> list[str]:
            return [store.enqueue([each], True)[0] for each in inserts]

        blocked, enqueued = rig.race([fire, enqueue])
        pending = sorted((run.key, run.id) for run in rig.runs(state="pending"))
        assert pending == list(zip(keys, enqueued, strict=True))
        for run_id in {firing.runs[0].id for firing in firings} - set(enqueued):
            fate = ("skipped", BLOCKED) if run_id in blocked else ("cancelled", REPLACED)
            assert rig.fate(run_id) == fate

    def test_the_longest_names_fit(self, rig: Rig) -> None:
        job, keys = "🕗" * 200, ["🕘" * 199 + last for last in "🕙🕚"]
        node = rig.node(job)
        rig.schedule(job, *keys)
        rig.store.append_messages([Envelope(job, "line", keys[1])])
        assert rig.keys(job) == ["", *keys]
        taken = {each.key: each.schedule_state for each in rig.store.acquire_due(node, 9, 500).jobs}
        assert taken == {"": "", keys[0]: "", keys[1]: "line"}
        rig.apply(*(rig.firing(job, [rig.run(job, key=key)], 1, key=key) for key in keys))
        assert {run.key for run in rig.claim(node)} == set(keys)

"""The contract for what operators read, and for deleting finished runs."""

from collections.abc import Iterable
from itertools import product, zip_longest
from operator import methodcaller

from msgspec.structs import replace

from onbeat._core.operations import CatalogUpdate, FinishedRun, HistoryGroup, QueueSize, RunPosition
from onbeat._core.records import FINISHED_STATES, RUN_STATES, Node, Run, RunState
from onbeat.testing.store_contract.rig import (
    AWKWARD_NAMES,
    AWKWARD_TEXT,
    QUEUE,
    START,
    ContractBase,
    Rig,
)

_RESULT = '"done"'


class BrowsingContract(ContractBase):
    """Queue sizes, waiting runs, counts, and the store's account of itself."""

    def test_the_revision_is_the_catalogs(self, rig: Rig) -> None:
        assert rig.store.revision() == 0
        node = rig.node("job")
        assert rig.store.revision() == 1
        rig.fire(node, rig.run("job"))
        rig.store.cancel(rig.claim(node)[0].id, "why")
        assert rig.open().revision() == rig.store.catalog().revision == 2
        assert rig.open(f"{rig.namespace}_other").revision() == 0

    def test_namespaces_are_listed_once_joined_or_updated(self, rig: Rig) -> None:
        def listed() -> list[str]:
            return [name for name in rig.store.namespaces() if name.startswith(rig.namespace)]

        joined, updated, read = (f"{rig.namespace}_{end}" for end in "bac")
        rig.open(read).members()
        assert listed() == []
        rig.open(joined).join(Node("node", "manifest", 10_000))
        assert rig.open(updated).update_catalog(CatalogUpdate(0))
        assert listed() == [updated, joined]
        rig.node()
        assert listed() == [rig.namespace, updated, joined]

    def test_server_info_names_the_server_and_the_format(self, rig: Rig) -> None:
        version = rig.store.migrate()
        info = rig.store.server_info()
        assert info.server
        assert info.format == rig.open().stored_format() == version
        assert all(isinstance(value, str) for value in info.settings.values())

    def test_queue_sizes_count_the_pending_runs_of_each_queue_up_to_the_cap(self, rig: Rig) -> None:
        node, now = rig.node("job"), rig.now
        assert rig.store.queue_sizes(9) == []
        rig.fire(node, *(rig.run("job", now + offset) for offset in (-9, -2, -1, 0, 1, 2)))
        rig.fire(node, rig.run("job", now + 5, queue="later"), rig.finished(rig.run("job", 0)))
        assert len(rig.claim(node, 1)) == 1
        later = QueueSize("later", now + 5, 0, 1)
        for cap, ready, pending in ((9, 3, 5), (4, 3, 4), (2, 2, 2)):
            assert rig.store.queue_sizes(cap) == [QueueSize(QUEUE, now - 2, ready, pending), later]
        rig.now += 5
        assert rig.store.queue_sizes(9) == [
            QueueSize(QUEUE, now - 2, 5, 5),
            replace(later, ready=1),
        ]
        assert rig.open(f"{rig.namespace}_other").queue_sizes(9) == []

    def test_queues_are_only_text(self, rig: Rig) -> None:
        runs = {
            queue: rig.run("job", queue=queue)
            for queue in sorted(f"queue {name}" for name in AWKWARD_NAMES)
        }
        rig.fire(rig.node("job"), *runs.values())
        assert rig.store.queue_sizes(9) == [QueueSize(queue, rig.now, 1, 1) for queue in runs]
        for queue, run in runs.items():
            assert rig.store.waiting(queue, None, 9) == [run]

    def test_waiting_runs_are_paged_by_readiness_and_then_id(self, rig: Rig) -> None:
        node, offsets = rig.node("a", "b"), (9, 0, 0, 0, 0, 0, -1, 3, 3, 4)
        runs = [
            rig.run(
                "ab"[at % 2], at, ready_at=rig.now + offset, key=f"key {at}" if at % 3 else None
            )
            for at, offset in enumerate(offsets)
        ]
        rig.fire(node, *runs, rig.run("a", 0), rig.run("a", queue="other"))
        assert [run.ready_at for run in rig.claim(node, 1)] == [0]
        runs.sort(key=lambda run: (run.ready_at, run.id))
        for limit in (1, 3, 99):
            assert rig.store.waiting(QUEUE, None, limit) == runs[:limit]
            for at, run in enumerate(runs, 1):
                page = rig.store.waiting(QUEUE, (run.ready_at, run.id), limit)
                assert page == runs[at : at + limit]
        assert rig.store.waiting(QUEUE, (rig.now + 3, ""), 99) == runs[6:]
        assert rig.store.waiting("unknown", None, 9) == []
        assert rig.open(f"{rig.namespace}_other").waiting(QUEUE, None, 9) == []

    def test_runs_are_counted_by_job_and_state_up_to_the_cap(self, rig: Rig) -> None:
        node = rig.node("a", "a b")
        runs = [rig.run(job, due) for job in ("a", "a b") for due in range(5)]
        for copies, state in enumerate(FINISHED_STATES):
            runs += [rig.finished(rig.run(job), state) for job in ["a"] * copies + ["a b"]]
        rig.fire(node, *runs)
        assert len(rig.claim(node, 4)) == 4
        assert [rig.store.count("a", state, 99) for state in RUN_STATES] == [3, 2, 0, 1, 2, 3, 4]
        assert [rig.store.count(None, state, 99) for state in RUN_STATES] == [6, 4, 1, 2, 3, 4, 5]
        assert [rig.store.count("a", state, 2) for state in RUN_STATES] == [2, 2, 0, 1, 2, 2, 2]
        assert [rig.store.count(None, state, 3) for state in RUN_STATES] == [3, 3, 1, 2, 3, 3, 3]
        other = rig.open(f"{rig.namespace}_other")
        for state in RUN_STATES:
            assert rig.store.count("unknown", state, 9) == other.count(None, state, 9) == 0

    def test_a_backlog_is_paged_across_jobs_large_and_small(self, rig: Rig) -> None:
        sizes = {"a": 5, "b": 1010, "c": 5, "d": 1010, "e": 5}
        node = rig.node(*sizes)
        runs = [rig.run(job, due // 2) for job, size in sizes.items() for due in range(size)]
        rig.fire(node, *runs)
        running = {run.id for run in rig.claim(node, 3)}
        live = sorted(map(_position, runs), reverse=True)
        pending = [position for position in live if position[1] not in running]
        listings: dict[RunState | None, list[RunPosition]] = {None: live, "pending": pending}
        for state, expected in listings.items():
            for start in (0, 999, len(expected) - 30):
                before = expected[start - 1] if start else None
                page = rig.store.runs(None, state, before, 40)
                assert list(map(_position, page)) == expected[start : start + 40]


class HistoryContract(ContractBase):
    """Listing runs, and pruning the finished ones."""

    def test_every_filter_pages_from_the_highest_position_down(self, rig: Rig) -> None:
        node = rig.node("a", "ab")
        dues = [9, 10, 10, START]
        final = [
            rig.finished(rig.run(job, due), state)
            for job, due, state in product(("a", "ab"), dues, FINISHED_STATES)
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

    def test_the_history_is_counted_by_job_and_state(self, rig: Rig) -> None:
        node = rig.node(*AWKWARD_NAMES)
        assert rig.store.history_groups() == []
        for job in AWKWARD_NAMES:
            successes = [rig.finished(rig.run(job)) for _ in range(3)]
            dead_letter = rig.finished(rig.run(job, dead_letter=True), "failed")
            rig.fire(node, *successes, dead_letter, rig.run(job))
        assert [replace(each, bytes=0) for each in rig.store.history_groups()] == [
            group
            for job in sorted(AWKWARD_NAMES)
            for group in (HistoryGroup(job, "failed", 1), HistoryGroup(job, "succeeded", 3))
        ]
        assert rig.open("elsewhere").history_groups() == []

    def test_the_history_is_weighed_by_job_and_state(self, rig: Rig) -> None:
        node, text = rig.node("large", "small"), "x" * 10_000
        large = [
            replace(
                rig.finished(rig.run("large")), payload=text, result=text, error=text, output=text
            )
            for _ in range(5)
        ]
        rig.fire(node, *large, rig.finished(rig.run("small")), rig.run("small", payload=text))
        heavy, light = (each.bytes for each in rig.store.history_groups())
        assert 200_000 <= heavy < 210_000
        assert light < 2000

    def test_finished_runs_are_listed_by_age_in_whole_instants(self, rig: Rig) -> None:
        node = rig.node("a", "b")
        ends = [("b", 0), ("a", 1), ("b", 1), ("a", 1), ("a", 2), ("b", 3)]
        runs = [rig.run(job, 9 - at, state="skipped", finished=START + at) for job, at in ends]
        dead_letter = rig.finished(rig.run("a", dead_letter=True), "failed")
        rig.fire(node, *runs, dead_letter, rig.run("a"))
        ordered = sorted((run.finished or 0, run.id, run.job) for run in runs)
        listed = [FinishedRun(at, run_id, job, "skipped") for at, run_id, job in ordered]
        assert rig.store.finished(0, START + 4, 9) == listed
        assert rig.store.finished(0, START + 4, 1) == listed[:1]
        assert rig.store.finished(0, START + 4, 2) == listed[:4]
        assert rig.store.finished(START + 1, START + 3, 5) == listed[1:5]
        assert rig.open("elsewhere").finished(0, START + 4, 9) == []

    def test_compacting_changes_no_record(self, rig: Rig) -> None:
        node = rig.node("job")
        rig.fire(node, rig.run("job"), rig.finished(rig.run("job")))
        before = rig.runs(), rig.job("job")
        rig.store.compact()
        assert (rig.runs(), rig.job("job")) == before

    # Runs that succeed in large batches, which a store may keep together, are still each a run.

    def test_each_run_of_a_batch_keeps_all_its_fields(self, rig: Rig) -> None:
        for has_stale in (False, True):
            claimed = _claim_batch(rig, "job", range(13), AWKWARD_NAMES)
            outcomes = [_unlike_others(run, at) for at, run in enumerate(claimed)]
            refused = [claimed[5].id] if has_stale else []
            batch = [replace(run, token=0) if run.id in refused else run for run in outcomes]
            assert rig.store.complete(batch) == refused
            # As after a reply that was lost.
            assert sorted(rig.store.complete(batch)) == sorted(run.id for run in batch)
            if has_stale:
                assert rig.store.running([claimed[5].node or ""]) == [rig.store.run(refused[0])]
                assert rig.store.complete([outcomes[5]]) == []
            assert [rig.store.run(run.id) for run in outcomes] == outcomes
        assert rig.store.count("job", "succeeded", 99) == len(rig.runs()) == 26

    def test_overlapping_batches_are_paged_counted_and_weighed(self, rig: Rig) -> None:
        runs = _finish_overlapping_batches(rig)
        states: list[RunState | None] = [None, "succeeded"]
        for job, state in product((None, "a"), states):
            wanted = [run for run in runs if job in (None, run.job) and state in (None, run.state)]
            wanted.sort(key=_position, reverse=True)
            for limit in (7, 99):
                for at in range(0, len(wanted) + 1, limit):
                    before = _position(wanted[at - 1]) if at else None
                    assert rig.store.runs(job, state, before, limit) == wanted[at : at + limit]
        assert [rig.store.count("a", "succeeded", cap) for cap in (1, 10, 99)] == [1, 10, 39]
        assert [rig.store.count(None, "succeeded", cap) for cap in (40, 99)] == [40, 57]
        groups = rig.store.history_groups()
        sizes = [(each.job, each.state, each.size) for each in groups]
        assert sizes == [("a", "failed", 1), ("a", "succeeded", 39), ("b", "succeeded", 18)]
        assert groups[1].bytes >= 39 * len(_RESULT)

    def test_overlapping_batches_are_listed_by_age_and_pruned(self, rig: Rig) -> None:
        runs = _finish_overlapping_batches(rig)
        listed = [FinishedRun(run.finished or 0, run.id, run.job, run.state) for run in runs]
        listed.sort(key=lambda run: (run.at, run.id))
        for since, before, limit in product((0, START + 5), (START + 8, START + 99), (1, 20, 99)):
            wanted = [run for run in listed if since <= run.at < before]
            wanted = [run for run in wanted if run.at <= wanted[:limit][-1].at]
            assert rig.store.finished(since, before, limit) == wanted
        kept = [run for run in runs if (run.finished or 0) >= START + 7]
        assert len(runs) - len(kept) == 31
        assert [rig.store.prune_history(START + 7, 9) for _ in range(5)] == [9, 9, 9, 4, 0]
        assert rig.runs() == sorted(kept, key=_position, reverse=True)
        assert rig.store.count(None, "succeeded", 99) == len(kept)

    def test_some_runs_of_a_batch_are_deleted_or_retried(self, rig: Rig) -> None:
        (earlier,) = _claim_batch(rig, "job", [0], ["7"])
        failed = replace(earlier, state="failed")
        assert rig.store.complete([failed]) == []
        runs = _claim_batch(rig, "job", range(10), "0123456789")
        assert rig.store.complete(runs) == []
        live = rig.enqueue("job", "2")
        assert rig.store.delete_history([runs[0].id, runs[9].id, runs[9].id, live, "unknown"]) == 2
        # They are deleted, held by a key, stale, free, and held by the key of the one before.
        again = [rig.released(run, finished=None) for run in (*runs[0:5:2], runs[7], failed)]
        again[2] = replace(again[2], token=0)
        assert rig.store.retry(again) == [runs[7].id]
        assert rig.store.retry(again) == []
        expected = [None, *runs[1:7], again[3], runs[8], None]
        assert [rig.store.run(run.id) for run in runs] == expected
        assert rig.runs(state="succeeded") == [runs[8], *runs[6:0:-1]]
        assert [each.size for each in rig.store.history_groups()] == [1, 7]

    def test_racing_deletions_take_each_run_of_a_batch_once(self, rig: Rig) -> None:
        runs = _claim_batch(rig, "job", range(24))
        assert rig.store.complete(runs) == []
        run_ids = sorted(run.id for run in runs)
        shares = run_ids[:8], run_ids[:16], run_ids[12:20], run_ids[21:]
        assert sum(rig.race([methodcaller("delete_history", each) for each in shares])) == 23
        assert [run.id for run in rig.runs()] == [run_ids[20]]


def _claim_batch(rig: Rig, job: str, dues: Iterable[int], keys: Iterable[str] = ()) -> list[Run]:
    """Claim a new run for each of these times, and return them as they are if they succeed now."""
    node = rig.node(job)
    rig.fire(node, *(rig.run(job, due, key=key) for due, key in zip_longest(dues, keys)))
    return [replace(rig.finished(run), result=_RESULT) for run in rig.claim(node)]


def _unlike_others(run: Run, at: int) -> Run:
    """Vary the fields along a batch. Where the first and the last agree, those between do not."""
    texts = (None, "", AWKWARD_TEXT, "[1, 2]", "null", "0")
    return replace(
        run,
        shard=at % 3,
        shards=3,
        failover=bool(at % 2),
        deaths=at % 2,
        finished=START + at,
        reason=AWKWARD_TEXT,
        error=texts[at % 6],
        windows=1 + at % 2,
        failures=at,
        payload="[1, 2]",
        result=texts[(at + 1) % 6],
        meta=texts[(at + 2) % 6],
        progress="",
        output=texts[(at + 3) % 6],
    )


def _finish_overlapping_batches(rig: Rig) -> list[Run]:
    """Finish nine batches of six, whose times and ids overlap, and four runs singly."""
    runs = []
    for number, job in enumerate("aab" * 3):
        claimed = _claim_batch(rig, job, [number, 3, 3, 5, 20 - number, 2 * number])
        batch = [replace(run, finished=START + number + at) for at, run in enumerate(claimed)]
        assert rig.store.complete(batch) == []
        runs += batch
    first, *others = _claim_batch(rig, "a", [0, 3, 5, 30])
    for run in (replace(first, state="failed"), *others):
        assert rig.store.complete([run]) == []
        runs.append(run)
    return runs


def _position(run: Run) -> RunPosition:
    return run.due, run.id

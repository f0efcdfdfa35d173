"""The contract for claiming runs and completing them, each under its token."""

from functools import partial

from msgspec.structs import replace

from onbeat._core.operations import ClaimRequest, InsertParams, QueueHead, When
from onbeat._core.records import Node, Run
from onbeat.stores.protocols import Store
from onbeat.testing.store_contract.rig import AWKWARD_TEXT, QUEUE, START, ContractBase, Rig


class ClaimsContract(ContractBase):
    """Claims, tokens and completions."""

    def test_a_claim_marks_the_run(self, rig: Rig) -> None:
        node, run = rig.node("job"), rig.run("job", key="k", failover=True, deaths=1, attempt=1)
        rig.fire(node, run)
        rig.now += 5
        (claimed,) = rig.claim(node)
        assert claimed.token > 0
        assert claimed == replace(
            run, state="running", node=node.id, started=rig.now, attempt=2, token=claimed.token
        )
        assert rig.store.running([node.id, "other"]) == rig.runs() == [claimed]
        assert rig.store.running(["other"]) == rig.claim(node) == []

    def test_runs_are_claimed_earliest_first_and_never_early(self, rig: Rig) -> None:
        node = rig.node("job")
        rig.fire(node, *(rig.run("job", ready_at=START + offset) for offset in (1, 0, -2, -1)))
        assert [run.ready_at for run in rig.claim(node, 2)] == [START - 2, START - 1]
        assert [run.ready_at for run in rig.claim(node, 2)] == [START]
        rig.now += 1
        assert [run.ready_at for run in rig.claim(node, 2)] == [START + 1]

    def test_each_claim_request_has_its_own_queue_and_limit(self, rig: Rig) -> None:
        node = rig.node("job")
        queues = ["a", "a", "a/1", "a/1", "b", "b", "unasked"]
        rig.fire(node, *(rig.run("job", queue=queue) for queue in queues))
        claimed = rig.store.claim(
            node,
            [
                ClaimRequest("empty", 3),
                ClaimRequest("b", 3),
                ClaimRequest("a", 1),
                ClaimRequest("a/1", 1),
            ],
        )
        assert sorted(run.queue for run in claimed.runs) == ["a", "a/1", "b", "b"]

    def test_heads_show_every_queue_as_it_was_before_the_claim(self, rig: Rig) -> None:
        node = rig.node("job")
        waiting = [("a", -5), ("a", 0), ("a", 7), ("a", 9), ("a b", 3), ("b", 0)]
        rig.fire(node, *(rig.run("job", START + at, queue=queue) for queue, at in waiting))
        later = QueueHead("a b", START + 3, START + 3)
        heads = rig.store.claim(node, [ClaimRequest("a", 9), ClaimRequest("b", 9)]).heads
        assert heads == [QueueHead("a", START - 5, START + 7), later, QueueHead("b", START, None)]
        assert rig.store.claim(node, []).heads == [QueueHead("a", START + 7, START + 7), later]

    def test_without_a_survey_only_the_requested_queues_have_heads(self, rig: Rig) -> None:
        node = rig.node("job")
        waiting = [("a", -5), ("a", 7), ("a b", 0), ("b", 3), ("c", 0)]
        rig.fire(node, *(rig.run("job", START + at, queue=queue) for queue, at in waiting))
        requests = [ClaimRequest(queue, 9) for queue in ("b", "empty", "a")]
        heads = [QueueHead("a", START - 5, START + 7), QueueHead("b", START + 3, START + 3)]
        assert rig.store.claim(node, requests, False).heads == heads
        assert rig.store.claim(node, [], False).heads == []

    def test_a_request_leaves_out_what_was_ready_before_its_since(self, rig: Rig) -> None:
        node = rig.node("job")
        rig.fire(node, *(rig.run("job", START + at) for at in (-3, -2, -1, 5)))
        claimed = rig.store.claim(node, [ClaimRequest(QUEUE, 9, since=START - 2)], False)
        assert sorted(run.ready_at for run in claimed.runs) == [START - 2, START - 1]
        assert claimed.heads == [QueueHead(QUEUE, START - 2, START + 5)]
        past_all = [ClaimRequest(QUEUE, 9, since=START + 6)]
        assert rig.store.claim(node, past_all, False).heads == []
        assert rig.store.claim(node, past_all).heads == [QueueHead(QUEUE, START - 3, START + 5)]

    def test_a_node_passes_over_jobs_that_it_does_not_declare(self, rig: Rig) -> None:
        both, node = rig.node("mine", "foreign"), rig.node("mine")
        rig.fire(both, *(rig.run("foreign", due) for due in range(450)), rig.run("mine"))
        assert [run.job for run in rig.claim(node, 2)] == ["mine"]
        assert len(rig.runs("foreign", "pending")) == 450

    def test_racing_nodes_claim_each_run_once(self, rig: Rig) -> None:
        nodes = [rig.node("job") for _ in range(4)]
        runs = [rig.run("job") for _ in range(300)]
        rig.fire(nodes[0], *runs)

        def drain(node: Node, store: Store) -> list[str]:
            ids: list[str] = []
            while (claimed := store.claim(node, [ClaimRequest(QUEUE, 7)])).heads:
                assert store.complete([rig.finished(run) for run in claimed.runs]) == []
                ids += (run.id for run in claimed.runs)
            return ids

        drained = rig.race([partial(drain, node) for node in nodes])
        assert sorted(run_id for ids in drained for run_id in ids) == sorted(run.id for run in runs)

    def test_an_ended_node_claims_nothing(self, rig: Rig) -> None:
        node = rig.node("job")
        rig.fire(node, rig.run("job"))
        rig.store.end_node(node.id, "dead", None)
        assert rig.claim(node) == []

    def test_no_claim_commits_unseen_after_its_node_is_reaped(self, rig: Rig) -> None:
        def claim(node: Node, store: Store) -> list[Run]:
            return [
                run for _ in range(3) for run in store.claim(node, [ClaimRequest(QUEUE, 30)]).runs
            ]

        def reap(node: Node, store: Store) -> list[Run]:
            assert store.end_node(node.id, "dead", None)
            return store.running([node.id])

        for _ in range(6):
            node = rig.node("job")
            rig.fire(node, *(rig.run("job") for _ in range(90)))
            claimed, seen_by_reaper = rig.race([partial(claim, node), partial(reap, node)])
            assert {run.id for run in claimed} == {run.id for run in seen_by_reaper}

    def test_an_outcome_moves_the_run_to_the_history(self, rig: Rig) -> None:
        node = rig.node("job")
        rig.fire(node, rig.run("job"))
        (run,) = rig.claim(node)
        outcome = replace(
            rig.finished(run, "failed"), reason="'why'\t\"", error="é\n\\u0000 🕗" * 999
        )
        assert rig.store.complete([outcome]) == []
        assert (rig.runs(), rig.store.running([node.id])) == ([outcome], [])

    def test_output_is_kept_with_a_retry_and_with_an_outcome(self, rig: Rig) -> None:
        node = rig.node("job")
        rig.fire(node, rig.run("job"))
        (first,) = rig.claim(node)
        rig.store.complete([rig.released(first, output=AWKWARD_TEXT)])
        (second,) = rig.claim(node)
        assert second.output == AWKWARD_TEXT
        outcome = replace(rig.finished(second), output="é\n\\u0000 🕗" * 9999, result="[1]")
        rig.store.complete([outcome])
        assert rig.runs() == [outcome]

    def test_metadata_and_progress_stay_with_the_run(self, rig: Rig) -> None:
        node, texts = rig.node("job"), {"meta": AWKWARD_TEXT, "progress": AWKWARD_TEXT * 2}
        fired, enqueued = rig.run("job", START - 1, **texts), rig.run("job", None, **texts)
        rig.fire(node, fired)
        rig.store.enqueue([InsertParams(enqueued, When(0))], True)
        assert rig.runs() == [enqueued, fired]
        first, second = rig.claim(node)
        assert {(run.meta, run.progress) for run in (first, second)} == {tuple(texts.values())}
        outcomes = [
            rig.released(second, meta="other", progress=None),
            replace(rig.finished(first, "cancelled"), cancel_reason=AWKWARD_TEXT),
        ]
        rig.store.complete(outcomes)
        assert rig.runs() == outcomes

    def test_set_progress_copies_only_its_three_fields_under_the_token(self, rig: Rig) -> None:
        node = rig.node("job")
        rig.fire(node, *(rig.run("job", due, reason="old", progress="0") for due in (1, 2, 3, 4)))
        held, stale, returned, ended = rig.claim(node)
        others = [rig.finished(ended), rig.released(returned), stale]
        rig.store.complete(others[:2])
        batch = [held, replace(stale, token=stale.token + 1), returned, ended, rig.run("job")]
        for reason, progress in ((AWKWARD_TEXT, AWKWARD_TEXT * 2), ("", None), (None, None)):
            report = partial(replace, reason=reason, progress=progress, output=progress)
            rig.store.set_progress([report(run, error="no") for run in batch])
            expected = report(held)
            assert rig.runs() == [*others, expected]
            assert rig.store.run(held.id) == expected
            assert set(rig.store.running([node.id])) == {stale, expected}
        rig.store.complete([rig.released(held)])
        assert [run.progress for run in rig.claim(node)] == ["0", "0"]
        assert {run.reason for run in rig.store.running([node.id])} == {"old"}

    def test_a_repeated_outcome_changes_nothing(self, rig: Rig) -> None:
        node = rig.node("job")
        rig.fire(node, rig.run("job"))
        (run,) = rig.claim(node)
        rig.store.complete([rig.finished(run)])
        assert rig.store.complete([rig.finished(run, "lost")]) == [run.id]
        assert rig.store.complete([rig.released(run)]) == [run.id]
        assert rig.runs() == [rig.finished(run)]

    def test_a_run_that_is_released_waits_as_it_was_written(self, rig: Rig) -> None:
        node = rig.node("job")
        rig.fire(node, rig.run("job"))
        (run,) = rig.claim(node)
        returned = rig.released(run, queue="other", ready_at=START + 9, deaths=1, attempt=0)
        assert rig.store.complete([returned]) == []
        assert (rig.runs(), rig.store.running([node.id])) == ([returned], [])
        assert rig.store.claim(node, []).heads == [QueueHead("other", START + 9, START + 9)]
        assert rig.store.complete([rig.finished(run)]) == [run.id]
        assert len(rig.fire(node, rig.run("job"), most_live=1).blocked) == 1

    def test_a_stale_token_cannot_touch_its_successor(self, rig: Rig) -> None:
        first, second = rig.node("job"), rig.node("job")
        rig.fire(first, rig.run("job", 1), rig.run("job", 2))
        stale, kept = rig.claim(first)
        rig.store.complete([rig.released(stale)])
        (successor,) = rig.claim(second)
        assert (successor.id, successor.attempt) == (stale.id, 2)
        assert successor.token > max(stale.token, kept.token)
        assert rig.store.complete([rig.finished(stale), rig.finished(kept)]) == [stale.id]
        assert rig.store.complete([rig.released(stale)]) == [stale.id]
        assert rig.runs() == [rig.finished(kept), successor]

    def test_one_of_many_completions_wins(self, rig: Rig) -> None:
        node = rig.node("job")
        rig.fire(node, *(rig.run("job") for _ in range(20)))
        runs = rig.claim(node)

        def complete(outcomes: list[Run], store: Store) -> int:
            return len(outcomes) - len(store.complete(outcomes))

        ways = [[rig.finished(run) for run in runs], [rig.released(run) for run in runs[::-1]]]
        assert sum(rig.race([partial(complete, outcomes) for outcomes in ways * 2])) == 20
        assert len(rig.runs()) == 20

    def test_a_batch_may_have_thousands_of_runs(self, rig: Rig) -> None:
        node = rig.node("job")
        rig.fire(node, *(rig.run("job", shard=shard) for shard in range(4100)))
        assert rig.store.complete([rig.finished(run) for run in rig.claim(node, 5000)]) == []
        assert len(rig.runs(state="succeeded")) == 4100
        assert rig.store.prune_history(START + 1, 5000) == 4100

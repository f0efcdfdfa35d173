"""Reading and writing whole records, as copies and backups do."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from msgspec.structs import replace

from onbeat._core.batches import member_id
from onbeat._core.limits import LimitEntry, unique_keys
from onbeat._core.operations import (
    ClaimRequest,
    PartitionRules,
    Record,
    RecordKind,
    ScanCursor,
    When,
)
from onbeat._core.partitions import PartitionQueue, position_at
from onbeat._core.records import Job, KvEntry, Run
from onbeat.testing.store_contract.rig import AWKWARD_NAMES, AWKWARD_TEXT, QUEUE, ContractBase, Rig


def _pages(rig: Rig, kind: RecordKind, limit: int = 3, size: int = 10**6) -> Iterator[list[Record]]:
    cursor: ScanCursor | None = ()
    while cursor is not None:
        page = rig.store.scan(kind, cursor, limit, size)
        yield page.records
        cursor = page.cursor


def _everything(rig: Rig) -> set[Record]:
    return {each for kind in get_args(RecordKind) for page in _pages(rig, kind) for each in page}


def _running(rig: Rig, key: str | None = None) -> Run:
    run = rig.run("task", key=key, state="running", node="gone/1", started=rig.now, progress="1/2")
    return replace(run, token=7, attempt=2, cancel_reason=AWKWARD_TEXT)


def _samples(rig: Rig) -> list[Record]:
    now, dead = rig.now, rig.run("task", key="k", state="failed", finished=5, dead_letter=True)
    return [
        Job("task", AWKWARD_TEXT, now + 3, now - 9, None),
        Job("job", "stored", 4, 5, now, AWKWARD_TEXT),
        *(Job("task", "stored", now, now, now + 1, "", key, "{}") for key in AWKWARD_NAMES),
        Job("undeclared", "stored", now, now, None, "paused\n", "key", "[]"),
        *(rig.run("task", key=key, payload=AWKWARD_TEXT) for key in AWKWARD_NAMES),
        rig.run("task", now + 50, finished=now + 60, attempt=1, token=3, meta="{}"),
        _running(rig, "a"),
        dead,
        *(rig.finished(rig.run("task", result=str(number))) for number in range(12)),
        *(KvEntry(bucket, key, AWKWARD_TEXT) for bucket in ("é:1", "b") for key in AWKWARD_NAMES),
        KvEntry("b", "", ""),
        LimitEntry(unique_keys("task"), "k", now + 9, dead.id),
        LimitEntry("held", "lapsed", now - 9),
    ]


class TransferContract(ContractBase):
    """`scan`, `load`, `unload`, `last_token` and `raise_tokens`."""

    def test_loaded_records_are_scanned_and_listed_as_they_were(self, rig: Rig) -> None:
        records = _samples(rig)
        assert rig.store.load(records) == []
        assert _everything(rig) == set(records)
        assert set(rig.runs()) == {each for each in records if isinstance(each, Run)}
        assert rig.store.jobs("", 9) == [records[1], records[0]]
        assert rig.keys("task") == ["", *sorted(AWKWARD_NAMES)]
        assert rig.store.limit_entries([(unique_keys("task"), "k")]) == [records[-2]]
        assert rig.store.expired(9).earliest == rig.now + 60
        assert rig.open(f"{rig.namespace}_other").scan("live", (), 9, 999).records == []

    def test_loaded_records_are_worked_on_like_any_others(self, rig: Rig) -> None:
        node, batch = rig.node("task"), rig.run("task").id[:21]
        held, waiting = _running(rig, "k"), rig.run("task", key="k")
        member = rig.run("task", id=member_id(batch, 0))
        schedule = Job("task", "stored", 1, 2, rig.now, "", "key", "{}")
        rig.store.load([held, waiting, member, schedule])
        assert rig.store.live_ids(member.id, member_id(batch, 9), 9) == [member.id]
        assert "key" in [job.key for job in rig.store.acquire_due(node, 9, 500).jobs]
        assert [run.id for run in rig.claim(node)] == [member.id]
        assert rig.store.running(["gone/1"]) == [held]
        assert rig.store.complete([rig.finished(held, "lost")]) == []
        assert [run.id for run in rig.claim(node)] == [waiting.id]

    def test_a_loaded_partition_has_a_turn_and_keeps_its_order(self, rig: Rig) -> None:
        node = rig.node("task")
        queues = [PartitionQueue("task", "p", position_at(at), QUEUE).name for at in (2, 1)]
        runs = [rig.run("task", queue=queue) for queue in queues]
        rig.store.load(runs)
        rules = PartitionRules("task", is_ordered=True, concurrency=1)
        claimed = rig.store.claim(node, [ClaimRequest(QUEUE, 9, "task", partitions=rules)])
        assert [run.id for run in claimed.runs] == [runs[1].id]

    def test_loading_leaves_what_is_there(self, rig: Rig) -> None:
        records = _samples(rig)
        rig.store.load(records)
        ended = [rig.finished(each) for each in records if isinstance(each, Run)]
        rival = rig.run("task", key="a")
        others: list[Record] = [
            Job("job", "other", 1, 1, 1),
            KvEntry("b", "a", ""),
            LimitEntry("held", "lapsed", 1),
        ]
        assert rig.store.load([*ended, rival, *others]) == [rival.id]
        assert _everything(rig) == set(records)

    def test_unloading_leaves_no_trace(self, rig: Rig) -> None:
        records, other = _samples(rig), rig.run("other")
        rig.store.load([*records, other])
        rig.store.unload(records)
        assert _everything(rig) == set(rig.runs()) == {other}
        assert (rig.store.jobs("", 9), rig.keys("task"), rig.store.history_groups()) == ([], [], [])
        assert (rig.store.busy_shards("task", [0]), rig.store.expired(9).earliest) == (set(), None)
        assert rig.store.load(records) == []
        assert _everything(rig) == {*records, other}

    def test_a_scan_finds_the_runs_that_change_during_it(self, rig: Rig) -> None:
        node, keys = rig.node("task"), [str(number) for number in range(20)]
        expected = {rig.enqueue("task", key, delay=50) for key in keys}
        found = set()
        for number, page in enumerate(_pages(rig, "live")):
            found |= {each.id for each in page if isinstance(each, Run)}
            for key in keys if number < 2 else ():
                rig.store.reschedule("task", key, When(1000 if number else -1000))
            rig.claim(node, 2)
        assert found == expected

    def test_large_records_make_short_pages(self, rig: Rig) -> None:
        text, numbers = "x" * 2000, range(120)
        rig.store.load([rig.run("task", payload=text) for _ in numbers])
        rig.store.load([rig.finished(rig.run("task", result=f"{n}{text}")) for n in numbers])
        rig.store.load([KvEntry("b", str(number), text) for number in numbers])
        rig.store.load([Job("task", "s" * 99, 1, 1, 1, "", str(n), text) for n in numbers])
        kinds: tuple[RecordKind, ...] = ("live", "history", "entries", "jobs")
        for kind in kinds:
            pages = list(_pages(rig, kind, limit=1000, size=5000))
            assert max(map(len, pages)) < 30
            assert len(Counter(each for page in pages for each in page)) == len(numbers)

    def test_tokens_are_raised_and_never_lowered(self, rig: Rig) -> None:
        node = rig.node("task")
        floor = rig.store.last_token() + 10**6
        rig.store.raise_tokens(floor)
        rig.store.raise_tokens(1)
        rig.enqueue("task", None)
        (run,) = rig.claim(node)
        assert floor < run.token <= rig.store.last_token()

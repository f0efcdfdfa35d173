"""Every store that a release has written opens, reads back whole, and is carried on."""

import json
from collections import Counter, defaultdict
from contextlib import closing
from datetime import UTC, datetime

import pytest

from onbeat import Locks
from onbeat._core.errors import UpgradeBlocked
from onbeat._core.time import to_epoch
from onbeat.stores import open_store
from onbeat.stores.protocols import FORMAT, OLDEST_READER, StoreOptions
from tests.formats import bank, dumps, shop, write
from tests.support.cluster import START, Cluster
from tests.support.servers import RedisServer

# A later release may put these better. They are worked out on reading, and are not stored.
WORDING = {"in_words", "problems"}
# By the real clock. Redis keeps the time that is left, so its deadline moves with the load.
PASSING = {"held", "lock_until"}


@pytest.fixture
def store(request, tmp_path):
    if request.param == "sqlite":
        yield dumps.Sqlite(tmp_path)
    elif request.param == "redis":
        with RedisServer() as server:
            yield dumps.Redis(server)
    else:
        # Never a given MySQL, which lacks the collation that MariaDB's dump names.
        kinds = {"postgres": dumps.Postgres, "local_mariadb": dumps.Mysql}
        kind = kinds.get(request.param, dumps.Zookeeper)
        yield kind(request.getfixturevalue(request.param))


@pytest.mark.slow
@pytest.mark.parametrize("number", range(1, FORMAT + 1))
@pytest.mark.parametrize(
    "store",
    [
        "sqlite",
        *(
            pytest.param(server, marks=pytest.mark.server)
            for server in ("postgres", "local_mariadb", "redis", "zookeeper")
        ),
    ],
    indirect=True,
)
@pytest.mark.every_store
def test_it_reads_back_whole_and_a_node_carries_on(store, number):
    folder = write.SAVED / f"format-{number}"
    store.load((folder / store.file).read_text(encoding="utf-8"))
    saved = saved_reading(folder / write.reading_of(store.file))
    earlier_calls = saved.pop("calls")
    if number < OLDEST_READER:
        upgrade_once_the_killed_node_has_lapsed(store.url)
        expect_the_killed_node_dead(saved)
        expect_reasons_to_wait(saved)

    with closing(Cluster(store.url, shop.NAMESPACE)) as cluster, Locks(store.url) as locks:
        cluster.elapsed = shop.SAVED_AT * 1000
        check_the_reading(shop.read_everything(cluster, locks), saved)
        assert cluster.admin.migrate() == FORMAT
        check_the_lock(locks)
        check_that_a_node_carries_on(cluster, earlier_calls)
    if number >= bank.FIRST_FORMAT:
        saved = saved_reading(folder / write.reading_of(store.file, "bank"))
        earlier_calls = saved.pop("calls")
        with closing(Cluster(store.url, bank.NAMESPACE)) as cluster:
            cluster.elapsed = bank.SAVED_AT * 1000
            check_the_reading(bank.read_everything(cluster), saved)
            check_that_the_bank_carries_on(cluster, earlier_calls)


def saved_reading(path):
    saved = defaultdict(list)
    for line in path.read_text().splitlines():
        kind, record = json.loads(line)
        saved[kind].append(record)
    return saved


def check_the_reading(read, saved):
    for kind, records in saved.items():
        assert len(read[kind]) == len(records), kind
        for old, new in zip(records, read[kind], strict=True):
            # Records may gain fields.
            kept = old.keys() - WORDING - PASSING
            assert {key: new[key] for key in kept} == {key: old[key] for key in kept}, kind


def upgrade_once_the_killed_node_has_lapsed(url):
    now = to_epoch(START, "start") + shop.SAVED_AT * 1000
    with closing(open_store(url, StoreOptions(shop.NAMESPACE, 20, lambda: now))) as store:
        with pytest.raises(UpgradeBlocked, match=r"1 live node .*: killed/\w+ in namespace 'shop'"):
            store.migrate()
        now += 30_000
        assert store.migrate() == FORMAT


def expect_reasons_to_wait(saved):
    """These are worked out on reading, which format 1's release did not do."""
    running = {(run["job"], run["key"]) for run in saved["runs"] if run["state"] == "running"}
    for run in saved["runs"]:
        if run["state"] == "pending" and run["key"] and (run["job"], run["key"]) in running:
            run["reason"] = "another run with its key is running"


def expect_the_killed_node_dead(saved):
    """This is all that the upgrade changes. The node's runs stay as they were, to be reaped."""
    (killed,) = (node for node in saved["nodes"] if node["name"] == "killed")
    killed.update(state="dead", running=0)
    for job in saved["jobs"]:
        job["nodes"] = 0
    for shard in saved["shards"]:
        shard["node"] = None


def check_the_lock(locks):
    (record,) = locks.records()
    assert record.lock_until.year >= 2036
    if record.lock_until > datetime.now(UTC):
        assert locks.lock(shop.LOCK).try_acquire() is None
        assert locks.force_open(shop.LOCK)
    assert locks.lock(shop.LOCK).try_acquire().release()


def check_that_a_node_carries_on(cluster, earlier_calls):
    admin, calls = cluster.admin, list(earlier_calls)
    highest_token = max(run.token for run in cluster.store.runs(None, None, None, 1000))
    interrupted = {run.job: run.id for run in admin.runs(state="running")}
    (dead_letter,) = (run for run in admin.runs(job="charge") if run.dead_letter)
    cluster.elapsed += 20_000
    new = shop.declare(cluster, calls, node_name="new", allow_commands=True)
    assert new.charge.using(key=3, on_conflict="keep").enqueue(0).status() == "pending"
    assert admin.retry(dead_letter.id)
    cluster.start(new.app)
    cluster.advance("40s")

    def of(job):
        return [tuple(call[1:]) for call in calls if call[0] == job]

    def windows(job):
        return sorted(due for due, *_ in of(job))

    # State goes on counting, for each job, shard and key.
    assert of("tick") == [(20 * n, 0, n, None) for n in range(1, 7)]
    assert of("remind") == [(30 * n, 0, n, None) for n in range(1, 5)]
    assert sorted(call for call in of("sharded") if len(call) > 2) == [
        (30 * n, shard, n, {"region": region})
        for n in range(1, 5)
        for shard, region in enumerate(["eu", "us"])
    ]
    assert {job: windows(job) for job in WINDOWS} == WINDOWS
    assert Counter(order for *_, order in of("charge")) == {1: 1, 2: 3, 3: 1, 4: 2}
    assert new.charge.handle(dead_letter.id).result(0) == {"charged": 2}
    assert {job: admin.run(run).state for job, run in interrupted.items()} == {
        "resumable": "succeeded",
        "fragile": "lost",
        "export": "cancelled",
    }
    assert cluster.store.run(interrupted["resumable"]).token > highest_token
    assert cluster.history("backup")[-1] == (120, "succeeded")
    assert admin.runs(state="pending") == admin.runs(state="running") == []


def check_that_the_bank_carries_on(cluster, earlier_calls):
    admin, calls = cluster.admin, list(earlier_calls)
    cluster.elapsed += 15_000
    new = bank.declare(cluster, calls, node_name="new")
    assert new.plain.using(key="welcome", unique_for="1d").enqueue("again").status() == "succeeded"
    new.plain.using(key="doc", delay="30s", max_delay="45s").enqueue("last edit")
    new.fetch.enqueue()
    cluster.start(new.app)
    cluster.advance("50s")
    assert new.plain.resume_schedule("paused")
    cluster.advance("25s")

    def of(job):
        return [tuple(call[1:]) for call in calls if call[0] == job]

    # The rate and the hold last until 100 s, and the debounce ends 45 s after its first call.
    assert [at // 10 for at, _ in of("sync")] == [0, 0, 10]
    assert [at // 10 for (at,) in of("fetch")] == [10, 10]
    assert of("post") == [(90, 1), (90, 2), (90, 3)]
    assert of("plain") == [(0, "unique"), (105, "last edit"), (120, "aws"), (150, "paused")]
    assert of("total") == [(120, [0, 1, 4, 9])]
    assert [call[1:] for call in of("onboard")] == [("account",), ("acme", {"user": "ada"})]
    assert [call[1:] for call in of("tell")] == [("acme",)]
    assert cluster.history("reconcile") == [(60, "succeeded"), (120, "succeeded")]
    (lost,) = admin.runs(job="wire")
    assert (lost.state, "sending" in lost.output) == ("lost", True)
    assert [run.partition for run in admin.runs(state="pending")] == ["closed"]


# Before and after the store was saved, in seconds from the start.
WINDOWS = {
    "quartz": [30, 60, 90, 120],
    "paced": [0, 25, 50, 75],
    "twice": [5, 95],
    "mornings": [60, 120],
    "downstream": [30, 60, 90, 120],
    "everywhere": [60, 120],
    "resumable": [60, 65, 120],
    "fragile": [120],
    "paused": [],
    "grouped": [],
    "overridden": [45, 90],
    "nightly": [-45 * 3600, -21 * 3600],
    "export": [64],
}


def test_the_saved_stores_cannot_be_overwritten():
    with pytest.raises(SystemExit, match="must stay as its release wrote it"):
        write.main(write.SAVED / "format-1")

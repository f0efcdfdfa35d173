"""Copies and restores keep every record, and nodes carry on from them."""

import io
import secrets
import tracemalloc
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from onbeat import Admin, ConfigError, RetryLater, StoreError, current_run
from onbeat._core.errors import FormatTooOld, UnfitStore
from onbeat._core.operations import InsertParams, When
from onbeat._core.records import KvEntry, Run
from onbeat._transfer import loading, stream
from onbeat.triggers import Every
from tests.engine.test_shard_state import Regions
from tests.formats import dumps, shop, write
from tests.support.servers import RedisServer
from tests.transfer.listings import listed

KEYS = ("ann", "a", "b")


def declare(cluster, calls):
    app = cluster.app(workers=2)

    def note(*details):
        calls.append((current_run().job, *details))

    @app.every("10s", name="tick", missed="all")
    def tick():
        state = current_run().state
        state["count"] = state.get("count", 0) + 1
        note(cluster.seconds(current_run().due), state["count"])

    @app.task(name="post", partition="{account}", ordered=True, rate="1/5s")
    def post(account: str, number: int):
        note(account, number, current_run().token)

    @app.task(name="resize", rate="1/5s")
    def resize(number: int) -> str:
        note(number)
        return str(number) * 300

    @app.task(name="publish")
    def publish():
        batch = current_run().batch
        note(batch.succeeded, batch.failed, len(list(batch.results())))

    @app.task(name="onboard", retries=1, backoff="1m")
    def onboard():
        current_run().step("account", lambda: note("account"))
        if current_run().attempt == 1:
            raise ValueError("not yet")
        note("done")

    @app.task(name="throttled")
    def throttled():
        raise RetryLater("1h", hold="task")

    @app.task(name="remind")
    def remind():
        note(current_run().key, cluster.seconds(current_run().due))

    @app.task(name="broken")
    def broken():
        raise ValueError("é🕗")

    return SimpleNamespace(**locals())


def fill(cluster, calls):
    """Leaves work of every kind half done, and a node that is still running."""
    tasks = declare(cluster, calls)
    tasks.node = cluster.start(tasks.app)
    for number in range(6):
        tasks.post.enqueue("a", number)
        tasks.post.enqueue("b", number)
    members = map(tasks.resize.prepare, range(10))
    tasks.app.batch(members, then=tasks.publish.prepare(), key="album")
    for task in (tasks.onboard, tasks.throttled, tasks.broken):
        task.enqueue()
    tasks.welcome = tasks.remind.using(key="ann", unique_for="1d").enqueue()
    tasks.remind.using(key="late", delay="1d", priority=5, expires="1h").enqueue()
    for key in ("often", "paused"):
        tasks.remind.schedule(Every("15s"), key=key, missed="all")
    tasks.remind.pause_schedule("paused")
    cluster.admin.override("post", rate="1/4s")
    cluster.admin.put_job("dump", {"every": "1d", "command": "true"})
    cluster.advance("22s")
    return tasks


@pytest.fixture
def stopped(open_cluster):
    """A cluster that `fill` has filled, and whose node has left."""
    cluster = open_cluster()
    cluster.calls = []
    cluster.tasks = fill(cluster, cluster.calls)
    cluster.tasks.node.begin_stop()
    cluster.advance("1s")
    return cluster


def saved(cluster, **options):
    file = io.BytesIO()
    cluster.admin.backup(file, **options)
    return io.BytesIO(file.getvalue())


def carry_on(cluster, earlier_calls):
    """Run a node to the end of `fill`'s work, and check that each thing has happened once."""
    calls = list(earlier_calls)
    tasks = declare(cluster, calls)
    cluster.start(tasks.app)
    cluster.advance(100 - cluster.elapsed / 1000 + 0.5)
    of = lambda job: [call[1:] for call in calls if call[0] == job]  # noqa: E731
    assert of("tick") == [(10 * number, number) for number in range(1, 11)]
    for account in "ab":
        assert [number for its, number, _ in of("post") if its == account] == list(range(6))
    tokens = [token for *_, token in of("post")]
    assert tokens == sorted(set(tokens))
    assert sorted(of("resize")) == [(number,) for number in range(10)]
    assert of("publish") == [(10, 0, 10)]
    assert of("onboard") == [("account",), ("done",)]
    assert Counter(key for key, _ in set(of("remind"))) == Counter(key for key, _ in of("remind"))
    assert {key for key, _ in of("remind")} == {"ann", "often"}
    return tasks


@pytest.mark.every_store
def test_a_copy_and_its_backup_change_nothing_and_a_node_carries_on(
    stopped, open_cluster, any_store_url
):
    before = listed(stopped.store, keys=KEYS)
    assert len(before["limits"]) >= 3
    target = open_cluster(any_store_url, after=stopped)
    counts = stopped.admin.copy_to(target.admin)
    assert (counts.schedules, counts.dead_letters, counts.running) == (2, 1, 0)
    assert counts.pending == stopped.store.count(None, "pending", 99) > 10
    assert listed(target.store, keys=KEYS) == before == listed(stopped.store, keys=KEYS)

    restored = open_cluster(after=stopped)
    assert restored.admin.restore(saved(target)) == counts
    assert listed(restored.store, keys=KEYS) == before

    tasks = carry_on(target, stopped.calls)
    assert tasks.remind.using(key="ann", unique_for="1d").enqueue().id == stopped.tasks.welcome.id


def test_runs_in_progress_start_again_only_with_failover(open_cluster, any_store_url):
    source = open_cluster()
    shop.fill(source)
    running = {run.job: run for run in source.store.runs(None, "running", None, 99)}
    target = open_cluster(any_store_url, after=source)
    assert target.admin.restore(saved(source)).running == len(running) == 3
    states = {job: target.store.run(run.id).state for job, run in running.items()}
    assert states == {"fragile": "lost", "export": "cancelled", "resumable": "pending"}
    assert target.store.run(running["export"].id).reason.startswith("superseded")


def test_a_task_without_failover_is_lost_despite_its_retries_and_enqueues_its_on_failure(
    open_cluster,
):
    source, target = open_cluster(), open_cluster()
    app = source.app()

    @app.task(name="tell")
    def tell(run_id: str): ...

    pay = app.task(source.handler("1h"), name="pay", failover=False, retries=3, on_failure=tell)
    handle = pay.enqueue()
    source.start(app)
    source.advance("1s")
    target.admin.restore(saved(source))
    lost = target.store.run(handle.id)
    assert (lost.state, lost.dead_letter) == ("lost", True)
    assert "may have finished" in lost.reason
    (told,) = target.store.runs(None, "pending", None, 9)
    assert (told.job, handle.id in told.payload) == ("tell", True)


@pytest.mark.parametrize("kind", ["limits", "live", "history", "entries"])
def test_a_backup_is_sound_whenever_the_nodes_work_during_it(
    open_cluster, any_store_url, monkeypatch, kind
):
    source, calls = open_cluster(any_store_url), []
    fill(source, calls)
    scan = source.store.scan
    at_the_start = {run.id for run in source.store.runs(None, "pending", None, 99)}

    def scan_after_a_while(its_kind, cursor, limit, size):
        if its_kind == kind and source.elapsed < 40_000:
            source.advance("40s")
        return scan(its_kind, cursor, 3, size)

    monkeypatch.setattr(source.store, "scan", scan_after_a_while)
    file = saved(source)
    target = open_cluster(after=source)
    target.admin.restore(file)
    assert at_the_start <= listed(target.store)["runs"].keys()
    later = []
    target.start(declare(target, later).app)
    target.advance("2m")
    ticks = [due for due, state in target.history("tick") if state == "succeeded"]
    assert ticks == list(range(10, 181, 10))
    windows = Counter(
        run.due for run in target.store.runs("remind", None, None, 99) if run.key == "often"
    )
    assert set(windows.values()) == {1}
    assert [call for call in later if call[0] == "publish"] == [("publish", 10, 0, 10)]
    assert len(target.store.runs("publish", None, None, 9)) == 1
    assert target.store.count("post", "succeeded", 99) == 12


def test_a_key_that_passes_to_another_run_during_a_backup_loses_neither(open_cluster, monkeypatch):
    source = open_cluster()
    app = source.app()
    slow = app.task(source.handler("1h"), name="slow", failover=True)
    first, scan, handles = slow.using(key="k").enqueue(), source.store.scan, []

    def scan_and_claim(kind, cursor, limit, size):
        if kind == "live" and cursor and not handles:
            source.start(app)
            source.advance("1s")
            handles.append(slow.using(key="k").enqueue())
        return scan(kind, cursor, limit, size)

    monkeypatch.setattr("onbeat._transfer.reading.is_empty", lambda store: False)
    monkeypatch.setattr(source.store, "scan", scan_and_claim)
    target = open_cluster()
    counts = target.admin.restore(saved(source))
    assert (counts.running, counts.pending) == (1, 1)
    assert listed(target.store)["runs"].keys() == {first.id, handles[0].id}


def saved_with(source, monkeypatch, action, before):
    """A backup in which `action` happens once, just before the runs of one kind are read."""
    scan, actions = source.store.scan, [action]

    def act_and_scan(kind, *arguments):
        if kind == before and actions:
            actions.pop()()
        return scan(kind, *arguments)

    monkeypatch.setattr("onbeat._transfer.reading.is_empty", lambda store: False)
    monkeypatch.setattr(source.store, "scan", act_and_scan)
    return saved(source)


@pytest.mark.parametrize("key", [None, "k"])
def test_a_dead_letter_that_is_retried_during_a_backup_is_in_it(open_cluster, monkeypatch, key):
    source, target = open_cluster(), open_cluster()
    tasks = declare(source, [])
    handle = tasks.broken.using(key=key).enqueue()
    node = source.start(tasks.app)
    source.advance("1s")
    node.begin_stop()
    source.advance("1s")
    file = saved_with(source, monkeypatch, lambda: source.admin.retry(handle.id), "history")
    target.admin.restore(file)
    assert target.store.run(handle.id).state == "pending"


def test_a_backfill_that_goes_on_during_a_backup_runs_each_window_once(open_cluster, monkeypatch):
    def start(cluster):
        app = cluster.app()
        app.cron("0 * * * *", name="bill")(cluster.handler("10s"))
        cluster.start(app)

    source = open_cluster()
    start(source)
    source.advance("1s")
    now = source.admin.now()
    source.admin.backfill("bill", now - timedelta(hours=5), now)
    source.advance("5s")
    file = saved_with(source, monkeypatch, lambda: source.advance("20s"), "live")
    target = open_cluster(after=source)
    target.admin.restore(file)
    for cluster in source, target:
        start(cluster)
        cluster.advance("3m")
    assert len(source.history("bill")) == 5
    assert target.history("bill") == source.history("bill")


def test_a_window_after_an_upstream_that_ends_during_a_backup_is_in_it(open_cluster, monkeypatch):
    source = open_cluster()
    app = source.app()
    app.every("1m", name="export")(source.handler("10s"))
    app.job(name="send", after="export")(source.handler())
    source.start(app)
    source.advance("65s")
    file = saved_with(source, monkeypatch, lambda: source.advance("20s"), "live")
    target = open_cluster(after=source)
    target.admin.restore(file)
    assert target.history("send") == [(60, "succeeded")]


def test_a_source_with_a_live_node_and_a_target_in_use_are_refused(stopped, open_cluster):
    live, target = open_cluster(), open_cluster()
    fill(live, [])
    with pytest.raises(ConfigError, match="has 1 live node"):
        live.admin.copy_to(target.admin)
    with pytest.raises(ConfigError, match="has 1 live node"):
        stopped.admin.copy_to(live.admin)
    with pytest.raises(ConfigError, match="is not empty"):
        stopped.admin.copy_to(stopped.admin)
    with pytest.raises(ConfigError, match="is empty"):
        target.admin.copy_to(open_cluster().admin)
    declare(target, []).broken.enqueue()
    before = listed(target.store)
    with pytest.raises(ConfigError, match="is not empty"):
        target.admin.restore(saved(stopped))
    assert listed(target.store) == before


@pytest.mark.parametrize("writer", ["producer", "node"])
def test_a_write_to_the_source_is_noticed_and_a_second_copy_has_it(stopped, open_cluster, writer):
    def write(stage, count):
        if stage == "loading" and writer == "producer":
            stopped.tasks.remind.reschedule("late", delay="2d")
        elif stage == "loading":
            stopped.start(declare(stopped, []).app).begin_stop()

    target = open_cluster(after=stopped)
    with pytest.raises(StoreError, match=r"wrote to the namespace .* during the copy"):
        stopped.admin.copy_to(target.admin, progress=write)
    stopped.admin.copy_to(target.admin)
    assert listed(target.store) == listed(stopped.store)


class Killed(BaseException):
    pass


def die_at(wanted):
    def progress(stage, count):
        if stage == wanted:
            raise Killed

    return progress


def test_after_a_kill_nodes_stay_off_and_a_second_try_keeps_only_producers_work(
    stopped, open_cluster, any_store_url
):
    target = open_cluster(any_store_url, after=stopped)
    with pytest.raises(Killed):
        stopped.admin.copy_to(target.admin, progress=die_at("counting"))
    tasks = declare(target, [])
    with pytest.raises(UnfitStore, match="has not finished"):
        tasks.app.start()
    with pytest.raises(UnfitStore, match="has not finished"):
        saved(target)
    assert target.store.members().nodes == []
    added = [tasks.broken.enqueue(), tasks.remind.using(key="both", delay="1d").enqueue()]
    assert tasks.remind.cancel("late")

    # The operator goes back to the source for a while, so what was loaded is out of date.
    node = stopped.start(declare(stopped, stopped.calls).app)
    stopped.advance("10s")
    rival = stopped.tasks.remind.using(key="both", delay="2d").enqueue()
    node.begin_stop()
    stopped.advance("1s")
    target.elapsed = stopped.elapsed
    with pytest.raises(Killed):
        stopped.admin.copy_to(target.admin, progress=die_at("loading"))
    stopped.admin.copy_to(target.admin)

    source, copied = listed(stopped.store), listed(target.store)
    old, new = source.pop("runs"), copied.pop("runs")
    assert copied == source
    assert [new.pop(handle.id).state for handle in added] == ["pending", "pending"]
    changed = {run.key: run.state for run in new.values() if run != old[run.id]}
    assert (changed, new.keys()) == ({"late": "cancelled", "both": "cancelled"}, old.keys())
    assert new[rival.id].state == "cancelled"
    carry_on(target, stopped.calls)


def test_a_second_try_takes_back_how_the_first_ended_the_runs_in_progress(
    open_cluster, any_store_url, monkeypatch
):
    source, target = open_cluster(), open_cluster(any_store_url)
    app = source.app()

    @app.task(name="refund")
    def refund(run_id: str): ...

    app.task(source.handler("5s"), name="pay", failover=False, on_failure=refund).enqueue()
    app.task(source.handler("5s"), name="mail").enqueue()
    app.every("10s", name="tick", missed="all")(source.handler("5s"))
    source.advance("1s")
    node = source.start(app)
    source.advance("3s")
    early = saved(source)
    source.advance("9s")
    files = early, saved(source)
    source.advance("20s")
    node.begin_stop()
    source.advance("10s")
    for file in files:
        with monkeypatch.context() as patch:
            patch.setattr(loading._Loading, "finish", lambda _: die_at("end")("end", 0))
            with pytest.raises(Killed):
                target.admin.restore(file)
    source.admin.copy_to(target.admin)
    assert listed(target.store) == listed(source.store)


def test_a_store_in_an_older_format_is_left_as_it_is(stopped, tmp_path):
    store = dumps.Sqlite(tmp_path)
    store.load((write.SAVED / "format-1" / store.file).read_text(encoding="utf-8"))
    with Admin(store.url, namespace="other") as old:
        for move in (
            lambda: old.restore(saved(stopped)),
            lambda: old.backup(io.BytesIO()),
            lambda: old.copy_to(Admin("memory://")),
        ):
            with pytest.raises(FormatTooOld, match="onbeat migrate"):
                move()
        assert old._context.store.stored_format() == 1


def test_a_second_restore_stops_one_that_is_still_going(stopped, open_cluster):
    target = open_cluster(after=stopped)

    def overtake(stage, count):
        if stage == "loading":
            target.admin.restore(saved(stopped))

    with pytest.raises(StoreError, match="has taken over"):
        target.admin.restore(saved(stopped), progress=overtake)
    assert listed(target.store) == listed(stopped.store)


def test_a_record_that_goes_missing_keeps_the_target_shut(stopped, open_cluster):
    target = open_cluster(after=stopped)

    def delete(stage, count):
        if stage == "loading":
            target.store.drop_schedule("remind", "often")

    with pytest.raises(StoreError, match="schedules: 1 of 2"):
        stopped.admin.copy_to(target.admin, progress=delete)
    with pytest.raises(UnfitStore):
        declare(target, []).app.start()


def test_one_database_cannot_hold_a_run_twice(stopped, open_cluster, tmp_path):
    first = open_cluster(f"sqlite:///{tmp_path}/jobs.db", after=stopped)
    stopped.admin.copy_to(first.admin)
    before = listed(first.store)
    second = first.admin.in_namespace("second")
    with second, pytest.raises(ConfigError, match="can hold it only once"):
        second.restore(saved(stopped))
    assert listed(first.store) == before


def test_a_zookeeper_that_is_too_small_is_refused(stopped, zookeeper, namespace):
    def copy(option):
        with Admin(f"{zookeeper.url}?{option}", namespace=namespace) as target:
            stopped.admin.copy_to(target)

    for option in ("max_pending=5", "max_history=5"):
        with pytest.raises(ConfigError, match=f"too small: it has {option}"):
            copy(option)
    # Schedules and dead letters count too, which shows only as they are loaded.
    with pytest.raises(StoreError, match="passes the limit of max_pending"):
        copy(f"max_pending={stopped.store.count(None, 'pending', 99)}")
    copy("max_pending=999")


def test_a_redis_that_is_too_small_is_refused_and_can_be_enlarged():
    run = Run("", "task", 1, "queue", 1, payload="x" * 2000)
    runs = [replace(run, id=secrets.token_hex(14)) for _ in range(5000)]
    with Admin("memory://") as source, RedisServer() as server, Admin(server.url) as target:
        source._context.store.load(runs)
        server.ask("CONFIG", "SET", "maxmemory", "1900kb")
        with pytest.raises(ConfigError, match="too small: its maxmemory"):
            source.copy_to(target)
        server.ask("CONFIG", "SET", "maxmemory", "5mb")
        with pytest.raises(StoreError, match="maxmemory"):
            source.copy_to(target)
        server.ask("CONFIG", "SET", "maxmemory", "50mb")
        assert source.copy_to(target).pending == target._context.store.count(None, "pending", 9999)


def test_a_node_that_joins_as_a_restore_begins_is_refused(open_cluster):
    cluster, calls = open_cluster(), []
    node = cluster.start(declare(cluster, calls).app, begin=False)

    def mark_and_join(join):
        cluster.store.write_kv([KvEntry("restore", "unfinished", "mark")])
        return join()

    node.link.intercept("join", mark_and_join)
    cluster.advance("30s")
    assert (calls, cluster.store.members().manifests) == ([], [])


def test_memory_does_not_grow_with_the_payloads(tmp_path):
    run, size = Run("", "task", 1, "queue", 1), 200_000
    with Admin(f"sqlite:///{tmp_path}/a.db") as old, Admin(f"sqlite:///{tmp_path}/b.db") as new:
        for number in range(200):
            key = str(number) if number % 2 else None
            large = replace(run, id=secrets.token_hex(14), key=key, payload=f"{number}".ljust(size))
            old._context.store.enqueue([InsertParams(large, When(0))], False)
        tracemalloc.start()
        try:
            old.backup(tmp_path / "backup")
            assert new.restore(tmp_path / "backup").pending == 200
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 10 * stream.PAGE_BYTES < 200 * size


def test_a_restored_shard_finds_the_state_of_its_parameter(open_cluster):
    regions = Regions(open_cluster())
    for shards in (["n", "s"], ["s", "e"]):
        regions.deploy(shards)
        regions.next_window()
    for node in regions.cluster.nodes:
        node.begin_stop()
    regions.cluster.advance("1s")
    restored = Regions(open_cluster(after=regions.cluster))
    restored.cluster.admin.restore(saved(regions.cluster))
    restored.deploy(["e", "s", "n"])
    assert restored.next_window() == ["ee", "sss", "nn"]

"""A batch's `then` runs once, after every member, however those end."""

import asyncio
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace

import pytest

from onbeat import ConfigError, OnbeatError, RunFailed, current_run
from onbeat._core.batches import RESULTS_BUCKET, VALUES_BUCKET
from onbeat._shared.batches import KEYS_BUCKET, OPEN_BUCKET, RECORDS_BUCKET, cancel_batch
from onbeat.stores.transactional import DeferredStore
from onbeat.tasks import enqueueing


@dataclass
class Photo:
    number: int
    data: str = ""


class Album:
    """`resize` takes its number in seconds, and fails for those in `broken`."""

    def __init__(self, cluster, **options):
        self.cluster, self.broken, self.resized, self.published = cluster, set(), [], []
        self.app = app = cluster.app(**options)
        app._producer.clock.wall = cluster._store_now

        @app.task
        def resize(number: int, seconds: float = 0, size: int = 0) -> Photo:
            current_run().sleep(seconds)
            if number in self.broken:
                raise ValueError("it is no photo")
            self.resized.append(number)
            return Photo(number, "x" * size)

        @app.task
        def publish(album: int = 0) -> None:
            batch = current_run().batch
            numbers = [photo.number for photo in batch.results()]
            self.published.append((batch.total, batch.succeeded, batch.failed, numbers))

        self.resize, self.publish = resize, publish

    def batch(self, numbers, **options):
        calls = map(self.resize.prepare, numbers)
        return self.app.batch(calls, **{"then": self.publish.prepare()} | options)


@pytest.fixture
def album(cluster):
    return Album(cluster)


@pytest.fixture
def memory_album(memory_cluster):
    return Album(memory_cluster)


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(enqueueing, "BATCH_SIZE", 3)


def stored_entries(cluster):
    buckets = RECORDS_BUCKET, OPEN_BUCKET, KEYS_BUCKET, RESULTS_BUCKET, VALUES_BUCKET
    return [entry for bucket in buckets for entry in cluster.store.kv_entries(bucket, "", 100)]


def stop_after(count, numbers):
    yield from islice(numbers, count)
    raise ConnectionError("the cursor was closed")


def test_then_gets_the_results_in_the_order_of_the_calls(cluster, album):
    album.broken = {2}
    calls = [album.resize.prepare(n, seconds=(4 - n) / 4, size=300 * n) for n in range(4)]
    batch = album.app.batch(calls, then=album.publish.prepare())
    cluster.start(album.app), cluster.start(album.app)
    cluster.advance("900ms")
    assert (batch.status(), album.published) == (("running", 4, 2, 1), [])
    cluster.advance("1s")
    assert album.published == [(4, 3, 1, [0, 1, 3])]
    assert list(batch.items()) == [(n, Photo(n, "x" * 300 * n)) for n in (0, 1, 3)]
    (then,) = cluster.admin.runs(job="publish")
    assert (then.batch, cluster.admin.batch(batch.id).then_id) == (batch.id, then.id)


def test_an_empty_batch_ends_at_once(cluster, album):
    assert album.batch([]).status() == ("ended", 0, 0, 0)
    cluster.start(album.app)
    assert album.published == [(0, 0, 0, [])]


def test_members_that_never_start_count_as_failed(cluster, album):
    later = {"delay": "1h"}
    options = later, later | {"key": 1}, later | {"key": 2}, {"expires": "1s"}
    batch = album.app.batch(
        (album.resize.using(**each).prepare(n) for n, each in enumerate(options)),
        then=album.publish.prepare(),
    )
    cluster.admin.cancel(f"{batch.id}-0000000")
    album.resize.cancel(1)
    album.resize.using(key=2).enqueue(9)
    cluster.elapsed += 2000
    cluster.start(album.app)
    cluster.advance("6s")
    assert (album.published, album.resized) == ([(4, 0, 4, [])], [9])
    failed = cluster.admin.failed_members(batch.id, limit=3)
    rest = cluster.admin.failed_members(batch.id, after=failed.next)
    assert [run.state for run in failed.items + rest.items] == ["cancelled"] * 3 + ["skipped"]


def test_a_debounced_call_replaces_a_member_and_does_not_become_it(cluster, album):
    batch = album.app.batch([album.resize.using(key=1, delay="1m").prepare(1)])
    album.resize.using(key=1, max_delay="1m").enqueue(2)
    cluster.start(album.app)
    cluster.advance("1s")
    assert (batch.status(), album.resized) == (("ended", 1, 0, 1), [2])


@pytest.mark.parametrize("what", ["request", "reply"])
def test_then_is_enqueued_once_although_its_node_dies_there(cluster, album, what):
    first = cluster.start(album.app)
    lost = first.link.lose(what, "enqueue_if")
    album.batch(range(3))
    cluster.simulation.run_for(2000, lambda: bool(lost))
    first.kill()
    cluster.start(album.app), cluster.start(album.app)
    cluster.advance("17s")
    assert (len(lost), album.published) == (1, [(3, 3, 0, [0, 1, 2])])


def test_two_nodes_that_find_the_end_together_enqueue_one_then(memory_cluster, memory_album):
    slow = memory_cluster.start(memory_album.app)
    other = memory_cluster.start(memory_album.app)
    other.frozen = True

    def after_the_other(call):
        other.engine._batch_closer.end_batches(is_routine=True)
        assert batch.status().state == "ended"
        return call()

    slow.link.intercept("enqueue_if", after_the_other)
    batch = memory_album.batch(range(2))
    memory_cluster.advance("2s")
    assert len(memory_cluster.admin.runs(job="publish")) == 1


def test_a_dead_letter_that_is_retried_later_changes_only_the_counts(cluster, album):
    album.broken = {1}
    batch = album.batch(range(2))
    cluster.start(album.app)
    cluster.advance("1s")
    album.broken = set()
    assert cluster.admin.retry_failed("resize") == 1
    assert batch.status() == ("ended", 2, 1, 0)
    cluster.advance("6s")
    assert (batch.status(), album.published) == (("ended", 2, 2, 0), [(2, 1, 1, [0])])


def test_cancelling_ends_every_member_and_then_still_runs(cluster):
    album = Album(cluster, workers=1)
    calls = (album.resize.prepare(n, seconds=n and 60) for n in range(4))
    batch = album.app.batch(calls, then=album.publish.prepare())
    cluster.start(album.app)
    cluster.advance("1s")
    assert batch.cancel() == 3
    cluster.advance("4s")
    assert (album.published, batch.cancel()) == ([(4, 1, 3, [0])], 0)


def test_results_last_until_then_has_left_the_history(memory_cluster):
    album = Album(memory_cluster, history="1m", node_timeout="1m")
    memory_cluster.start(album.app)
    calls = [album.resize.prepare(n, size=300) for n in range(40)]
    batch = album.app.batch(calls, then=album.publish.using(delay="10m").prepare(), key="album")
    memory_cluster.advance("9m")
    assert memory_cluster.admin.runs(job="resize") == []
    memory_cluster.advance("90s")
    assert album.published == [(40, 40, 0, list(range(40)))]
    memory_cluster.advance("4m")
    assert stored_entries(memory_cluster) == []
    with pytest.raises(RunFailed, match="no longer kept"):
        list(batch.results())
    assert album.batch([], key="album").id != batch.id


@pytest.mark.usefixtures("small_groups")
def test_a_key_returns_the_first_batch(cluster, album):
    first = album.batch(range(7), key=1)
    assert album.batch(range(50), key=1).id == first.id != album.batch([], key=2, then=None).id
    cluster.start(album.app)
    cluster.advance("1s")
    assert album.batch([9], key=1).id == first.id
    assert album.published == [(7, 7, 0, list(range(7)))]


@pytest.mark.usefixtures("small_groups")
def test_then_waits_for_the_last_call_and_a_second_producer_stores_the_rest(cluster, album):
    cluster.start(album.app)
    with pytest.raises(ConnectionError) as error:
        album.batch(stop_after(11, range(20)), key="album")
    cluster.advance("6s")
    (record,) = cluster.admin.find_batches().items
    assert (record.state, record.total, record.succeeded, album.published) == (
        "abandoned",
        6,
        6,
        [],
    )
    assert record.id in error.value.__notes__[0]
    assert [each.subject for each in cluster.admin.doctor() if each.about == "batch"] == [record.id]
    with pytest.raises(RunFailed, match="abandoned"):
        album.app.get_batch(record.id).wait()
    for others in (range(1, 20), range(6), range(2)):
        with pytest.raises(ConfigError, match="has this key, and other calls"):
            album.batch(others, key="album")

    assert album.batch(range(20), key="album").id == record.id
    cluster.advance("2s")
    assert (sorted(album.resized), album.published) == ([*range(20)], [(20, 20, 0, [*range(20)])])


@pytest.mark.usefixtures("small_groups")
def test_a_killed_producer_is_reported_and_its_batch_can_be_given_up(memory_cluster, memory_album):
    def killed():
        yield from range(8)
        raise SystemExit

    admin = memory_cluster.admin
    with pytest.raises(SystemExit):
        memory_album.batch(killed(), key="album")
    (record,) = admin.find_batches().items
    assert record.state == "filling"
    memory_cluster.elapsed += 601_000
    assert "batch-abandoned" in [each.code for each in admin.doctor()]
    writes = []
    transaction = SimpleNamespace(
        add=writes.append, latest=lambda fact: next((w for w in writes if fact in w.facts), None)
    )
    for _ in "12":
        assert cancel_batch(DeferredStore(memory_cluster.store, transaction), record.id, "", 0) == 3
    assert admin.cancel_batch(record.id) == 3
    assert "batch-abandoned" not in [each.code for each in admin.doctor()]
    assert memory_album.batch([5], key="album").id != record.id
    memory_cluster.start(memory_album.app)
    memory_cluster.advance("6s")
    assert memory_album.published == [(1, 1, 0, [5])]


@pytest.mark.usefixtures("small_groups")
def test_two_producers_with_one_key_store_each_call_once(memory_cluster, memory_album):
    def overtaken():
        yield from range(10)
        with pytest.raises(ConnectionError):
            memory_album.batch(stop_after(16, range(20)), key="album")
        yield from range(10, 20)

    memory_album.batch(overtaken(), key="album")
    memory_cluster.start(memory_album.app)
    memory_cluster.advance("1s")
    assert (len(memory_album.resized), memory_album.published) == (20, [(20, 20, 0, [*range(20)])])


@pytest.mark.usefixtures("small_groups")
def test_a_producer_learns_that_its_batch_was_cancelled(memory_cluster, memory_album):
    def cancelled():
        yield from range(10)
        memory_cluster.admin.cancel_batch(memory_cluster.admin.find_batches().items[0].id)
        yield from range(10)

    with pytest.raises(OnbeatError, match="was cancelled while"):
        memory_album.batch(cancelled())
    assert memory_cluster.admin.runs(state="pending") == []


def test_a_result_that_could_not_be_kept_is_not_passed_over(memory_cluster):
    app = memory_cluster.app()
    batch = app.batch([app.task(name="odd")(lambda: {1, 2}).prepare()])
    memory_cluster.start(app)
    assert batch.succeeded == 1
    with pytest.raises(RunFailed, match="succeeded, but its result was not kept"):
        list(batch.results())


def test_a_coroutine_has_each_call(memory_cluster, memory_album):
    async def use():
        batch = await memory_album.app.abatch(map(memory_album.resize.prepare, range(70)))
        memory_cluster.start(memory_album.app)
        memory_cluster.advance("1s")
        await batch.await_(timeout="1s")
        numbers = [photo.number async for photo in batch.aresults()]
        return numbers, await batch.astatus(), await batch.acancel()

    assert asyncio.run(use()) == ([*range(70)], ("ended", 70, 70, 0), 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": 1, "on_conflict": "keep"}, "no run of its own"),
        ({"key": 1, "unique_for": "1h"}, "no run of its own"),
        ({"key": 1, "max_delay": "1h"}, "no run of its own"),
        ({"connection": object()}, "give it to the batch"),
    ],
)
def test_a_call_that_cannot_be_part_of_a_batch_is_refused(memory_album, options, message):
    call = memory_album.resize.using(**options).prepare(1)
    for arguments in ({"calls": [call]}, {"calls": [], "then": call}):
        with pytest.raises(ConfigError, match=message):
            memory_album.app.batch(**arguments)
    with pytest.raises(ConfigError, match="is not a prepared call"):
        memory_album.app.batch([], then=memory_album.publish)
    assert stored_entries(memory_album.cluster) == []

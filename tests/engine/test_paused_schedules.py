"""Reading, pausing and resuming one run-time schedule by its key."""

from onbeat.triggers import At, Every
from tests.engine.test_schedules import at, worker


def fired(cluster, key):
    return [due for due, its_key, _ in cluster.labels if its_key == key]


def skipped(cluster):
    return [(run.key, run.windows) for run in cluster.admin.runs(state="skipped")]


def test_one_key_stops_and_goes_on_from_the_present(cluster):
    digest, _ = worker(cluster)
    digest.schedule_many((Every("4s"), key, [0]) for key in ("a", "ab"))
    cluster.advance("5s")
    assert digest.pause_schedule("a")
    cluster.advance("12s")
    paused = digest.get_schedule("a")
    assert (paused.paused, paused.next, digest.get_schedule("ab").next) == (True, None, at(20))
    assert cluster.store.schedules("digest", "a", 1)[0].wake_at is None
    assert digest.resume_schedule("a")
    assert (digest.get_schedule("a").paused, digest.get_schedule("a").next) == (False, at(20))
    cluster.advance("8s")
    assert (fired(cluster, "a"), fired(cluster, "ab")) == ([4, 20, 24], [4, 8, 12, 16, 20, 24])
    assert skipped(cluster) == [("a", 3)]
    assert cluster.store.schedules("digest", "a", 1)[0].schedule_state == ""


def test_a_key_without_a_schedule_is_not_taken_for_its_neighbour(memory_cluster):
    digest, _ = worker(memory_cluster)
    digest.schedule(Every("4s"), key="ab", args=[0])
    assert digest.get_schedule("a") is None
    assert (digest.pause_schedule("a"), digest.resume_schedule("a")) == (False, False)


def test_a_pause_outlasts_scheduling_again_but_not_unscheduling(cluster):
    digest, _ = worker(cluster)
    digest.schedule(Every("4s"), key="a", args=[0])
    digest.pause_schedule("a")
    for interval in ("4s", "3s"):
        digest.schedule(Every(interval), key="a", args=[1])
        cluster.advance("5s")
    assert (fired(cluster, "a"), digest.get_schedule("a").paused) == ([], True)
    digest.unschedule("a")
    digest.schedule(Every("4s"), key="a", args=[0])
    cluster.advance("3s")
    assert fired(cluster, "a") == [12]


def test_resuming_what_is_not_paused_and_pausing_with_no_node_lose_nothing(memory_cluster):
    cluster = memory_cluster
    digest, _ = worker(cluster, start=False)
    digest.schedule_many(((Every("4s"), key, [0]) for key in "ab"), missed="all")
    digest.pause_schedule("b")
    cluster.advance("9s")
    for key in "abb":
        digest.resume_schedule(key)
    cluster.advance("4s")
    worker(cluster)
    cluster.advance("2s")
    assert (fired(cluster, "a"), fired(cluster, "b")) == ([4, 8, 12], [12])
    assert skipped(cluster) == [("b", 2)]


def test_a_paced_and_a_single_schedule_wait_too(memory_cluster):
    cluster = memory_cluster
    digest, _ = worker(cluster)
    digest.schedule(Every("4s", mode="after-finish"), key="paced", args=[0])
    digest.schedule(At(at(6)), key="once", args=[0])
    cluster.advance("1s")
    for key in ("paced", "once"):
        digest.pause_schedule(key)
    cluster.advance("60s")
    assert [each.key for each in digest.schedules()] == ["once", "paced"]
    for key in ("paced", "once"):
        digest.resume_schedule(key)
    cluster.advance("9s")
    assert (fired(cluster, "paced"), fired(cluster, "once")) == ([0, 65, 69], [])
    assert [each.key for each in digest.schedules()] == ["paced"]
    assert sorted(skipped(cluster)) == [("once", 1), ("paced", 1)]

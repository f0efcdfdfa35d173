"""A shard's `state` stays with its parameter, whatever becomes of the list."""

import pytest

from onbeat import current_run
from onbeat._core.records import KvEntry


class Regions:
    """Each shard of the job adds its parameter to a list in its state."""

    def __init__(self, cluster):
        self.cluster, self.seen = cluster, []

    def deploy(self, shards, name="close", **options):
        """Start a node beside those that there are."""
        app = self.cluster.app()

        @app.every("10s", name=name, shards=shards, **options)
        def close():
            run = current_run()
            run.state["visits"] = run.state.get("visits", "") + (run.parameter or "-")
            self.seen.append((run.shard, run.state["visits"]))

        self.cluster.start(app)
        self.cluster.advance("1s")

    def next_window(self):
        self.seen.clear()
        self.cluster.advance(15 - self.cluster.elapsed // 1000 % 10)
        return [visits for _, visits in sorted(self.seen)]


def test_state_follows_its_parameter_through_a_rolling_deploy(cluster):
    regions = Regions(cluster)
    regions.deploy(["n", "s"])
    assert regions.next_window() == ["n", "s"]
    regions.deploy(["s", "e"])
    assert regions.next_window() == ["ss", "e"]
    regions.deploy(["w", "e", "n", "s"])
    assert regions.next_window() == ["w", "ee", "nn", "sss"]


def test_state_that_is_stored_by_number_is_found_after_a_change(memory_cluster):
    regions = Regions(memory_cluster)
    regions.deploy(["n", "s"])
    # As release 0.1.0 left it. The last is of a parameter that it had already lost.
    memory_cluster.store.write_kv(
        [KvEntry("state/close", f"shard/{n}", f'{{"visits":"{n}"}}') for n in range(3)]
    )
    regions.deploy(["s", "n", "e"])
    assert regions.next_window() == ["1s", "0n", "e"]


@pytest.mark.parametrize("options", [{}, {"overlap": "queue"}, {"before_window": lambda: None}])
def test_state_follows_through_overrides_and_a_rename(memory_cluster, options):
    regions, admin = Regions(memory_cluster), memory_cluster.admin
    regions.deploy(["n", "s"], **options)
    assert regions.next_window() == ["n", "s"]
    admin.override("close", shards=["e", "n"])
    assert regions.next_window() == ["e", "nn"]
    regions.deploy(["s"], name="shut", aliases=["close"], **options)
    assert regions.next_window() == ["ee", "nnn"]
    admin.override("shut", shards=["s", "e"])
    assert regions.next_window() == ["ss", "eee"]


def test_equal_parameters_have_a_state_each(memory_cluster):
    regions = Regions(memory_cluster)
    regions.deploy(["n", "n"])
    assert regions.next_window() == ["n", "n"]
    regions.deploy(["s", "n", "n", "n"])
    assert regions.next_window() == ["s", "nn", "nn", "n"]
    regions.deploy(["n", "s", "s", "n", "n"])
    assert regions.next_window() == ["nnn", "ss", "s", "nnn", "nn"]


def test_the_first_parameters_take_over_from_a_count(memory_cluster):
    regions = Regions(memory_cluster)
    regions.deploy(1)
    assert regions.next_window() == ["-"]
    regions.deploy(["n", "s"])
    assert regions.next_window() == ["-n", "s"]
    regions.deploy(["s", "n"])
    assert regions.next_window() == ["ss", "-nn"]

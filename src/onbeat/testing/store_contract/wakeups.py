"""Wake-ups, for the stores that have them."""

from collections.abc import Iterator

import pytest

from onbeat.model.operations import Effects, Post, Topic
from onbeat.stores.protocols import Listener
from onbeat.testing.store_contract.rig import Rig, Rigged


def _expect(listener: Listener, *topics: Topic) -> None:
    """The topics of one write may arrive apart."""
    heard: set[Topic] = set()
    while not heard.issuperset(topics) and (more := listener.wait(30)):
        heard |= more
    assert heard == set(topics)


class WakeupsContract(Rigged):
    @pytest.fixture
    def listener(self, rig: Rig) -> Iterator[Listener]:
        listener = rig.open().listen()
        if listener is None:
            pytest.skip("this store has no wake-ups")
        yield listener
        listener.close()

    def test_listeners_hear_of_amendments_and_of_runs(self, rig: Rig, listener: Listener) -> None:
        node = rig.node("job")
        _expect(listener, "jobs", "revision")
        rig.fire(node, rig.run("job"))
        _expect(listener, "runs")
        (run,) = rig.claim(node)
        assert listener.wait(0) == set()
        rig.store.settle([rig.handed_back(run)])
        _expect(listener, "runs")
        rig.claim(node)
        rig.store.cancel(run.id, "why")
        _expect(listener, "revision")

    def test_listeners_hear_of_schedules_and_of_posts(self, rig: Rig, listener: Listener) -> None:
        node, post = rig.node("job"), Post("job", "line")
        rig.fire(node, rig.run("job", 1), rig.run("job", 2))
        _expect(listener, "jobs", "revision", "runs")
        rig.schedule("job", "key")
        _expect(listener, "jobs")
        rig.store.post([post])
        _expect(listener, "jobs")
        (run,) = rig.claim(node, 1)
        rig.store.settle([rig.finished(run)], {run.id: Effects((post,))})
        _expect(listener, "jobs")
        rig.store.cancel(rig.runs(state="pending")[0].id, "why", Effects((post,)))
        _expect(listener, "jobs")

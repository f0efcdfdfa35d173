"""Nine shards follow real nodes as they join, stop and die in the middle of windows."""

import time
from collections import Counter

import pytest

from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

# Under "all" the windows take turns, so holding one up skips none.
JOBS = {"sync": {"kind": "gated", "shards": 9, "failover": True, "missed": "all"}}


@pytest.mark.matrix
def test_every_window_completes_each_shard(cluster):
    ledger = cluster.ledger

    def hold(due):
        """Let earlier windows end, and return this one's shards by node once all have started."""
        cluster.open_gate(before=due)
        wait_for(lambda: len(ledger.entries(due=due)) == 9, f"the shards of {due}", 60)
        return Counter(entry.node for entry in ledger.entries(due=due))

    def wait_for_takeover(due, count):
        wait_for(lambda: len(ledger.entries(due=due, attempt=2)) == count, "the shards to move")

    _, second, third = cluster.join("a", "b", "c", jobs=JOBS, shutdown_grace=0)
    first = int(time.time()) + 1
    assert hold(first) == {"a": 3, "b": 3, "c": 3}

    cluster.join("d", jobs=JOBS)
    shares = hold(first + 1)
    assert (sorted(shares.values()), shares["d"]) == ([2, 2, 2, 3], 2)

    second.stop()
    wait_for_takeover(first + 1, shares["b"])
    assert hold(first + 2) == {"a": 3, "c": 3, "d": 3}

    third.kill()
    wait_for_takeover(first + 2, 3)
    shares = hold(first + 3)
    assert (sorted(shares), sorted(shares.values())) == (["a", "d"], [4, 5])

    hold(first + 4)
    finished = Counter((entry.due, entry.shard) for entry in ledger.entries("finished"))
    windows = range(int(ledger.entries()[0].due), first + 4)
    assert finished == {(due, shard): 1 for due in windows for shard in range(9)}
    ended = [run for run in cluster.admin.runs(limit=1000) if run.due.timestamp() in windows]
    assert Counter(run.state for run in ended) == {"succeeded": 9 * len(windows)}

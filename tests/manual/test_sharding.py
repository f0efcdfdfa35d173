"""The guide to sharding does what it says."""

from collections import Counter
from datetime import UTC, datetime

import pytest

from onbeat.testing import Harness
from tests.manual.pages import run_page


@pytest.fixture
def guide(monkeypatch):
    return run_page("sharding.md", monkeypatch)


def just_before(hour):
    return datetime(2030, 1, 7, hour - 1, 59, tzinfo=UTC)


def test_shards_spread_over_the_nodes(guide, capsys):
    with Harness(guide.app, start=just_before(2), nodes=2) as cluster:
        cluster.advance("2m")
    assert Counter(run.node for run in cluster.runs("sync_accounts")) == {"node-1": 4, "node-2": 4}
    assert sorted(run.node for run in cluster.runs("clear_local_cache")) == ["node-1", "node-2"]
    accounts = [f"the accounts whose id % 8 is {shard}" for shard in range(8)]
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == ["closing north", "closing south", *accounts]


def test_labels_choose_the_node(guide):
    with Harness(guide.app, start=just_before(3)) as cluster:
        cluster.add_node(name="near", labels={"zone": "a"})
        video = guide.transcode.enqueue(1)
        cluster.advance("2m")
        assert video.status() == "pending"
        cluster.add_node(name="large", labels={"gpu": "yes"})
        cluster.advance("5s")
    assert [run.node for run in cluster.runs("rebuild_index")] == ["near"]
    assert [run.node for run in cluster.runs("transcode")] == ["large"]


def test_the_hooks_surround_the_shards(guide, capsys):
    with Harness(guide.app, start=just_before(4), nodes=2) as cluster:
        cluster.advance("2m")
    lines = [line for line in capsys.readouterr().out.splitlines() if "accounts" not in line]
    assert lines == ["preparing", *["billing"] * 4, "failed shards: []"]

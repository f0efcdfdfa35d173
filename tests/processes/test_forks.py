"""A forked child shares neither its parent's node nor its connections."""

import pytest

from tests.processes.cluster import TICK

pytestmark = pytest.mark.slow


def test_a_child_inherits_no_node_and_can_administer_without_hurting_its_parent(cluster):
    # The fast job makes it likely that a fork comes in the middle of a call to the store.
    jobs = TICK | {"busy": {"every": "10ms"}}
    parent = cluster.start("parent", jobs, module="forking", node_timeout="10s")
    parent.wait_for_log("the children exited")
    assert "the children exited with {0}" in parent.log()
    cluster.wait_for_windows(2)
    assert cluster.states() == [("parent", "alive")]

    parent.proceed()
    assert parent.wait() == 0
    assert cluster.states() == [("parent", "left")]
    assert cluster.ledger.duplicates("tick") == cluster.ledger.duplicates("busy") == []
    assert parent.complaints() == []


def test_a_child_can_be_a_node_after_its_parent_has_used_the_store(cluster):
    family = cluster.start("child", module="handing_over")
    family.wait_until_joined()
    family.proceed()
    family.wait_for_log("the parent has closed its connections")
    cluster.wait_for_windows(2)

    # Another process sees what the child writes.
    cluster.wait_for_state(cluster.ledger.entries()[-1], "succeeded")
    (node,) = cluster.admin.nodes()
    assert node.pid != family.process.pid
    family.proceed()
    assert family.wait() == 0
    assert cluster.states() == [("child", "left")]
    assert family.complaints() == []

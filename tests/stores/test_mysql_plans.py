"""A backlog of tasks must not make MySQL read rows that a call has no use for."""

from contextlib import closing

import pytest

from onbeat.testing.store_contract.rig import BLOCKED, Rig
from tests.support.servers import MariadbServer

BACKLOG = 1000


@pytest.mark.slow
def test_firing_a_task_does_not_read_its_backlog():
    with (
        MariadbServer() as server,
        closing(Rig(server.url)) as rig,
        server.connect() as connection,
        connection.cursor() as cursor,
    ):

        def rows_read():
            cursor.execute("SHOW GLOBAL STATUS LIKE 'Rows_read'")
            return int(cursor.fetchone()[1])

        node = rig.node("task", "job")
        rig.store.enqueue([rig.submission("task", None) for _ in range(BACKLOG)], False)
        firings = [rig.firing("task", [], 1), rig.firing("job", [rig.run("job")], 1)]
        before = rows_read()
        assert rig.store.fire(node, firings, BLOCKED).jobs == ["task", "job"]
        assert 0 < rows_read() - before < BACKLOG / 10

"""Finding keys must not read the other keys of the task, whatever the statistics say."""

import pytest

from onbeat import Scheduler
from tests.support.waiting import wait_for

BACKENDS = (
    "SELECT count(*) FROM pg_stat_activity "
    "WHERE application_name = 'onbeat' AND datname = current_database()"
)
ENTRIES_READ = "SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relname = 'onbeat_runs'"


@pytest.mark.parametrize("statistics", ["SELECT", "VACUUM ANALYZE"])
def test_each_key_costs_a_few_index_entries(postgres, statistics):
    url = postgres.create_database()
    app = Scheduler(url)
    task = app.task(lambda: None, name="task")
    app.admin.migrate()
    with postgres.connect(url) as connection:
        connection.execute(statistics)
        for first in range(0, 2000, 100):
            app.enqueue_many(task.using(key=key).prepare() for key in range(first, first + 100))
        assert all(task.reschedule(key, delay=1) and task.cancel(key) for key in range(20))
        app.admin.close()
        # A backend reports its counts as it exits.
        wait_for(lambda: connection.execute(BACKENDS).fetchone() == (0,), "the backends to exit")
        assert 2000 <= connection.execute(ENTRIES_READ).fetchone()[0] < 3 * 2000

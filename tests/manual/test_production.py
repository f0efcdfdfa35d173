"""The migrations in the guide to production do what the guide says."""

from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations

from tests.manual.pages import run_page

pytestmark = pytest.mark.slow


def test_the_migration_makes_tables_that_the_hook_keeps(monkeypatch):
    options = {}
    engine = sa.create_engine("sqlite://", poolclass=sa.NullPool)
    with engine.begin() as connection:
        context = SimpleNamespace(configure=options.update)
        given = {"context": context, "connection": connection, "metadata": sa.MetaData()}
        guide = run_page("production.md", monkeypatch, **given)
        # As in an Alembic that has no plugins.
        options["autogenerate_plugins"] = ["alembic.autogenerate.*", "~alembic.autogenerate.onbeat"]
        migration = MigrationContext.configure(options.pop("connection"), opts=options)
        with Operations.context(migration):
            guide.upgrade()
            guide.downgrade()
        connection.execute(sa.text("create table old (id integer)"))

        assert {"onbeat_runs", "shedlock"} <= set(sa.inspect(connection).get_table_names())
        changes = compare_metadata(migration, guide.metadata)
        assert [(change, table.name) for change, table in changes] == [("remove_table", "old")]
    (operation,) = guide.Migration.operations
    assert operation.describe() == "Create onbeat's tables in format 2"

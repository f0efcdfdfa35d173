"""onbeat's tables in a database that Alembic manages.

Alembic 1.18 and later load this module as a plugin, so autogenerate never drops the tables, and
env.py needs no change. An older Alembic needs `include_object`. `create_tables` is for a migration.
"""

# Alembic loads its plugins while it is being imported, so nothing here imports it at the top.
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from alembic.autogenerate.api import AutogenContext
    from alembic.operations.ops import UpgradeOps
    from alembic.runtime.plugins import Plugin
    from alembic.util import PriorityDispatchResult

__all__ = ["create_tables", "include_object"]


def create_tables(
    *, store_format: int, schema: str | None = None, lock_table: str | None = "shedlock"
) -> None:
    """Create onbeat's tables, or upgrade them, in the `upgrade()` of an Alembic migration.

        def upgrade() -> None:
            create_tables(store_format=2)

    It works with any driver and with `--sql`, and leaves existing tables and their rows in place.

    Args:
        store_format: The format of the tables. Write the number out: every later release of onbeat
            then makes the same tables from this migration.
        schema: On PostgreSQL, the `schema=` of the store's URL, if it has one.
        lock_table: The `table=` of `Locks`, or None for no lock table.

    Raises:
        ConfigError: This release does not know the format or the database, or a name is invalid.
    """
    from alembic import op

    from onbeat.stores.sql.ddl import creation_statements

    database = op.get_context().dialect.name
    for statement in creation_statements(database, store_format, schema, lock_table):
        op.execute(statement)


def include_object(
    item: Any, name: str | None, type_: str, reflected: bool, compare_to: Any
) -> bool:
    """Keep the autogenerate of an Alembic before 1.18 from dropping onbeat's tables.

        context.configure(..., include_object=include_object)

    It returns False for a table that the models lack and that is the store's or a lock table. A
    lock table may have any name, so it is known by the names or the types of its four columns.

    Those are `name`, `lock_until`, `locked_at` and `locked_by`; or just a `VARCHAR(64)` primary
    key, two timestamps and a `VARCHAR(255)`, none of them nullable. To drop a table of your own
    that looks like that, write the `op.drop_table` yourself. A lock table with both other names and
    other types needs a filter of your own.
    """
    from onbeat.stores.sql.lock_table import is_lock_table
    from onbeat.stores.sql.tables import table_names

    would_be_dropped = type_ == "table" and reflected and compare_to is None
    return not (would_be_dropped and (name in table_names() or is_lock_table(item)))


def _add_filter(context: "AutogenContext", _: "UpgradeOps") -> "PriorityDispatchResult":
    """Apply `include_object` after the application's own filter, for this comparison.

    Removing the drops afterwards would leave Alembic's log saying that it had detected them.
    """
    from alembic.util import PriorityDispatchResult

    own_filters = context.run_object_filters

    def all_filters(*arguments: Any) -> bool:
        return own_filters(*arguments) and include_object(*arguments)

    context.run_object_filters = all_filters  # type: ignore[method-assign, assignment]
    return PriorityDispatchResult.CONTINUE


class _Plugin(ModuleType):
    """What the entry point names.

    Alembic wants a module there, but its first releases with plugins want a collection of modules,
    and cannot even be imported if they get anything else. This is both.
    """

    def __iter__(self) -> Iterator[Self]:
        yield self

    def setup(self, plugin: "Plugin") -> None:
        from alembic.util import DispatchPriority

        plugin.add_autogenerate_comparator(
            _add_filter, "autogenerate", priority=DispatchPriority.FIRST
        )


_plugin = _Plugin(__name__)

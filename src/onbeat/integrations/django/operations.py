"""The operation with which a project's own migration creates onbeat's tables."""

from django.db import router
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.operations.base import Operation, OperationCategory
from django.db.migrations.state import ProjectState

from onbeat.stores.sql.ddl import creation_statements

__all__ = ["CreateTables"]


class CreateTables(Operation):
    """Create onbeat's tables, or upgrade them, in a Django migration.

        class Migration(migrations.Migration):
            operations = [CreateTables(store_format=2)]

    `manage.py migrate` creates the tables anyway. Use this where `sqlmigrate` must show every
    change, or where a later migration needs them. Unapplying it leaves the tables and their rows.

    Args:
        store_format: The format of the tables. Write the number out: every later release of onbeat
            then makes the same tables from this migration.
        schema: On PostgreSQL, the `schema=` of the store's URL, if it has one.
        lock_table: The `table=` of `Locks`, or None for no lock table.
    """

    category = OperationCategory.SQL

    def __init__(
        self, *, store_format: int, schema: str | None = None, lock_table: str | None = "shedlock"
    ) -> None:
        self.store_format = store_format
        self.schema = schema
        self.lock_table = lock_table

    def describe(self) -> str:
        return f"Create onbeat's tables in format {self.store_format}"

    def state_forwards(self, app_label: str, state: ProjectState) -> None:
        """The tables have no models."""

    def database_forwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: ProjectState,
        to_state: ProjectState,
    ) -> None:
        connection = schema_editor.connection
        if router.allow_migrate(connection.alias, app_label):
            for statement in creation_statements(
                connection.vendor, self.store_format, self.schema, self.lock_table
            ):
                schema_editor.execute(statement, params=None)

    def database_backwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: ProjectState,
        to_state: ProjectState,
    ) -> None:
        """Rolling back a deploy must not delete pending runs."""

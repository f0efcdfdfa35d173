"""The statements with which an application's own migration creates the store and the lock table."""

from dataclasses import replace

from onbeat._core.errors import ConfigError, short_repr
from onbeat.stores import protocols
from onbeat.stores.lock_protocol import LockOptions
from onbeat.stores.sql import lock_table as locks
from onbeat.stores.sql.tables import migration_statements

_LOCK_DIALECTS: dict[str, locks.LockDialect] = {
    "postgresql": locks.PostgresLockDialect(),
    "mysql": locks.MysqlLockDialect(),
    "sqlite": locks.SqliteLockDialect(),
}


def creation_statements(
    database: str, store_format: int, schema: str | None, lock_table: str | None
) -> list[str]:
    """Return single statements without parameters, which are safe to repeat.

    `database` is the name that SQLAlchemy or Django has for its kind. Raises `ConfigError`.
    """
    name = "mysql" if database == "mariadb" else database
    if not (dialect := _LOCK_DIALECTS.get(name)):
        raise ConfigError(f"onbeat has no tables for {database}; use PostgreSQL, MySQL or SQLite")
    _check_format(store_format)
    if schema is not None:
        if name != "postgresql":
            raise ConfigError(f"schema={short_repr(schema)} is for PostgreSQL; leave it out")
        schema = locks.read_identifier(schema, "schema", dialect.fold)
    statements = migration_statements(name, store_format, schema)
    if lock_table is not None:
        names = locks.read_names(LockOptions(table=lock_table), dialect.fold, dialect.quote)
        names = replace(names, schema=names.schema or schema)
        statements.append(locks.create_table_sql(dialect, names))
    return statements


def _check_format(store_format: object) -> None:
    if type(store_format) is not int or store_format < 1:
        raise ConfigError(
            f"store_format={short_repr(store_format)} is not a format; "
            f"write {protocols.FORMAT}, which is the present one"
        )
    if store_format > protocols.FORMAT:
        raise ConfigError(
            f"store_format={store_format} is from a later release; "
            f"this one knows format {protocols.FORMAT}, so upgrade onbeat"
        )

"""Copies and backups on PostgreSQL, where all namespaces draw tokens from one sequence."""

from sqlalchemy import ColumnElement, Connection, func, text

from onbeat.stores.sql.transfer import SqlTransfer

# Unlike a SELECT from the sequence, this needs no more than the right that nodes have.
_LAST_TOKEN = text("SELECT coalesce(pg_sequence_last_value('onbeat_tokens'), 0)")
_SET_TOKEN = text("SELECT setval('onbeat_tokens', :token)")
# Else the slower of two restores could set the sequence back, under every namespace's nodes.
_TAKE_TURN = text("SELECT pg_advisory_xact_lock('onbeat_tokens'::regclass::oid::bigint)")
# More than other namespaces' claims can draw between the look at the sequence and its change.
_MARGIN = 10**9


class PostgresTransfer(SqlTransfer):
    """Moves the sequence, which a restore may thus do only with the right to update it."""

    def last_token(self) -> int:
        return int(self._context.call(lambda connection: connection.scalar(_LAST_TOKEN)))

    def raise_tokens(self, floor: int) -> None:
        def write(connection: Connection) -> None:
            connection.execute(_TAKE_TURN)
            if connection.scalar(_LAST_TOKEN) < floor:
                connection.execute(_SET_TOKEN, {"token": floor + _MARGIN})

        advice = "grant this account UPDATE on the sequence onbeat_tokens"
        self._context.database.call(write, atomic=True, if_denied=advice)

    def _length(self, column: ColumnElement[str]) -> ColumnElement[int]:
        # `length` would decompress the value to count its characters.
        return func.octet_length(column)

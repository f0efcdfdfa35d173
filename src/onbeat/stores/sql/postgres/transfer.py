"""Copies and backups on PostgreSQL, where all namespaces draw tokens from one sequence."""

from sqlalchemy import ColumnElement, func, text

from onbeat.stores.sql.transfer import SqlTransfer

# Unlike a SELECT from the sequence, this needs no more than the right that nodes have.
_LAST_TOKEN = text("SELECT coalesce(pg_sequence_last_value('onbeat_tokens'), 0)")
_SET_TOKEN = text("SELECT setval('onbeat_tokens', :token)")
# More than other namespaces' claims can draw between the look at the sequence and its change.
_MARGIN = 10**9


class PostgresTransfer(SqlTransfer):
    """Moves the sequence, which a restore may thus do only with the right to update it."""

    def last_token(self) -> int:
        return int(self._context.call(lambda connection: connection.scalar(_LAST_TOKEN)))

    def raise_tokens(self, floor: int) -> None:
        if self.last_token() < floor:
            self._context.database.call(
                lambda connection: connection.scalar(_SET_TOKEN, {"token": floor + _MARGIN}),
                if_denied="grant this account UPDATE on the sequence onbeat_tokens",
            )

    def _length(self, column: ColumnElement[str]) -> ColumnElement[int]:
        # `length` would decompress the value to count its characters.
        return func.octet_length(column)

"""The little about locks that differs from one database to another."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal

from sqlalchemy import Connection

from onbeat.stores.sql.locks.names import Names

STANDARD_NAME_LENGTH = 64


@dataclass(frozen=True)
class Column:
    """A column of the table as it really is."""

    name: str
    declared_type: str
    kind: Literal["text", "time", "other"]
    # Characters of a text, or digits after a time's seconds. None if it has no limit.
    size: int | None
    # It is a key on its own.
    unique: bool
    # It keeps an instant, and not the reading of a wall clock.
    instant: bool = False


class Dialect(ABC):
    """Times in SQL are counted in microseconds from 1970."""

    now: ClassVar[str]
    quote: ClassVar[str] = '"'
    time_type: ClassVar[str] = "TIMESTAMP"
    locked_at_default: ClassVar[str] = ""
    table_options: ClassVar[str] = ""
    # One statement can insert or take over a row, and tell whether it did.
    has_upsert: ClassVar[bool] = True
    writes_in_transaction: ClassVar[bool] = False

    def fold(self, identifier: str) -> str:
        """The name that an unquoted identifier stands for."""
        return identifier

    def same_column(self, one: str, other: str) -> bool:
        return one.lower() == other.lower()

    def comparable(self, column: str) -> str:
        """SQL for a time column, to compare with a `timestamp`. NULL if it is unreadable."""
        return column

    def warnings(self, connection: Connection, times: list[Column]) -> Iterable[str]:
        """What could go wrong with these time columns."""
        return ()

    @abstractmethod
    def columns(self, connection: Connection, names: Names) -> list[Column]:
        """Empty if there is no such table."""

    @abstractmethod
    def timestamp(self, microseconds: str, column: Column) -> str:
        """SQL for a value of the column's type."""

    @abstractmethod
    def microseconds(self, column: str) -> str:
        """The reverse of `timestamp`."""

    @abstractmethod
    def exact(self, text: str) -> str:
        """SQL for a text that compares and sorts by code point, whatever its collation."""

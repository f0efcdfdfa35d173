"""Wake-ups by LISTEN."""

import selectors
from typing import cast, get_args

import psycopg

from onbeat.model.operations import Topic
from onbeat.stores.sql.database import Database
from onbeat.stores.sql.networked import Selector
from onbeat.stores.sql.postgres.database import Driver


class PostgresListener:
    def __init__(self, connection: Driver, database: Database) -> None:
        self._connection = connection
        self._database = database
        self._departures = database.departures
        # psycopg's own wait wakes ten times a second, which is most of an idle node's work.
        self._selector = Selector()
        self._selector.register(connection.fileno(), selectors.EVENT_READ)

    def wait(self, seconds: float) -> set[Topic]:
        if self._database.departures != self._departures:
            # A demoted or frozen server would seem only to have no news.
            raise self._database.url.failure("another server may be the primary now")
        if not self._selector.select(seconds):
            return set()
        try:
            heard = {each.payload for each in self._connection.notifies(timeout=0, stop_after=1)}
        except psycopg.Error as error:
            raise self._database.url.failure(error) from None
        return cast(set[Topic], heard.intersection(get_args(Topic)))

    def close(self) -> None:
        self._connection.close()

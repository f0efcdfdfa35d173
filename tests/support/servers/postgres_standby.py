from typing import Any

from scripts import system_packages
from tests.support.servers.base import HOST
from tests.support.servers.postgres import PostgresServer
from tests.support.waiting import wait_for


class PostgresStandby(PostgresServer):
    """A copy of a running primary, which follows it until `promote()`."""

    _has_default_database = True

    def __init__(self, primary: PostgresServer, **options: Any) -> None:
        self._primary = primary
        super().__init__(password=primary.password, **options)

    @property
    def url_of_both(self) -> str:
        first = f"{HOST}:{self._primary.port}"
        return self._primary.url.replace(first, f"{first},{HOST}:{self.port}")

    def make_synchronous(self) -> None:
        self._primary.alter_system("synchronous_standby_names", "*")
        synchronous = "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'"
        with self._primary.connect() as connection:
            wait_for(lambda: connection.execute(synchronous).rowcount, "a synchronous standby")

    def wait_until_caught_up(self) -> None:
        with self._primary.connect() as primary, self.connect() as standby:
            (goal,) = primary.execute("SELECT pg_current_wal_flush_lsn()").fetchone()
            reached = "SELECT WHERE pg_last_wal_replay_lsn() >= %s::pg_lsn"
            wait_for(lambda: standby.execute(reached, [goal]).rowcount, "the standby to catch up")

    def promote(self) -> None:
        with self.connect() as connection:
            assert connection.execute("SELECT pg_promote()").fetchone() == (True,)

    def _initialise(self) -> None:
        self._run(
            [
                system_packages.locate("postgresql") / "pg_basebackup",
                *("--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"),
                f"--dbname={self._primary.url}",
            ]
        )
        self._write("pg_hba.conf", (self._primary.folder / "pg_hba.conf").read_text())

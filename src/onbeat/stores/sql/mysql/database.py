"""Connections to MySQL 8 and MariaDB 10.6 or later, through PyMySQL.

The store's connections use READ COMMITTED. They set their own `autocommit`, `completion_type`,
`sql_mode`, `unique_checks` and lock timeouts, and lift `sql_safe_updates`, `sql_select_limit` and
`max_join_size`. That of a handler's `transaction()` sets only the first two.
"""

import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from math import ceil
from typing import Any

import pymysql
from pymysql.constants import CLIENT
from pymysql.cursors import Cursor
from sqlalchemy import Connection, text
from sqlalchemy.exc import DBAPIError

from onbeat._core.errors import ConfigError
from onbeat.stores.sql.database import ErrorKind
from onbeat.stores.sql.dialects import NOW
from onbeat.stores.sql.mysql.settings import MysqlSettings
from onbeat.stores.sql.networked import NetworkedDatabase
from onbeat.stores.sql.sessions import SqlSession
from onbeat.stores.sql.zones import has_daylight_saving, read_zone
from onbeat.stores.urls import StoreUrl

# Aurora's readers have only the second. The last two are one switch, under its old and new names.
_READ_ONLY_SWITCHES = (
    "SHOW VARIABLES WHERE Value <> 'OFF' AND Variable_name IN "
    "('read_only', 'innodb_read_only', 'tx_read_only', 'transaction_read_only')"
)
_MIGRATION_LOCK = "LEFT(CONCAT('onbeat_format:', COALESCE(DATABASE(), '')), 64)"
_MIGRATION_LOCK_SECONDS = 600
# Autocommit is always set outright: MySQL reports it as on even where the server's default is off,
# and PyMySQL, believing that, sends nothing.
_SET_UP = (
    # The whole mode is replaced, since some of the server's would change what our SQL means.
    "SET sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', "
    # A call that was given up must not stay queued on the server.
    "innodb_lock_wait_timeout = {lock_wait}, lock_wait_timeout = {lock_wait}, "
    "autocommit = 1, completion_type = 'NO_CHAIN', unique_checks = 1, "
    # These would refuse our statements, or silently cut their answers short.
    "sql_safe_updates = 0, sql_big_selects = 1, sql_select_limit = 18446744073709551615"
)
# Assigning the mode makes the server report NO_BACKSLASH_ESCAPES, by which PyMySQL quotes text.
_HANDLER_SET_UP = "SET autocommit = 0, completion_type = 'NO_CHAIN', sql_mode = @@sql_mode"
_DURABILITY_SETTINGS = (
    "SELECT VERSION(), @@innodb_flush_log_at_trx_commit, @@log_bin, @@sync_binlog"
)
# The deadline comes first. Yet with no timeout the socket would have to stay in blocking mode,
# which the deadline's duplicate of it undoes once `socket.setdefaulttimeout` has been called.
_SOCKET_SECONDS = 86400
_UNKNOWN_TIME_ZONE = 1298
_PACKET_TOO_LARGE = 1153
_ERROR_KINDS = {
    1062: ErrorKind.CONFLICT,  # Another client inserted the same key meanwhile.
    1213: ErrorKind.CONFLICT,  # A deadlock, or a conflict between the nodes of a cluster.
    1020: ErrorKind.CONFLICT,  # The row changed after it was read.
    1044: ErrorKind.DENIED,  # To the database.
    1142: ErrorKind.DENIED,  # To the table.
    1143: ErrorKind.DENIED,  # To a column.
    1146: ErrorKind.NO_TABLE,
    _PACKET_TOO_LARGE: ErrorKind.UNSTORABLE,
    1301: ErrorKind.UNSTORABLE,  # The result of a function is larger than a packet.
    1118: ErrorKind.UNSTORABLE,  # The row is too large.
    1197: ErrorKind.UNSTORABLE,  # The transaction is too large for the binary log's cache.
    1366: ErrorKind.UNSTORABLE,  # The column's character set lacks a character.
    1406: ErrorKind.UNSTORABLE,  # The text is too long for its column.
    1047: ErrorKind.DEMOTED,  # The node has left its cluster.
    1290: ErrorKind.DEMOTED,  # The server runs with --read-only.
    1792: ErrorKind.DEMOTED,  # The transaction is read-only.
    # The storage engine is read-only, in the words of various servers and statements.
    **dict.fromkeys((1015, 1036, 1836, 1874), ErrorKind.DEMOTED),
}


def connect(settings: MysqlSettings) -> Any:
    """Connect to the host, or of several, to the first that answers and takes writes."""
    failures = []
    for host, port in settings.addresses:
        try:
            return _connect_to(host, port, settings)
        except pymysql.Error as error:
            if len(settings.addresses) == 1:
                raise
            failures.append(f"{host}:{port}: {error}")
    raise pymysql.OperationalError("; ".join(failures))


def with_a_database(connector: Callable[[], Any], url: StoreUrl) -> Any:
    """Connect, and raise `ConfigError` if the connection has no current database.

    It asks the server, since an engine's events or an `init_command` may be what chooses one.
    """
    connection = connector()
    try:
        if not connection.db:
            with connection.cursor(Cursor) as cursor:
                cursor.execute("SELECT DATABASE()")
                if cursor.fetchone()[0] is None:
                    raise ConfigError(f"{url} names no database; add one, as in mysql://host/shop")
    except BaseException:
        connection.close()
        raise
    return connection


def _connect_to(host: str, port: int, settings: MysqlSettings) -> Any:
    context = _tls_context(settings)
    try:
        connection: Any = pymysql.connect(
            host=host,
            port=port,
            unix_socket=settings.unix_socket,
            user=settings.user,
            # PyMySQL would encode text as Latin-1.
            password=settings.password.encode(),
            database=settings.database,
            charset="utf8mb4",
            autocommit=True,
            client_flag=CLIENT.FOUND_ROWS,
            init_command=settings.init_command,
            program_name="onbeat",
            connect_timeout=settings.connect_timeout,
            read_timeout=settings.connect_timeout,
            write_timeout=settings.connect_timeout,
            ssl=context,
            ssl_disabled=settings.ssl_mode == "disabled",
        )
    except pymysql.Error:
        raise
    except Exception as error:
        # Such as the greeting of another kind of server, or a missing package for signing in.
        raise pymysql.OperationalError(f"could not connect: {error}") from None
    try:
        # Older releases of PyMySQL carry on in the clear.
        if context and not isinstance(connection._sock, ssl.SSLSocket):
            raise pymysql.OperationalError("SSL is required but the server doesn't support it")
        if len(settings.addresses) > 1 and _is_read_only(connection):
            raise pymysql.OperationalError("the server is read-only")
    except BaseException:
        connection.close()
        raise
    return connection


def _is_read_only(connection: Any) -> bool:
    with connection.cursor() as cursor:
        return bool(cursor.execute(_READ_ONLY_SWITCHES))


def _tls_context(settings: MysqlSettings) -> ssl.SSLContext | None:
    """Build the TLS settings anew for a connection, so that renewed certificates are picked up."""
    if settings.ssl_mode in ("disabled", "preferred"):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = settings.ssl_mode == "verify_identity"
    try:
        if settings.ssl_ca or settings.ssl_capath:
            context.load_verify_locations(settings.ssl_ca, settings.ssl_capath)
        elif settings.ssl_mode.startswith("verify"):
            context.load_default_certs()
        if settings.ssl_cert:
            # With no password at all, OpenSSL would ask for one on the terminal.
            password = settings.ssl_key_password or ""
            context.load_cert_chain(settings.ssl_cert, settings.ssl_key, password)
    except OSError as error:
        raise pymysql.OperationalError(
            f"the TLS files could not be read ({error}); check ssl_ca, ssl_cert and ssl_key"
        ) from None
    if not settings.ssl_mode.startswith("verify"):
        context.verify_mode = ssl.CERT_NONE
    return context


class _MeasuringCursor(Cursor):
    """A cursor that refuses a statement which is too long for the server.

    The server would hang up on it, which would look like an outage.
    """

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        # A packet has a byte for the command too, and must be shorter than the limit.
        self._longest: int = connection.max_allowed_packet - 2
        self.max_stmt_length = min(self.max_stmt_length, self._longest)  # type: ignore[misc]

    def execute(self, query: Any, args: Any = None) -> int:
        statement = query if args is None else self.mogrify(query, args)
        size = len(statement)
        if isinstance(statement, str) and not statement.isascii():
            size = len(statement.encode(errors="replace"))
        if size > self._longest:
            raise pymysql.OperationalError(
                _PACKET_TOO_LARGE, f"a statement of {size:,} bytes is over max_allowed_packet"
            )
        return super().execute(statement)


class MysqlDatabase(NetworkedDatabase):
    """A MySQL or MariaDB database. `timezone` is for our connections; None leaves the server's."""

    name = "mysql"
    driver = "pymysql"
    driver_error = pymysql.Error
    now = NOW["mysql"]
    longest_upgrade = 3600
    # The server answers alike for a table that is forbidden and one that is absent.
    grants_advice = "; if they do not exist yet, have their owner run `onbeat migrate`"

    def __init__(
        self, url: StoreUrl, deadline: float, connect: Callable[[], Any], timezone: str | None
    ) -> None:
        self._timezone = None if timezone is None else _zone_for_server(timezone)
        # Whether the server refuses to lock a row that changed after a transaction's snapshot.
        self._checks_snapshots = False
        super().__init__(url, deadline, connect)

    def prepare(self, connection: Any) -> None:
        if not connection.client_flag & CLIENT.FOUND_ROWS:
            raise ConfigError(
                "the engine's connections count changed rows, so a renewal could look like a lost "
                "lease; connect with client_flag=pymysql.constants.CLIENT.FOUND_ROWS"
            )
        connection._read_timeout = connection._write_timeout = _SOCKET_SECONDS
        connection.cursorclass = Cursor
        if connection.charset != "utf8mb4":
            connection.set_character_set("utf8mb4")
        set_up = _SET_UP.format(lock_wait=ceil(self.deadline * 2))
        if _is_mariadb(connection):
            # Frees the locks of a client that freezes in the middle of a transaction.
            set_up += f", idle_transaction_timeout = {ceil(self.deadline)}"
            # Or a list of 1,000 ids becomes a join, which may scan the table and lock its rows.
            set_up += ", in_predicate_conversion_threshold = 0"
        with connection.cursor() as cursor:
            cursor.execute(set_up)
            cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
            if self._timezone:
                _set_timezone(cursor, self._timezone)
            cursor.execute("SELECT @@max_allowed_packet")
            (connection.max_allowed_packet,) = cursor.fetchone()
        connection.cursorclass = _MeasuringCursor

    def prepare_for_handler(self, connection: Any) -> None:
        connection._read_timeout = connection._write_timeout = _SOCKET_SECONDS
        connection.cursorclass = Cursor
        with connection.cursor() as cursor:
            cursor.execute("SHOW SESSION VARIABLES LIKE 'innodb_snapshot_isolation'")
            self._checks_snapshots = any(value == "ON" for _, value in cursor)
            cursor.execute(_HANDLER_SET_UP)
        if connection.charset != "utf8mb4":
            connection.set_character_set("utf8mb4")

    def or_nothing(self, column: str) -> str:
        # INSERT IGNORE would hide other errors too.
        return f"ON DUPLICATE KEY UPDATE {column} = {column}"

    @contextmanager
    def migration_lock(self, connection: Connection) -> Iterator[None]:
        # MySQL commits at each DDL statement, which frees a row's lock but not a named one.
        take = text(f"SELECT GET_LOCK({_MIGRATION_LOCK}, {_MIGRATION_LOCK_SECONDS})")
        if not connection.scalar(take):
            raise TimeoutError("another client is still migrating the tables")
        # After a failure the connection is closed, which frees the lock.
        yield
        connection.execute(text(f"DO RELEASE_LOCK({_MIGRATION_LOCK})"))

    @contextmanager
    def limiting_idleness(self, connection: Connection) -> Iterator[None]:
        # MySQL has no limit for idle transactions, only for idle connections.
        connection.exec_driver_sql(f"SET wait_timeout = {ceil(self.deadline)}")
        yield
        # The transaction is over, so a failure here must not look like its own.
        with suppress(DBAPIError):
            connection.exec_driver_sql("SET wait_timeout = DEFAULT")

    @contextmanager
    def ignoring_snapshot(self, connection: Connection) -> Iterator[None]:
        if not self._checks_snapshots:
            yield
            return
        connection.exec_driver_sql("SET innodb_snapshot_isolation = OFF")
        yield
        with suppress(DBAPIError):
            connection.exec_driver_sql("SET innodb_snapshot_isolation = ON")

    @staticmethod
    def descriptor_of(connection: Any) -> int | None:
        return connection._sock.fileno() if connection.open else None

    @contextmanager
    def connection(self, seconds: float, atomic: bool) -> Iterator[Connection]:
        with super().connection(seconds, atomic) as connection:
            if not atomic or _is_mariadb(connection.connection.dbapi_connection):
                yield connection
                return
            with self.limiting_idleness(connection):
                yield connection

    def set_up_upgrade(self, connection: Connection) -> None:
        # Enqueues queue behind an ALTER that waits for an open transaction, so it soon gives up.
        connection.exec_driver_sql("SET lock_wait_timeout = 1")

    def is_in_transaction(self, session: SqlSession) -> bool:
        # MySQL has no variable for it, but in autocommit a savepoint is gone at once.
        session.execute(text("SAVEPOINT onbeat_probe"))
        try:
            session.execute(text("RELEASE SAVEPOINT onbeat_probe"))
        except Exception as error:  # The driver is the caller's choice.
            if "onbeat_probe does not exist" not in str(error):
                raise
            return False
        return True

    def describe(self, connection: Connection) -> tuple[str, dict[str, str]]:
        version, flush, has_binlog, sync_binlog = connection.exec_driver_sql(
            _DURABILITY_SETTINGS
        ).one()
        settings = {"innodb_flush_log_at_trx_commit": str(flush)}
        if has_binlog:
            # After a crash, a commit that the binary log lacks is rolled back.
            settings["sync_binlog"] = str(sync_binlog)
        product = "MariaDB" if "mariadb" in version.lower() else "MySQL"
        return f"{product} {version.partition('-')[0]}", settings

    def begin(self, connection: Connection) -> None:
        connection.exec_driver_sql("START TRANSACTION")

    def classify(self, error: BaseException) -> ErrorKind:
        return _ERROR_KINDS.get(error.args[0] if error.args else 0, ErrorKind.OTHER)


def _is_mariadb(connection: Any) -> bool:
    return "mariadb" in connection.server_version.lower()


def _zone_for_server(name: str) -> str:
    """Spell a zone as an offset where that is enough, because many servers know none by name."""
    zone = read_zone("connection_timezone", name)
    if has_daylight_saving(zone):
        return name
    offset = f"{datetime.now(zone):%z}"
    return f"{offset[:3]}:{offset[3:5]}"


def _set_timezone(cursor: Cursor, zone: str) -> None:
    try:
        cursor.execute("SET time_zone = %s", [zone])
    except pymysql.Error as error:
        if error.args[:1] != (_UNKNOWN_TIME_ZONE,):
            raise
        raise ConfigError(
            f"the server does not know connection_timezone={zone}; load its time zone tables "
            "with mysql_tzinfo_to_sql, or use a zone without daylight saving"
        ) from None

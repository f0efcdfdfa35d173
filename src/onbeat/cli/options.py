"""The arguments and options that several commands share, and the functions that read their values.

Each option is a type to annotate a command's parameter with. `existing_admin` and `with_locks` open
the store and the locks that the options name.
"""

import codecs
import inspect
import io
import json
import os
import re
import sys
from collections.abc import Callable
from datetime import datetime, tzinfo
from functools import wraps
from typing import Annotated, Any

import typer

from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.validation import checked_name
from onbeat.admin import Admin
from onbeat.cli.logs import LogFormat, LogLevel
from onbeat.locks import Locks
from onbeat.stores import StoreHandle
from onbeat.stores.lock_protocol import LockOptions

_CHUNK_BYTES = 4096
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,6})?) ?(?:([kmgt])(?:i?b|i)?|b)", re.ASCII | re.IGNORECASE)
_LOCK_DEFAULTS = LockOptions()
_DEFAULT_COLUMNS = ",".join(_LOCK_DEFAULTS.columns)


# The library reads the variables. Were Typer to, they would pass for flags and win over the code.
StoreFlag = Annotated[
    str | None,
    typer.Option("--store", metavar="URL", help="The store, in place of $ONBEAT_STORE."),
]
NamespaceFlag = Annotated[
    str | None,
    typer.Option(
        "--namespace", metavar="NAME", help="The namespace, in place of $ONBEAT_NAMESPACE."
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON array.")]
ByFlag = Annotated[
    str | None,
    typer.Option("--by", metavar="NAME", help="Who makes the change, in place of user@host."),
]
JobArgument = Annotated[
    str, typer.Argument(metavar="JOB", help="The job's name.", show_default=False)
]
LimitFlag = Annotated[int, typer.Option(metavar="N", help="How many to show, at most.")]
DialectFlag = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="unix, spring or quartz, which are detected; celery or aws."),
]
LogLevelFlag = Annotated[
    LogLevel | None,
    typer.Option(
        "--log-level",
        metavar="LEVEL",
        case_sensitive=False,
        help="debug, info (the default), warning or error.",
    ),
]
LogFormatFlag = Annotated[
    LogFormat,
    typer.Option(
        "--log-format",
        metavar="FORMAT",
        case_sensitive=False,
        envvar="ONBEAT_LOG_FORMAT",
        help="text, or json for one object a line.",
    ),
]
AlertFlags = Annotated[
    list[str] | None,
    typer.Option(
        "--alert", metavar="URL", help="An Apprise URL, in place of $ONBEAT_ALERTS. Repeatable."
    ),
]
HideArgumentsFlag = Annotated[
    bool | None,
    typer.Option(
        "--hide-arguments/--show-arguments",
        help="The console shows arguments and results to nobody, or to viewers too.",
        show_default=False,
    ),
]
OnlyNamespaceFlag = Annotated[
    bool | None,
    typer.Option(
        "--only-namespace/--all-namespaces",
        help="The console offers no other namespace, as is the default for `run`, or all of the "
        "store's, as for `console`.",
        show_default=False,
    ),
]


def _file_option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(
        name, metavar=metavar, help=text, rich_help_panel="For a jobs file or a crontab"
    )


TargetArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="TARGET",
        help="app.py, app.py:name, pkg.module, pkg.module:name or jobs.toml.",
        show_default=False,
    ),
]
CrontabFlag = Annotated[
    str | None, _file_option("--crontab", "FILE", "A crontab, in place of TARGET.")
]
SystemFlag = Annotated[bool, _file_option("--system", None, "The crontab has a user column.")]
AnyUserFlag = Annotated[
    bool, _file_option("--any-user", None, "Run as this user what cannot run as the user it names.")
]
TimezoneFlag = Annotated[
    str | None, _file_option("--timezone", "ZONE", "For jobs whose file names no zone.")
]
FactoryFlag = Annotated[
    bool, typer.Option("--factory", help="TARGET names a function that returns the Scheduler.")
]


def _node_option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(
        name, metavar=metavar, help=text, show_default=False, rich_help_panel="For each node"
    )


ExclusiveFlag = Annotated[
    bool | None,
    _node_option("--exclusive/--no-exclusive", None, "Take only work that requires its labels."),
]
AsyncWorkersFlag = Annotated[
    int | None, _node_option("--async-workers", "N", "How many coroutines at once; else 256.")
]
MaxRunsFlag = Annotated[
    int | None, _node_option("--max-runs", "N", "Replace its process after this many runs.")
]
MaxMemoryFlag = Annotated[
    str | None, _node_option("--max-memory", "SIZE", "Replace its process above, say, 512MB.")
]
LabelFlags = Annotated[
    list[str] | None, _node_option("--label", "KEY=VALUE", "A label. Repeatable.")
]
NodeNameFlag = Annotated[str | None, _node_option("--node-name", "NAME", "In place of host:pid.")]
WorkersFlag = Annotated[
    int | None, _node_option("--workers", "N", "How many functions or commands at once; else 16.")
]
CapacityFlag = Annotated[
    float | None, _node_option("--capacity", "N", "Its share of the shards; else 1.")
]
NodeTimeoutFlag = Annotated[
    str | None, _node_option("--node-timeout", "DURATION", "When a silent node is dead; else 10s.")
]
ShutdownGraceFlag = Annotated[
    str | None, _node_option("--shutdown-grace", "DURATION", "How long a stop waits; else 25s.")
]


def _allow_option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="For stored jobs")


AllowCommandsFlag = Annotated[
    bool, _allow_option("--allow-commands", None, "Run any command that is put in the store.")
]
AllowHttpFlags = Annotated[
    list[str] | None,
    _allow_option(
        "--allow-http", "PATTERN", "Call URLs under, say, https://shop.internal. Repeatable."
    ),
]
AllowEnvFlags = Annotated[
    list[str] | None,
    _allow_option(
        "--allow-env", "NAME", "Let those calls use ${NAME}; * is a wildcard. Repeatable."
    ),
]


def node_settings(labels: list[str] | None = None, **flags: object) -> dict[str, Any]:
    """Return the node's flags that were given, as arguments for the `Scheduler`."""
    for label in labels or []:
        if "=" not in label:
            raise ConfigError(
                f"--label {short_repr(label)} has no value; write it like --label zone=a"
            )
    flags["labels"] = dict(label.split("=", 1) for label in labels) if labels else None
    return {name: value for name, value in flags.items() if value is not None}


def read_size(text: str, flag: str) -> int:
    """Parse a size such as 512MB into bytes. Units are powers of 1,024, however they are spelt."""
    match = _SIZE.fullmatch(text.strip())
    size = match and int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))
    if not size:
        raise ConfigError(
            f"{flag} {short_repr(text)} is not a size above 0 with a unit; "
            "write it like 512MB or 1.5GB"
        )
    return size


def read_instant(text: str, flag: str, zone: tzinfo) -> datetime:
    """Parse an ISO 8601 instant, which must have an offset. `zone` only serves to suggest one."""
    try:
        instant = datetime.fromisoformat(text.strip())
    except ValueError:
        raise ConfigError(
            f"{flag} {short_repr(text)} is not an instant; "
            "write it like 2030-01-31T08:00:00Z or 2030-01-31T08:00:00+01:00"
        ) from None
    if instant.tzinfo is None:
        meant = instant.replace(tzinfo=zone).isoformat()
        raise ConfigError(f"{flag} {short_repr(text)} has no offset; for {zone}, write {meant}")
    return instant


def read_expression(words: list[str], command: str) -> str:
    """Join the words of a cron expression, which may have been given with or without quotes."""
    # Without quotes, the shell has put this folder's file names in place of each star.
    if len(words) > 1 and any(map(os.path.lexists, words)):
        raise ConfigError(
            "the shell replaced the expression's * with file names; "
            f'put it in quotes: {command} "0 8 * * MON-FRI"'
        )
    return " ".join(words)


def read_json_text(given: str, limit: int) -> str:
    """Return `given`, or standard input for `-`, without a byte-order mark or CRs before LFs."""
    if given == "-":
        return _read_standard_input(limit)
    return given.removeprefix("\ufeff").replace("\r\n", "\n")


def _read_standard_input(limit: int) -> str:
    """Read all of standard input as text.

    `limit` counts UTF-8 bytes, apart from a byte-order mark, CRs and the last newline.
    """
    if sys.stdin is None:
        raise ConfigError("standard input is closed; pipe the JSON in, or give it to --args")
    chunk = sys.stdin.buffer.read(_CHUNK_BYTES)
    # Windows PowerShell saves UTF-16.
    characters = codecs.getincrementaldecoder(json.detect_encoding(chunk))()
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    text = bytearray()
    while True:
        ended = len(chunk) < _CHUNK_BYTES
        try:
            text += decoder.decode(chunk, final=ended).encode()
        except UnicodeError:
            raise ConfigError("standard input is not UTF-8 text; save it as UTF-8") from None
        size = len(text) - 1 if text.endswith(b"\n") else len(text)
        if size > limit:
            raise ConfigError(
                f"standard input is over the limit of {limit:,} bytes; "
                "pass an id or a file's name in place of the data"
            )
        if ended:
            return text.decode().removesuffix("\n")
        chunk = sys.stdin.buffer.read(_CHUNK_BYTES)


def missing_file_message(handle: StoreHandle[Any]) -> str | None:
    """Return what to tell the user if the store is an SQLite file that does not exist.

    Commands check this first, so that a mistyped path leaves no empty database behind.
    """
    if handle.url.scheme != "sqlite":
        return None
    # Imported here, because the other stores' commands may have no use for SQLAlchemy.
    from onbeat.stores.sql.sqlite import sqlite_path

    path = sqlite_path(handle.url)
    try:
        path.stat()
    except FileNotFoundError:
        return f"there is no file {path}; check the store's URL, or create it with `onbeat migrate`"
    except OSError:
        pass  # The store says what is wrong when it is opened.
    return None


def existing_admin(store: str | None, namespace: str | None, by: str | None = None) -> Admin:
    """Open an `Admin` on a store that must exist already. Its changes are recorded as `by`'s."""
    admin = Admin(store, namespace=namespace)
    if problem := missing_file_message(admin._context.handle):
        raise ConfigError(problem)
    return admin if by is None else admin.acting_as(checked_name(by, "--by"))


def _lock_option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel="To match ShedLock")


def _open_locks(
    store: StoreFlag = None,
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace", metavar="NAME", help="No effect: locks never follow the namespace."
        ),
    ] = None,
    table: Annotated[
        str, _lock_option("--table", "NAME", "SQL: the table.")
    ] = _LOCK_DEFAULTS.table,
    columns: Annotated[
        str, _lock_option("--columns", "A,B,C,D", "SQL: its four columns, in the default's order.")
    ] = _DEFAULT_COLUMNS,
    clock: Annotated[
        str | None, _lock_option("--clock", "CLOCK", "SQL: whose time counts, database or client.")
    ] = _LOCK_DEFAULTS.clock,
    storage_timezone: Annotated[
        str | None, _lock_option("--storage-timezone", "ZONE", "SQL: the zone of the stored times.")
    ] = _LOCK_DEFAULTS.storage_timezone,
    connection_timezone: Annotated[
        str | None,
        _lock_option(
            "--connection-timezone", "ZONE", "MySQL: the session's zone, if not the server's."
        ),
    ] = _LOCK_DEFAULTS.connection_timezone,
    key_prefix: Annotated[
        str, _lock_option("--key-prefix", "TEXT", "Redis: the first part of a key.")
    ] = _LOCK_DEFAULTS.key_prefix,
    environment: Annotated[
        str, _lock_option("--environment", "NAME", "Redis: the second part of a key.")
    ] = _LOCK_DEFAULTS.environment,
    base_path: Annotated[
        str, _lock_option("--base-path", "PATH", "ZooKeeper: the parent of the nodes.")
    ] = _LOCK_DEFAULTS.base_path,
) -> Locks:
    """Open the locks. The parameters are the options that `with_locks` adds to a command."""
    return Locks(
        store,
        table=table,
        columns=[column.strip() for column in columns.split(",")],
        clock=clock,  # type: ignore[arg-type]  # Locks checks it.
        storage_timezone=storage_timezone,
        connection_timezone=connection_timezone,
        key_prefix=key_prefix,
        environment=environment,
        base_path=base_path,
    )


def with_locks(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of `_open_locks`, and pass it the `Locks` as its first argument.

    The command may declare some of those options itself, and then gets their values too.
    """
    shared = inspect.signature(_open_locks).parameters
    _, *own = inspect.signature(command).parameters.values()
    names = [each.name for each in own]

    @wraps(command)
    def opened(**arguments: Any) -> None:
        with _open_locks(**{name: arguments[name] for name in shared}) as locks:
            command(locks, **{name: arguments[name] for name in names})

    # Typer reads a command's options from its signature.
    parameters = [*own, *(each for name, each in shared.items() if name not in names)]
    opened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    opened.__annotations__ = {each.name: each.annotation for each in parameters}
    return opened

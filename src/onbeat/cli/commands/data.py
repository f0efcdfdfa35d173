"""The commands that move a namespace's data: `copy`, `backup` and `restore`."""

import sys
import time
from typing import IO, Annotated, TextIO

import typer
from msgspec.structs import asdict

from onbeat._core.errors import ConfigError
from onbeat._transfer.loading import place_of
from onbeat.admin import Admin, RecordCounts
from onbeat.cli.errors import notice
from onbeat.cli.options import NamespaceFlag, StoreFlag, existing_admin
from onbeat.cli.output import printable, write

_SECONDS_BETWEEN_REPORTS = 2
_LABELS = {
    "jobs": "jobs and tasks",
    "schedules": "run-time schedules",
    "pending": "pending runs",
    "running": "runs in progress",
    "dead_letters": "dead letters",
    "history": "other finished runs",
    "entries": "key-value entries",
    "limits": "limit entries",
}


def copy(
    target: Annotated[
        str, typer.Option("--to", metavar="URL", help="The store to fill.", show_default=False)
    ],
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="URL", help="The store to read, in place of $ONBEAT_STORE."),
    ] = None,
    namespace: NamespaceFlag = None,
    to_namespace: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The namespace to fill, if it has another name."),
    ] = None,
) -> None:
    """Copy a namespace to another store, of any kind. Stop its nodes and producers first.

    It changes nothing in the source, and refuses one that has live nodes. At the end it reads the
    source again, and fails if anything has changed there. If it is interrupted, run it again.
    """
    with (
        existing_admin(source, namespace) as old,
        _lasting_admin(target, to_namespace or old.namespace) as new,
    ):
        counts = old.copy_to(new, progress=_Progress())
        write(_summary(f"Copied {_place(old)} to {_place(new)}", counts, is_loaded=True))


def backup(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="The file to write, or - for standard output.")
    ],
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Save a namespace in a file. Its nodes and producers may go on meanwhile.

    It writes a hidden file whose name ends in .partial, and renames that when it is whole. So a
    backup that fails leaves the earlier one in place, and after a kill you can delete the hidden
    file. It refuses an empty namespace, and does not replace a file that is not a backup.
    """
    with existing_admin(store, namespace) as admin:
        output = _piped(sys.stdout, "output") if file == "-" else file
        counts = admin.backup(output, progress=_Progress())
        if file == "-":
            sys.stderr.write(_summary(f"Saved {_place(admin)}", counts))
        else:
            write(_summary(f"Saved {_place(admin)} in {file}", counts))


def restore(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="The backup, or - for standard input.")
    ],
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Load a backup into an empty namespace, in a store of any kind.

    It checks a whole file before it touches the store. It can check a pipe only as it loads it, so
    after a fault there, run it again. A backup of a namespace other than `default` is restored only
    if you name the namespace.
    """
    with _lasting_admin(store, namespace) as admin:
        source = _piped(sys.stdin, "input") if file == "-" else file
        counts = admin.restore(source, progress=_Progress())
        write(_summary(f"Restored {_place(admin)}", counts, is_loaded=True))


def _lasting_admin(store: str | None, namespace: str | None) -> Admin:
    admin = Admin(store, namespace=namespace)
    if admin._context.handle.url.scheme == "memory":
        raise ConfigError("memory:// ends with this command; use a store such as sqlite:///jobs.db")
    return admin


def _piped(stream: TextIO | None, name: str) -> IO[bytes]:
    if stream is None or stream.isatty():
        raise ConfigError(f"standard {name} is not a pipe or a file; redirect it, or name a file")
    return stream.buffer


def _place(admin: Admin) -> str:
    return place_of(admin._context.handle)


def _summary(title: str, counts: RecordCounts, *, is_loaded: bool = False) -> str:
    lines = [f"{printable(title)}:"]
    lines += [f"{count:>12,}  {_LABELS[kind]}" for kind, count in asdict(counts).items()]
    if is_loaded:
        lines.append("All of them were read back from the store, and the counts match.")
        if counts.running:
            lines.append("Runs in progress are pending again if they have failover, and else lost.")
    return "".join(f"{line}\n" for line in lines)


class _Progress:
    """Reports on stderr, at the start of each stage and then every few seconds."""

    def __init__(self) -> None:
        self._stage = ""
        self._report_at = 0.0

    def __call__(self, stage: str, count: int) -> None:
        if stage != self._stage or time.monotonic() >= self._report_at:
            self._stage, self._report_at = stage, time.monotonic() + _SECONDS_BETWEEN_REPORTS
            notice(f"{stage}: {count:,} records so far")

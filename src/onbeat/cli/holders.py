"""`onbeat locks`."""

from typing import Annotated

import typer

from onbeat.cli.errors import tell
from onbeat.cli.existing import missing_file
from onbeat.cli.lock_options import with_locks
from onbeat.cli.logs import logs_told
from onbeat.cli.options import AsJson
from onbeat.cli.output import timestamp, write, write_json
from onbeat.cli.tables import Row, write_table
from onbeat.locks import LockRecord, Locks
from onbeat.model.durations import format_millis, to_millis
from onbeat.model.errors import ConfigError
from onbeat.model.options import checked_count

_LIMIT = 1000


@with_locks
def locks(
    client: Locks,
    free_too: Annotated[bool, typer.Option("--all", help="Include the free locks.")] = False,
    prefix: Annotated[
        str, typer.Option(metavar="TEXT", help="Only names that start with this.")
    ] = "",
    limit: Annotated[int, typer.Option(metavar="N", help="How many to show, at most.")] = _LIMIT,
    as_json: AsJson = False,
    force_open: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="End this lock's lease, whoever holds it."),
    ] = None,
    prune: Annotated[
        str | None,
        typer.Option(
            metavar="PREFIX",
            help="Delete long-expired records that onbeat wrote last. Give a prefix that only "
            "onbeat uses: a Java client that knows a deleted row skips its task from then on.",
        ),
    ] = None,
    expired_for: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="With --prune: how long expired. 7d if left out."),
    ] = None,
) -> None:
    """List the locks that are held, Java's included, or force one open."""
    listing = free_too or as_json or prefix != "" or limit != _LIMIT
    if [listing, force_open is not None, prune is not None].count(True) > 1:
        raise ConfigError(
            "give only one of --force-open, --prune and the options of the listing "
            "(--all, --prefix, --limit, --json)"
        )
    if expired_for is not None and prune is None:
        raise ConfigError("--expired-for goes with --prune PREFIX")
    checked_count(limit, "--limit", most=1_000_000)
    if advice := missing_file(client._choice):
        if force_open is not None or prune is not None:
            raise ConfigError(advice)
        tell(advice)
        if as_json:
            write_json([])
        return
    with logs_told():
        if force_open is not None:
            _force_open(client, force_open)
        elif prune is not None:
            _prune(client, prune, "7d" if expired_for is None else expired_for)
        else:
            _list(client, prefix, free_too, limit, as_json)


def _list(client: Locks, prefix: str, free_too: bool, limit: int, as_json: bool) -> None:
    records = client.records(prefix=prefix, held_only=not free_too, limit=limit + 1)
    if as_json:
        write_json(records[:limit])
    elif records:
        write_table([_row(each) for each in records[:limit]], remarks="PROBLEM", spare=["SINCE"])
    if len(records) > limit:
        tell(f"there are more than these {limit}; raise --limit, or narrow them with --prefix")
    elif not records:
        missing = ("locks" if free_too else "held locks") + (prefix and f" under {prefix!r}")
        advice = "" if free_too else "; add --all for the free ones"
        tell(f"no {missing} in {client._choice.url}{advice}")


def _row(record: LockRecord) -> Row:
    cells = {
        "NAME": record.name,
        "STATE": "held" if record.held else "free",
        "HOLDER": record.holder,
        "SINCE": record.locked_at and timestamp(record.locked_at),
        "UNTIL": record.lock_until and timestamp(record.lock_until),
    }
    return Row(cells, record.problem)


def _force_open(client: Locks, name: str) -> None:
    if client.force_open(name):
        write(f"The lock {name!r} is open. Its former holder may still be running.\n")
    else:
        write(f"The lock {name!r} is not held, so nothing changed.\n")


def _prune(client: Locks, prefix: str, expired_for: str) -> None:
    age = format_millis(to_millis(expired_for, "--expired-for"))
    count = client.prune(prefix, expired_for=age)
    noun = "record" if count == 1 else "records"
    write(f"Deleted {count} {noun} under {prefix!r} that had been expired for {age}.\n")
    if count:
        tell("a Java client that knew one of these rows skips its task until it is restarted")

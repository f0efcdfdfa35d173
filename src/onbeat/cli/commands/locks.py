"""The commands for locks: `locks` lists and repairs them, and `lock` runs a command under one."""

import logging
import random
import signal
import sys
import time
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Annotated

import typer

from onbeat._core.errors import ConfigError, LockHeld, StoreError
from onbeat._core.runtime import require_posix
from onbeat._core.time import format_millis, to_millis
from onbeat._core.validation import checked_count
from onbeat._runner.process_groups import FORWARDED
from onbeat.cli.errors import FAILED, notice
from onbeat.cli.locked_command import LockedCommand
from onbeat.cli.logs import log, logs_as_notices
from onbeat.cli.options import JsonFlag, missing_file_message, with_locks
from onbeat.cli.output import Row, timestamp, write, write_json, write_table
from onbeat.cli.supervisor.children import queued_signals
from onbeat.locks import Lease, Lock, LockRecord, Locks
from onbeat.locks.names import escaped

_DEFAULT_LIMIT = 1000

# Exit statuses, as a shell gives them. The last has the signal's number added.
_UNRUNNABLE = 126
_MISSING = 127
_SIGNALLED = 128
# Shares of `at_most`. A lease is known to be lost only a tenth before it can pass on, and noticing
# that and ending the command must both fit in there.
_POLL_SHARE = 1 / 100
_GRACE_SHARE = 1 / 20
# Seconds.
_LONGEST_PAUSE = 0.25
_LONGEST_GRACE = 30.0
_DEFAULT_AT_LEAST = 30.0


@with_locks
def locks(
    client: Locks,
    include_free: Annotated[bool, typer.Option("--all", help="Include the free locks.")] = False,
    prefix: Annotated[
        str, typer.Option(metavar="TEXT", help="Only names that start with this.")
    ] = "",
    limit: Annotated[
        int, typer.Option(metavar="N", help="How many to show, at most.")
    ] = _DEFAULT_LIMIT,
    as_json: JsonFlag = False,
    force_open: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="End this lock's lease, whoever holds it."),
    ] = None,
    lease: Annotated[
        str | None,
        typer.Option(metavar="ID", help="With --force-open: only this lease, as --json shows it."),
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
    """List the locks that are held, Java's included, or force one open.

    With --json, each entry has name, held, holder, locked_at, lock_until, problem and lease.

    --force-open names the former holder, which may still be running. If the lock is not held,
    nothing changes and the status is 0.
    """
    listing = include_free or as_json or prefix != "" or limit != _DEFAULT_LIMIT
    if [listing, force_open is not None, prune is not None].count(True) > 1:
        raise ConfigError(
            "give only one of --force-open, --prune and the options of the listing "
            "(--all, --prefix, --limit, --json)"
        )
    if expired_for is not None and prune is None:
        raise ConfigError("--expired-for goes with --prune PREFIX")
    if lease is not None and force_open is None:
        raise ConfigError("--lease goes with --force-open NAME")
    checked_count(limit, "--limit", most=1_000_000)
    if advice := missing_file_message(client._store_handle):
        if force_open is not None or prune is not None:
            raise ConfigError(advice)
        notice(advice)
        if as_json:
            write_json([])
        return
    with logs_as_notices():
        if force_open is not None:
            _force_open(client, force_open, lease)
        elif prune is not None:
            _prune(client, prune, "7d" if expired_for is None else expired_for)
        else:
            _list(client, prefix, include_free, limit, as_json)


def _list(client: Locks, prefix: str, include_free: bool, limit: int, as_json: bool) -> None:
    records = client.records(prefix=prefix, held_only=not include_free, limit=limit + 1)
    if as_json:
        write_json(records[:limit])
    elif records:
        write_table(
            [_row(each) for each in records[:limit]], remarks="PROBLEM", droppable=["SINCE"]
        )
    if len(records) > limit:
        notice(f"there are more than these {limit}; raise --limit, or narrow them with --prefix")
    elif not records:
        missing = "locks" if include_free else "held locks"
        if prefix:
            missing += f" under {prefix!r}"
        advice = "" if include_free else "; add --all for the free ones"
        notice(f"no {missing} in {client._store_handle.url}{advice}")


def _row(record: LockRecord) -> Row:
    cells = {
        "NAME": record.name,
        "STATE": "held" if record.held else "free",
        "HOLDER": record.holder if record.held else None,
        "SINCE": record.locked_at and timestamp(record.locked_at),
        "UNTIL": record.lock_until and timestamp(record.lock_until),
    }
    return Row(cells, record.problem)


def _force_open(client: Locks, name: str, lease: str | None) -> None:
    if ended := client._force_holder_out(name, lease):
        holder = f", {ended.holder!r}," if ended.holder else ""
        write(f"The lock {name!r} is open. Its former holder{holder} may still be running.\n")
    else:
        write(f"The lock {name!r} is not held, so nothing changed.\n")


def _prune(client: Locks, prefix: str, expired_for: str) -> None:
    age = format_millis(to_millis(expired_for, "--expired-for"))
    count = client.prune(prefix, expired_for=age)
    noun = "record" if count == 1 else "records"
    write(f"Deleted {count} {noun} under {prefix!r} that had been expired for {age}.\n")
    if count:
        notice("a Java client that knew one of these rows skips its task until it is restarted")


@with_locks
def lock(
    client: Locks,
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The lock's name, as it is.")],
    command: Annotated[
        list[str],
        typer.Argument(metavar="-- COMMAND...", help="A program and its arguments. No shell."),
    ],
    at_most: Annotated[
        str,
        typer.Option(
            metavar="DURATION",
            help="How long the lock outlasts a dead host. It is renewed while the command runs.",
        ),
    ] = "10m",
    at_least: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="Hold it this long even if the command ends sooner, so that a late host skips. "
            "If left out: 30s, or 0s with --wait.",
        ),
    ] = None,
    wait: Annotated[
        str, typer.Option(metavar="DURATION", help="Try for this long before skipping.")
    ] = "0s",
    skip_status: Annotated[
        int, typer.Option(metavar="N", min=0, max=255, help="The exit status of a skip.")
    ] = 0,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Report taking, skipping and releasing on stderr.")
    ] = False,
) -> None:
    """Run a command while holding a lock, or skip it if the lock is held elsewhere.

    Put the same line in every host's crontab, and one host runs it. A success and
    a skip print nothing, since cron mails any output, but a skip is reported on a
    terminal. The command gets this process's input, output and environment,
    without ONBEAT_STORE, ONBEAT_ALERTS and onbeat's tokens.

    The exit status is the command's, or 128 + n if signal n killed it. It is 0 or
    --skip-status for a skip, 1 if the store failed or the lease was lost, 2 for
    bad usage, and 126 or 127 if the command cannot be run or does not exist. In
    those last two cases the lock is freed at once.

    The lock is held until the command's whole process group has ended, so it
    covers background work. To leave a daemon behind, start it with setsid.
    SIGTERM, SIGINT, SIGHUP and SIGQUIT are passed to the group, and SIGUSR1 and
    SIGUSR2 to the command alone. Ctrl-Z is ignored. Under systemd, set
    KillMode=mixed, or the command gets SIGTERM twice.

    If the lease is lost, the group gets SIGTERM, and SIGKILL after a twentieth of
    --at-most, or 30s if that is less. If this process is killed, a watchdog kills
    the group. If it is frozen, it can neither renew the lock nor stop the
    command.
    """
    require_posix("`onbeat lock`")
    # Or an option of the command could be taken for one of ours, or its first word for the name.
    if context.obj[-len(command) - 1 :] != ["--", *command]:
        raise ConfigError("put -- between the lock and the command: onbeat lock NAME -- COMMAND...")
    lease_seconds = to_millis(at_most, "--at-most", at_least=1) / 1000
    wait_seconds = to_millis(wait, "--wait") / 1000
    if at_least is not None:
        hold_seconds = to_millis(at_least, "--at-least") / 1000
    else:
        # Those who wait mean to take turns, and not to run the command once between them.
        hold_seconds = 0 if wait_seconds else min(_DEFAULT_AT_LEAST, lease_seconds)
    named_lock = client.lock(
        escaped(name), at_most=lease_seconds, at_least=hold_seconds, keep_alive=True
    )
    # A signal that the caller ignores, as `nohup` does, stays ignored for the command.
    forwarded = [each for each in FORWARDED if signal.getsignal(each) != signal.SIG_IGN]
    with queued_signals(*forwarded, signal.SIGCHLD) as signals, logs_as_notices(verbose) as handler:
        try:
            lease = _acquire(named_lock, wait_seconds, signals)
        except LockHeld as held:
            # Cron would mail it, but a person must not take silence for success.
            is_interactive = sys.stderr is not None and sys.stderr.isatty()
            log.log(logging.WARNING if is_interactive else logging.INFO, "skipped: %s", held)
            raise typer.Exit(skip_status) from None
        if not verbose:
            # Cron would mail a renewal that was merely retried. What matters is reported below.
            handler.setLevel(logging.ERROR)
        status = _run_under_lease(command, lease, lease_seconds, signals)
        # Tries an unreleased lease once more, while the logs are still quiet.
        client.close()
    raise typer.Exit(status)


def _acquire(named_lock: Lock, wait_seconds: float, signals: SimpleQueue[int]) -> Lease:
    """Take the lock, or raise `LockHeld`. The lock's own `wait` would not notice queued signals."""
    give_up_at = time.monotonic() + wait_seconds
    while (left := give_up_at - time.monotonic()) > 0:
        if lease := named_lock.try_acquire():
            return lease
        if number := _next_signal(signals, min(left, _LONGEST_PAUSE * random.uniform(0.5, 1))):
            raise typer.Exit(_SIGNALLED + number)
    return named_lock._acquire(named_lock._fixed_name(), named_lock._config)


def _run_under_lease(
    words: list[str], lease: Lease, lease_seconds: float, signals: SimpleQueue[int]
) -> int:
    """Run the command until it ends or the lease is lost, and return the exit status."""
    if number := _next_signal(signals, 0):
        _release(lease, unused_lease_seconds=lease_seconds)
        return _SIGNALLED + number
    if lease.lost:
        return _report_loss(lease, "the command did not run")
    with ExitStack() as cleanup:
        try:
            command = LockedCommand(words, cleanup)
        except OSError as error:
            notice(f"cannot run {words[0]!r}: {error.strerror}")
            _release(lease, unused_lease_seconds=lease_seconds)
            return _MISSING if isinstance(error, FileNotFoundError) else _UNRUNNABLE
        while (status := command.status()) is None:
            if lease.lost:
                ended = command.stop(min(lease_seconds * _GRACE_SHARE, _LONGEST_GRACE))
                outcome = "was stopped" if ended else "could not be stopped, and may still run"
                return _report_loss(lease, f"the command {outcome}")
            command.resume()
            if number := _next_signal(signals, min(lease_seconds * _POLL_SHARE, _LONGEST_PAUSE)):
                command.forward(number)
    if not _release(lease):
        return _report_loss(lease, f"the command had ended with status {status}")
    return status


def _next_signal(signals: SimpleQueue[int], timeout: float) -> int | None:
    """Wait for a signal to act on. SIGCHLD only cuts the wait short."""
    with suppress(Empty):
        while (number := signals.get(timeout=timeout)) == signal.SIGCHLD:
            timeout = 0
        return number
    return None


def _release(lease: Lease, *, unused_lease_seconds: float | None = None) -> bool:
    """Release the lease, and return False if it turns out to have been lost.

    Give `unused_lease_seconds`, the lease's length, if the command never ran.
    """
    try:
        if unused_lease_seconds:
            # Nothing ran, so `at_least` should not keep another host from trying.
            lease.extend(unused_lease_seconds, at_least=0)
        return lease.release()
    except StoreError as error:
        notice(f"the lock {lease.name!r} was not released, and will expire: {error}")
        return True


def _report_loss(lease: Lease, outcome: str) -> int:
    notice(f"lost the lock {lease.name!r}: {lease._loss}; {outcome}")
    return FAILED

"""The commands that look after a store: `migrate`, `reset-cursor`, `delete` and `doctor`."""

import json
import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated

import msgspec
import typer
from rich.text import Text

from onbeat._core.errors import ConfigError, OnbeatError, StoreError, pluralize
from onbeat._core.secrets import without_passwords
from onbeat.admin import Admin, FindingRecord
from onbeat.admin.doctor.findings import STORE_AWAY
from onbeat.cli import errors
from onbeat.cli.commands.jobs import write_outcome
from onbeat.cli.logs import logs_as_notices
from onbeat.cli.options import (
    ByFlag,
    JobArgument,
    NamespaceFlag,
    StoreFlag,
    existing_admin,
    missing_file_message,
    with_locks,
)
from onbeat.cli.output import printable, write, write_lines
from onbeat.locks import Locks
from onbeat.stores.lock_protocol import LockTable

_PACKAGES = ("onbeat", "SQLAlchemy", "msgspec", "psycopg", "PyMySQL", "redis", "kazoo")
# Listed, so that a field with the application's own text never slips into a bug report.
_JOB_FIELDS = ("name", "state", "schedule", "timezone", "next", "shards", "options", "nodes")
_MAX_DUMPED_JOBS = 1000
_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow"}


@with_locks
def migrate(
    locks: Locks,
    sql: Annotated[
        bool, typer.Option("--sql", help="Print the SQL instead, without connecting.")
    ] = False,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Create or upgrade the store and the lock table, for applications whose account may not.

    An upgrade shows each step on stderr. While nodes of the older release are alive, the command
    names them, changes nothing, and exits with status 1.

    --sql does not connect, and prints no BEGIN or COMMIT.
    """
    with Admin(store, namespace=namespace, locks=locks) as admin:
        url = admin._context.handle.url
        if not sql:
            with logs_as_notices(verbose=True):
                stored_format = admin.migrate()
            write(f"{printable(str(url))} is ready, in format {stored_format}.\n")
        elif script := admin._context.handle.use().migration_script():
            write(script)
            if isinstance(table := locks._provider, LockTable):
                write(f"\n{table.migration_script()}")
        else:
            raise ConfigError(f"{url} is not an SQL store; run `onbeat migrate` without --sql")


def reset_cursor(
    job: JobArgument, by: ByFlag = None, store: StoreFlag = None, namespace: NamespaceFlag = None
) -> None:
    """Resume a job that is stuck because the store's clock was ahead.

    Windows that ran while the clock was ahead will run again.
    """
    with existing_admin(store, namespace, by) as admin:
        write_outcome(
            admin.reset_cursor(job),
            f"The cursor of {job!r} is back at the present",
            f"The cursor of {job!r} is not ahead of the store's clock",
        )


def delete(
    job: JobArgument,
    force: Annotated[
        bool,
        typer.Option("--force", help="Also drop its pending runs and its run-time schedules."),
    ] = False,
    by: ByFlag = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Forget a retired job, with its state, pause and override.

    A job retires once no node declares it. Its finished runs age out as usual.
    """
    with existing_admin(store, namespace, by) as admin:
        admin.delete(job, force=force)
    write(f"Deleted job {job!r}.\n")


@with_locks
def doctor(
    locks: Locks,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a dump without secrets, for bug reports.")
    ] = False,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Say what is wrong, why, and what to do. The status is 1 if there are errors.

    It works from the store alone, and creates nothing. If the application gives its locks any
    options, give the same ones here.

    --json prints the findings, the versions, the server's settings, the nodes, the queues' depths
    and the first 1,000 jobs. It has no passwords, arguments, keys, commands, descriptions or error
    messages. It does have the names of jobs, locks, hosts and labels, and of whatever blocks
    PostgreSQL's vacuum.
    """
    with Admin(store, namespace=namespace, locks=locks) as admin:
        if problem := missing_file_message(admin._context.handle):
            raise ConfigError(problem)
        try:
            findings = admin.doctor()
        except StoreError as error:
            cause = without_passwords(str(error))
            findings = [STORE_AWAY.found(None, "The store does not answer", cause, error=True)]
        if as_json:
            write(json.dumps(msgspec.to_builtins(_dump(admin, findings)), indent=2) + "\n")
        else:
            write_lines([line for each in findings for line in _finding_lines(each)])
            write(f"{_count_findings(findings)} in {_place(admin)}.\n")
    if any(each.severity == "error" for each in findings):
        raise typer.Exit(errors.FAILED)


def _finding_lines(finding: FindingRecord) -> list[Text]:
    label = (f"{finding.severity:8}", _SEVERITY_STYLES[finding.severity])
    subject = f" {finding.subject}" if finding.about == "run" and finding.subject else ""
    return [
        Text.assemble(label, printable(finding.summary), (f" [{finding.code}{subject}]", "dim")),
        Text(f"        Cause: {printable(finding.cause)}"),
        Text(f"        Remedy: {finding.remedy}"),
        Text(),
    ]


def _count_findings(findings: Sequence[FindingRecord]) -> str:
    severities = [each.severity for each in findings]
    counts = [
        pluralize(severities.count(each), each) for each in _SEVERITY_STYLES if each in severities
    ]
    return " and ".join(counts) or "Nothing is wrong"


def _place(admin: Admin) -> str:
    return printable(f"namespace {admin.namespace!r} of {admin._context.handle.url}")


def _dump(admin: Admin, findings: Sequence[FindingRecord]) -> dict[str, object]:
    """Collect what `doctor --json` prints for a bug report."""
    dump: dict[str, object] = {
        "findings": findings,
        "versions": _versions(),
        "store": str(admin._context.handle.url),
        "namespace": admin.namespace,
    }
    if any(each.code == STORE_AWAY.code for each in findings):
        return dump
    # A broken cluster is when the dump is needed, so it keeps whatever could be read.
    with suppress(OnbeatError):
        dump["server"] = admin._context.store.server_info()
        dump["summary"] = admin.summary()
        dump["nodes"] = admin.nodes(ended=True)
        dump["queues"] = admin.queues()
        jobs = admin.find_jobs(limit=_MAX_DUMPED_JOBS).items
        dump["jobs"] = [{field: getattr(job, field) for field in _JOB_FIELDS} for job in jobs]
    return dump


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "platform": platform.platform()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions

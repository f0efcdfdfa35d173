"""The commands that control jobs and nodes.

They are `pause`, `resume`, `unschedule`, `drain`, `undrain`, `shards` and `override`. Each says
what it changed, and what may keep the change from having the expected effect.
"""

import shlex
from collections import defaultdict
from contextlib import suppress
from typing import Annotated, cast, get_args

import msgspec
import typer

from onbeat._core.errors import ConfigError, StoreError, short_repr
from onbeat._core.placement import NODE_LABEL, PER_NODE, ShardsOption
from onbeat._core.time import to_millis
from onbeat._core.validation import checked_choice
from onbeat.admin import Admin, JobRecord
from onbeat.admin.controls import OverridePart, group_names
from onbeat.cli.errors import notice
from onbeat.cli.options import (
    ByFlag,
    DialectFlag,
    JobArgument,
    JsonFlag,
    NamespaceFlag,
    StoreFlag,
    existing_admin,
    read_expression,
)
from onbeat.cli.output import printable, write, write_json, write_table
from onbeat.cli.rows import next_cell, shard_row
from onbeat.triggers import Cron, Every, Trigger

OptionalJobArgument = Annotated[
    str | None, typer.Argument(metavar="[JOB]", help="A job or a task.", show_default=False)
]
GroupFlag = Annotated[str | None, typer.Option("--group", metavar="NAME", help="A group of jobs.")]
AllFlag = Annotated[bool, typer.Option("--all", help="The whole namespace.")]
PartitionFlag = Annotated[
    str | None, typer.Option("--partition", metavar="NAME", help="Only this partition of the task.")
]
KeyFlag = Annotated[
    str | None,
    typer.Option("--key", metavar="KEY", help="Only this run-time schedule of the task."),
]
NodeArgument = Annotated[
    str,
    typer.Argument(
        metavar="NODE", help="Its name, as `onbeat nodes` shows it, or its id.", show_default=False
    ),
]
_SELECTOR_OPTION = typer.Option(
    metavar="LABEL=VALUE", help="Or a node's name. Repeat it for more, or give '' for none."
)


def pause(
    job: OptionalJobArgument = None,
    group: GroupFlag = None,
    everything: AllFlag = False,
    partition: PartitionFlag = None,
    key: KeyFlag = None,
    by: ByFlag = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Stop a job, a group or everything from starting runs.

    Runs in progress go on. The pause survives deploys.
    """
    _check_choice("pause", job, group, everything, partition, key)
    with existing_admin(store, namespace, by) as admin:
        if job is not None and key is not None:
            what, changed = f"schedule {key!r} of {job!r}", admin.pause_schedule(job, key)
            write_outcome(changed, f"Paused {what}", f"The {what} is already paused")
            return
        changed = admin.pause(job, group=group, everything=everything, partition=partition)
        what = _subject(job, group, partition, admin._context.handle.namespace)
        write_outcome(changed, f"Paused {what}", f"The {what} is already paused")
        if everything and try_list_jobs(admin) == []:
            notice(f"it has no jobs in {admin._context.handle.url}; check --store and --namespace")


def resume(
    job: OptionalJobArgument = None,
    group: GroupFlag = None,
    everything: AllFlag = False,
    partition: PartitionFlag = None,
    key: KeyFlag = None,
    by: ByFlag = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Lift the pause that was set in the same way.

    The windows that fell in the pause are not replayed; `onbeat backfill` does that.
    """
    _check_choice("resume", job, group, everything, partition, key)
    with existing_admin(store, namespace, by) as admin:
        if job is not None and key is not None:
            what, changed = f"schedule {key!r} of {job!r}", admin.resume_schedule(job, key)
            write_outcome(changed, f"Resumed {what}", f"The {what} is not paused")
            return
        changed = admin.resume(job, group=group, everything=everything, partition=partition)
        if not changed and group is not None and group not in group_names(admin._context):
            raise ConfigError(
                f"no job is in the group {short_repr(group)}; `onbeat jobs` lists them"
            )
        what = _subject(job, group, partition, admin._context.handle.namespace)
        write_outcome(changed, f"Lifted the pause of {what}", f"The {what} has no pause of its own")
        if job is not None:
            record = try_find_job(admin, job)
            covered = [record] if record else []
        else:
            covered = [each for each in try_list_jobs(admin) or [] if group in (None, each.group)]
        _warn_if_still_paused([each for each in covered if each.state == "paused"])


def unschedule(
    task: Annotated[str, typer.Argument(metavar="TASK", help="The task.", show_default=False)],
    key: Annotated[
        str, typer.Argument(metavar="KEY", help="The schedule's key.", show_default=False)
    ],
    by: ByFlag = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Delete one of a task's run-time schedules, and cancel its pending runs."""
    with existing_admin(store, namespace, by) as admin:
        admin.unschedule(task, key)
    write(printable(f"Deleted schedule {key!r} of {task!r}.") + "\n")


def drain(
    node: NodeArgument, by: ByFlag = None, store: StoreFlag = None, namespace: NamespaceFlag = None
) -> None:
    """Put a node on standby: it finishes its runs and takes no more.

    It returns at once. `onbeat nodes` shows the node as draining until its runs have ended.
    """
    with existing_admin(store, namespace, by) as admin:
        write_outcome(
            admin.drain(node),
            f"Node {node!r} finishes its runs and takes no more",
            f"Node {node!r} is already on standby",
        )


def undrain(
    node: NodeArgument, by: ByFlag = None, store: StoreFlag = None, namespace: NamespaceFlag = None
) -> None:
    """Let a node that is on standby take work again."""
    with existing_admin(store, namespace, by) as admin:
        write_outcome(
            admin.undrain(node),
            f"Node {node!r} takes work again",
            f"Node {node!r} is not on standby",
        )


def _check_choice(
    command: str,
    job: str | None,
    group: str | None,
    everything: bool,
    partition: str | None,
    key: str | None,
) -> None:
    if [job is not None, group is not None, everything].count(True) != 1:
        raise ConfigError(f"say what to {command}: one of JOB, --group NAME and --all")
    if key is not None and (job is None or partition is not None):
        raise ConfigError("--key names a schedule of one task; give it with that task alone")


def _subject(job: str | None, group: str | None, partition: str | None, namespace: str) -> str:
    if partition is not None:
        return f"partition {partition!r} of {job!r}"
    if job is not None:
        return f"job {job!r}"
    return f"namespace {namespace!r}" if group is None else f"group {group!r}"


def _warn_if_still_paused(jobs: list[JobRecord]) -> None:
    if len(jobs) > 1:
        notice(f"{len(jobs):,} jobs are still under other pauses; `onbeat jobs` shows which")
    elif jobs:
        (job,) = jobs
        ways = {"job": [job.name], "group": ["--group", job.group or ""], "everything": ["--all"]}
        remedy = shlex.join(["onbeat", "resume", *ways[job.paused_as or "job"]])
        notice(f"job {job.name!r} is still paused; `{remedy}` lifts that pause")


def shards(
    job: JobArgument,
    disable: Annotated[
        int | None, typer.Option(metavar="SHARD", help="Stop this shard from running.")
    ] = None,
    enable: Annotated[int | None, typer.Option(metavar="SHARD", help="Let it run again.")] = None,
    by: ByFlag = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List a job's shards with their nodes, or switch one off or on."""
    if [disable is not None, enable is not None, as_json].count(True) > 1:
        raise ConfigError("give only one of --disable, --enable and --json")
    with existing_admin(store, namespace, by) as admin:
        if disable is not None:
            what = f"shard {disable} of {job!r}"
            changed = admin.disable_shard(job, disable)
            write_outcome(changed, f"Disabled {what}", f"The {what} is already disabled")
        elif enable is not None:
            what = f"shard {enable} of {job!r}"
            changed = admin.enable_shard(job, enable)
            write_outcome(changed, f"Enabled {what}", f"The {what} is not disabled")
        elif as_json:
            write_json(admin.shards(job))
        elif records := admin.shards(job):
            write_table(list(map(shard_row, records)), remarks="PARAMETER")


def override(
    job: JobArgument,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[EXPRESSION]", help='Cron, in quotes: "0 8 * * MON-FRI".', show_default=False
        ),
    ] = None,
    every: Annotated[
        str | None, typer.Option(metavar="DURATION", help="An interval instead, such as 5m.")
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Return to what the code says.")] = False,
    only: Annotated[
        str | None,
        typer.Option(metavar="PART", help="With --clear: just schedule, placement or limits."),
    ] = None,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="An IANA name. The job's own if left out.")
    ] = None,
    dialect: DialectFlag = None,
    shards: Annotated[
        str | None, typer.Option(metavar="COUNT", help="A count, or a JSON list of parameters.")
    ] = None,
    prefer: Annotated[list[str] | None, _SELECTOR_OPTION] = None,
    require: Annotated[list[str] | None, _SELECTOR_OPTION] = None,
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", help="The most runs at once.")
    ] = None,
    rate: Annotated[
        str | None, typer.Option(metavar="N/PERIOD", help="The most starts of a task, such as 5/s.")
    ] = None,
    partition_concurrency: Annotated[
        int | None, typer.Option(metavar="N", help="The most runs at once in each partition.")
    ] = None,
    partition_rate: Annotated[
        str | None, typer.Option(metavar="N/PERIOD", help="The most starts in each partition.")
    ] = None,
    by: ByFlag = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Replace a job's schedule, shards, placement or limits without a deploy, until --clear.

    A schedule replaces all of the job's triggers, and their exclusions with them.
    """
    has_schedule = bool(words) or every is not None
    has_placement = shards is not None or bool(prefer or require)
    has_limits = {concurrency, rate, partition_concurrency, partition_rate} != {None}
    has_override = has_schedule or has_placement or has_limits
    if (words and every is not None) or clear == has_override:
        raise ConfigError(
            "give a cron expression or --every, or any of --shards, --prefer and --require, "
            "or a limit such as --rate, or else --clear"
        )
    if not words and (timezone is not None or dialect is not None):
        raise ConfigError("--timezone and --dialect go with a cron expression")
    if only is not None:
        checked_choice(only, "--only", get_args(OverridePart))
        if not clear:
            raise ConfigError("--only says which override to clear; give it with --clear")
    trigger = _read_trigger(words, every, dialect, timezone)
    with existing_admin(store, namespace, by) as admin:
        if clear:
            changed = admin.clear_override(job, only=cast("OverridePart | None", only))
            what = f"{only} override" if only else "override"
            write_outcome(changed, f"Cleared the {what} of {job!r}", f"{job!r} has no {what}")
        else:
            changed = admin.override(
                job,
                trigger,
                timezone=timezone,
                shards=_read_shards(shards),
                prefer=_read_selector(prefer),
                require=_read_selector(require),
                concurrency=concurrency,
                rate=rate,
                partition_concurrency=partition_concurrency,
                partition_rate=partition_rate,
            )
            write_outcome(changed, f"Overrode {job!r}", f"{job!r} already has that")
        record = try_find_job(admin, job) if clear or trigger else None
    if record:
        _write_schedule(job, record)


def _write_schedule(job: str, record: JobRecord) -> None:
    """Show the schedule in force, so that a wrong zone or dialect is seen before it fires."""
    write(f"Schedule: {printable(record.in_words)}\n")
    if record.state != "active":
        notice(f"job {job!r} is {record.state}, so its schedule starts no runs")
    elif record.next:
        write(f"Next: {next_cell(record)}\n")


def _read_trigger(
    words: list[str] | None, every: str | None, dialect: str | None, timezone: str | None
) -> Trigger | None:
    if words:
        return Cron(
            read_expression(words, "onbeat override JOB"), dialect and dialect.lower(), timezone
        )
    if every is None:
        return None
    to_millis(every, "--every", at_least=1)
    return Every(every)


def _read_shards(text: str | None) -> ShardsOption | None:
    if text is None:
        return None
    if text == PER_NODE:
        return PER_NODE
    try:
        given: ShardsOption = msgspec.json.decode(text, type=int | list[object])
    except msgspec.DecodeError:
        raise ConfigError(
            f"--shards {short_repr(text)} is not a count, per-node or a JSON list "
            'like \'["a", "b"]\''
        ) from None
    return given


def _read_selector(terms: list[str] | None) -> dict[str, list[str]] | None:
    """Parse terms that are LABEL=VALUE or a node's name. An empty term stands for no selector."""
    if not terms:
        return None
    selector = defaultdict(list)
    for term in filter(None, terms):
        label, equals, value = term.partition("=")
        if equals:
            selector[label].append(value)
        else:
            selector[NODE_LABEL].append(term)
    return selector


def write_outcome(changed: bool, done: str, already: str) -> None:
    """Write `done` if something changed, and else `already`."""
    write(printable(f"{done}." if changed else f"{already}, so nothing changed.") + "\n")


def try_list_jobs(admin: Admin) -> list[JobRecord] | None:
    """List the jobs after a change, for a hint. Return None if the store fails.

    The change has been made, and status 1 would have a script repeat it.
    """
    with suppress(StoreError):
        return admin.jobs()
    return None


def try_find_job(admin: Admin, name: str) -> JobRecord | None:
    """Look up a job after a change, by its name or an alias. Return None if the store fails."""
    jobs = try_list_jobs(admin) or []
    return next((job for job in jobs if name in (job.name, *job.aliases)), None)

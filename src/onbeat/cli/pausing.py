"""`onbeat pause`, `resume`, `drain` and `undrain`."""

import shlex
from typing import Annotated

import typer

from onbeat.admin import JobRecord
from onbeat.cli.errors import tell
from onbeat.cli.existing import existing_admin
from onbeat.cli.options import By, Namespace, Store
from onbeat.cli.outcomes import job_afterwards, jobs_afterwards, say_outcome
from onbeat.model.errors import ConfigError, shown

Job = Annotated[
    str | None, typer.Argument(metavar="[JOB]", help="A job or a task.", show_default=False)
]
Group = Annotated[str | None, typer.Option("--group", metavar="NAME", help="A group of jobs.")]
Everything = Annotated[bool, typer.Option("--all", help="The whole namespace.")]
Node = Annotated[
    str,
    typer.Argument(
        metavar="NODE", help="Its name, as `onbeat nodes` shows it, or its id.", show_default=False
    ),
]


def pause(
    job: Job = None,
    group: Group = None,
    everything: Everything = False,
    by: By = None,
    store: Store = None,
    namespace: Namespace = None,
) -> None:
    """Stop a job, a group or everything from starting runs.

    Runs in progress go on. The pause survives deploys.
    """
    _check_choice("pause", job, group, everything)
    with existing_admin(store, namespace, by) as admin:
        changed = admin.pause(job, group=group, everything=everything)
        what = _subject(job, group, admin._choice.namespace)
        say_outcome(changed, f"Paused {what}", f"The {what} is already paused")
        if everything and jobs_afterwards(admin) == []:
            tell(f"it has no jobs in {admin._choice.url}; check --store and --namespace")


def resume(
    job: Job = None,
    group: Group = None,
    everything: Everything = False,
    by: By = None,
    store: Store = None,
    namespace: Namespace = None,
) -> None:
    """Lift the pause that was set in the same way.

    The windows that fell in the pause are not replayed; `onbeat backfill` does that.
    """
    _check_choice("resume", job, group, everything)
    with existing_admin(store, namespace, by) as admin:
        changed = admin.resume(job, group=group, everything=everything)
        if not changed and group is not None and group not in admin._groups():
            raise ConfigError(f"no job is in the group {shown(group)}; `onbeat jobs` lists them")
        what = _subject(job, group, admin._choice.namespace)
        say_outcome(changed, f"Lifted the pause of {what}", f"The {what} has no pause of its own")
        if job is not None:
            covered = list(filter(None, [job_afterwards(admin, job)]))
        else:
            covered = [each for each in jobs_afterwards(admin) or [] if group in (None, each.group)]
        _tell_still_paused([each for each in covered if each.state == "paused"])


def drain(node: Node, by: By = None, store: Store = None, namespace: Namespace = None) -> None:
    """Put a node on standby: it finishes its runs and takes no more.

    It returns at once. `onbeat nodes` shows the node as draining until its runs have ended.
    """
    with existing_admin(store, namespace, by) as admin:
        say_outcome(
            admin.drain(node),
            f"Node {node!r} finishes its runs and takes no more",
            f"Node {node!r} is already on standby",
        )


def undrain(node: Node, by: By = None, store: Store = None, namespace: Namespace = None) -> None:
    """Let a node that is on standby take work again."""
    with existing_admin(store, namespace, by) as admin:
        say_outcome(
            admin.undrain(node),
            f"Node {node!r} takes work again",
            f"Node {node!r} is not on standby",
        )


def _check_choice(command: str, job: str | None, group: str | None, everything: bool) -> None:
    if [job is not None, group is not None, everything].count(True) != 1:
        raise ConfigError(f"say what to {command}: one of JOB, --group NAME and --all")


def _subject(job: str | None, group: str | None, namespace: str) -> str:
    if job is not None:
        return f"job {job!r}"
    return f"namespace {namespace!r}" if group is None else f"group {group!r}"


def _tell_still_paused(jobs: list[JobRecord]) -> None:
    if len(jobs) > 1:
        tell(f"{len(jobs):,} jobs are still under other pauses; `onbeat jobs` shows which")
    elif jobs:
        (job,) = jobs
        ways = {"job": [job.name], "group": ["--group", job.group or ""], "everything": ["--all"]}
        remedy = shlex.join(["onbeat", "resume", *ways[job.paused_as or "job"]])
        tell(f"job {job.name!r} is still paused; `{remedy}` lifts that pause")

"""Changing runs one by one, by id."""

from collections.abc import Callable
from typing import Annotated

import typer

from onbeat.admin import Admin
from onbeat.cli.errors import FAILED, tell
from onbeat.cli.output import write
from onbeat.model.errors import ConfigError, StoreError
from onbeat.model.records import Run

CHANGED = "something else changed it meanwhile"

RunIds = Annotated[
    list[str] | None,
    typer.Argument(metavar="RUN_ID...", help="As `onbeat runs` shows them.", show_default=False),
]


def each_run(
    admin: Admin,
    run_ids: list[str],
    act: Callable[[str], bool],
    done: str,
    why_not: Callable[[Run], str],
    account: Callable[[Run], str | None] = lambda _: None,
) -> None:
    """One run that is refused does not hold up the rest. `account` may reword what was done."""
    lines, refused, begun = [], False, False
    # Ids that come from a file may end in CR.
    wanted = dict.fromkeys(each.strip().removeprefix("\ufeff") for each in run_ids)
    try:
        for run_id in wanted:
            try:
                run = admin._run(run_id)
                begun = True
                if act(run_id):
                    lines.append(
                        account(run) or f"{done.capitalize()} run {run.id} of {run.job!r}."
                    )
                    continue
                tell(f"run {run.id} was not {done}: {why_not(run)}")
            except ConfigError as error:
                tell(str(error))
            refused = True
    except (StoreError, KeyboardInterrupt):
        if begun:
            tell(f"stopped at run {run_id}, which may have been {done}; any after it were not")
        raise
    finally:
        # Last, or a reader that closes the pipe would end the work half-way.
        write("".join(f"{line}\n" for line in lines))
    if refused:
        raise typer.Exit(FAILED)

"""`onbeat migrate` and `reset-cursor`."""

from typing import Annotated

import typer

from onbeat.admin import Admin
from onbeat.cli.existing import existing_admin
from onbeat.cli.options import Namespace, Store
from onbeat.cli.output import write
from onbeat.cli.text import inert
from onbeat.model.errors import ConfigError


def migrate(
    sql: Annotated[
        bool, typer.Option("--sql", help="Print the SQL instead, without connecting.")
    ] = False,
    store: Store = None,
    namespace: Namespace = None,
) -> None:
    """Create or upgrade the store, for applications whose own account may not."""
    with Admin(store, namespace=namespace) as admin:
        url = admin._choice.url
        if not sql:
            write(f"{inert(str(url))} is ready, in format {admin.migrate()}.\n")
        elif script := admin._choice.use().migration_script():
            write(script)
        else:
            raise ConfigError(f"{url} is not an SQL store; run `onbeat migrate` without --sql")


def reset_cursor(
    job: Annotated[str, typer.Argument(metavar="JOB", help="The job's name.")],
    store: Store = None,
    namespace: Namespace = None,
) -> None:
    """Resume a job that is stuck because the store's clock was once ahead.

    Windows that ran while the clock was ahead will run again.
    """
    with existing_admin(store, namespace) as admin:
        if admin.reset_cursor(job):
            write(f"The cursor of {job!r} is back at the present.\n")
        else:
            write(f"The cursor of {job!r} is not ahead of the store's clock, so nothing changed.\n")

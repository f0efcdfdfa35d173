"""Arguments and options that several commands share."""

from typing import Annotated

import typer

# The library reads the variables. Were Typer to, they would pass for flags and win over the code.
Store = Annotated[
    str | None,
    typer.Option("--store", metavar="URL", help="The store, in place of $ONBEAT_STORE."),
]
Namespace = Annotated[
    str | None,
    typer.Option(
        "--namespace", metavar="NAME", help="The namespace, in place of $ONBEAT_NAMESPACE."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON array.")]
By = Annotated[
    str | None,
    typer.Option("--by", metavar="NAME", help="Who makes the change, in place of user@host."),
]
JobName = Annotated[str, typer.Argument(metavar="JOB", help="The job's name.", show_default=False)]
Limit = Annotated[int, typer.Option(metavar="N", help="How many to show, at most.")]
Dialect = Annotated[
    str | None, typer.Option(metavar="NAME", help="unix, spring or quartz. Detected if left out.")
]

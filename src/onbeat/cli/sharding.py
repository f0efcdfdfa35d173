"""`onbeat shards`, and the options that change a job's placement."""

from collections import defaultdict
from typing import Annotated

import msgspec
import typer

from onbeat.cli.existing import existing_admin
from onbeat.cli.options import AsJson, By, JobName, Namespace, Store
from onbeat.cli.outcomes import say_outcome
from onbeat.cli.output import write_json
from onbeat.cli.rows import shard_row
from onbeat.cli.tables import write_table
from onbeat.model.errors import ConfigError, shown
from onbeat.model.placement import NODE_LABEL, PER_NODE, ShardsOption


def shards(
    job: JobName,
    disable: Annotated[
        int | None, typer.Option(metavar="SHARD", help="Stop this shard from running.")
    ] = None,
    enable: Annotated[int | None, typer.Option(metavar="SHARD", help="Let it run again.")] = None,
    by: By = None,
    store: Store = None,
    namespace: Namespace = None,
    as_json: AsJson = False,
) -> None:
    """List a job's shards with their nodes, or switch one off or on."""
    if [disable is not None, enable is not None, as_json].count(True) > 1:
        raise ConfigError("give only one of --disable, --enable and --json")
    with existing_admin(store, namespace, by) as admin:
        if disable is not None:
            what = f"shard {disable} of {job!r}"
            changed = admin.disable_shard(job, disable)
            say_outcome(changed, f"Disabled {what}", f"The {what} is already disabled")
        elif enable is not None:
            what = f"shard {enable} of {job!r}"
            changed = admin.enable_shard(job, enable)
            say_outcome(changed, f"Enabled {what}", f"The {what} is not disabled")
        elif as_json:
            write_json(admin.shards(job))
        elif records := admin.shards(job):
            write_table(list(map(shard_row, records)), remarks="PARAMETER")


def read_shards(text: str | None) -> ShardsOption | None:
    if text is None:
        return None
    if text == PER_NODE:
        return PER_NODE
    try:
        given: ShardsOption = msgspec.json.decode(text, type=int | list[object])
    except msgspec.DecodeError:
        raise ConfigError(
            f'--shards {shown(text)} is not a count, per-node or a JSON list like \'["a", "b"]\''
        ) from None
    return given


def read_selector(terms: list[str] | None) -> dict[str, list[str]] | None:
    """Each term is LABEL=VALUE or a node's name. An empty one stands for no selector."""
    if not terms:
        return None
    selector = defaultdict(list)
    for label, equals, value in (term.partition("=") for term in terms if term):
        selector[label if equals else NODE_LABEL].append(value if equals else label)
    return selector

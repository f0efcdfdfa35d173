"""What all stores do alike about an older format: who is refused, and in which words.

Nodes of a release before `OLDEST_READER` must not share the store with later ones. So an upgrade
from their format is refused while one holds a lease, and marks those whose leases have run out as
dead. Their runs are then reaped as usual, and one that was only frozen can claim nothing.
"""

import logging
from collections.abc import Sequence

from onbeat._core.errors import FormatTooOld, UpgradeBlocked, pluralize
from onbeat.stores import protocols
from onbeat.stores.urls import StoreUrl

log = logging.getLogger("onbeat")

_MOST_NAMED = 10


def refuse_if_too_old(url: StoreUrl, version: int) -> None:
    """Raise `FormatTooOld` for a caller that must change nothing, and so cannot upgrade."""
    if 0 < version < protocols.FORMAT:
        raise FormatTooOld(
            f"{url} is in format {version}, and this release needs format {protocols.FORMAT}; "
            "to upgrade it, stop the nodes of the older release, and then run `onbeat migrate` "
            "or start a node of this release"
        )


def refuse_if_old_nodes(url: StoreUrl, version: int, nodes: Sequence[tuple[str, str]]) -> None:
    """Raise `UpgradeBlocked` if any node holds a lease. Each is given by its namespace and id."""
    if not nodes:
        return
    names = [f"{node} in namespace {namespace!r}" for namespace, node in sorted(nodes)]
    more = f", and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    raise UpgradeBlocked(
        f"{url} cannot be upgraded from format {version} to {protocols.FORMAT} while it has "
        f"{pluralize(len(names), 'live node')} of an older release: "
        f"{', '.join(names[:_MOST_NAMED])}{more}; stop every old node, and if one was killed, "
        "wait for its node_timeout to pass"
    )


def log_upgraded(url: StoreUrl, version: int) -> None:
    log.info("upgraded %s from format %d to %d", url, version, protocols.FORMAT)

"""What lies outside any one namespace's log: which namespaces are in use, and the server."""

import re
from contextlib import suppress
from urllib.parse import unquote

from kazoo.exceptions import ConnectionLoss, NoAuthError

from onbeat.stores.zookeeper.connection import Call
from onbeat.stores.zookeeper.nodes import children

# A mere read creates a namespace's log, and the log is too large to load for a listing.
_MARK = "used"
_VERSION = re.compile(r"version: (\d+(?:\.\d+)+)")


def mark_used(call: Call, root: str) -> None:
    call.repeatable(lambda: call.result(call.kazoo.ensure_path_async(f"{root}/{_MARK}")))


def used_namespaces(call: Call, root: str) -> set[str]:
    """Those beside the one at `root`, as far as this account may see them."""
    parent = root.rpartition("/")[0]

    def marked(names: list[str]) -> set[str]:
        requests = [call.kazoo.exists_async(f"{parent}/{name}/{_MARK}") for name in names]
        found = set()
        for name, request in zip(names, requests, strict=True):
            with suppress(NoAuthError):
                if call.result(request):
                    found.add(unquote(name))
        return found

    try:
        names = children(call, parent)
    except NoAuthError:
        return set()
    return call.repeatable(lambda: marked(names))


def server_name(call: Call) -> str:
    """Only the `srvr` command tells the version, and a server may have it turned off."""
    with suppress(ConnectionLoss, OSError):
        if found := _VERSION.search(call.kazoo.command(b"srvr")):
            return f"ZooKeeper {found[1]}"
    return "ZooKeeper"

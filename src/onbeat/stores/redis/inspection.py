"""What Redis says of itself, as far as it bears on losing data."""

import logging
from functools import partial

from onbeat.stores.redis.server import Server

log = logging.getLogger("onbeat")

_SETTINGS = ("maxmemory", "maxmemory-policy", "appendonly", "appendfsync", "save")


def describe(server: Server, key: bytes) -> tuple[str, dict[str, str]]:
    """The name and version of the key's primary, and its settings."""
    ask = partial(server.if_allowed, key)
    info = ask("INFO") or {}
    # Hosted servers often refuse CONFIG, and INFO tells a part of the same.
    told = {
        "maxmemory": info.get("maxmemory"),
        "maxmemory-policy": info.get("maxmemory_policy"),
        "appendonly": {0: "no", 1: "yes"}.get(info.get("aof_enabled", -1)),
    }
    for name in _SETTINGS:
        if (answer := ask("CONFIG GET", name)) is None:
            break
        told |= answer
    replicas = info.get("connected_slaves")
    if replicas or server.wait_replicas:
        told |= {"connected_slaves": replicas, "wait_replicas": server.wait_replicas}
    product = "Valkey" if "valkey_version" in info else "Redis"
    title = f"{product} {info.get(f'{product.lower()}_version', '')}".strip()
    return title, {name: str(value) for name, value in told.items() if value is not None}


class EvictionWarning:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._checked = False

    def give_once(self, key: bytes) -> None:
        if self._checked:
            return
        memory = self._server.if_allowed(key, "INFO", "memory") or {}
        self._checked = True
        if memory.get("maxmemory") and memory.get("maxmemory_policy") != "noeviction":
            log.warning(
                "%s has maxmemory-policy %s, so it may discard onbeat's data when it is full; "
                "set it to noeviction",
                self._server.url,
                memory.get("maxmemory_policy"),
            )

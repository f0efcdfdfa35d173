"""What a `zookeeper://` URL says, and which paths ZooKeeper accepts."""

import re
from dataclasses import dataclass, field

from onbeat.model.errors import ConfigError, shown
from onbeat.stores.urls import StoreUrl

# ZooKeeper checks UTF-16 units, so it takes every character beyond U+FFFF for a bad surrogate.
_REFUSED_CHARACTER = re.compile("[\0-\x1f\x7f-\x9f\ud800-\uf8ff\ufff0-\U0010ffff]")
_DEFAULTS = {"acl": "open", "max_pending": "50000", "max_history": "20000"}
_HIGHEST_LIMIT = 100_000


@dataclass(frozen=True)
class Settings:
    hosts: list[str]
    # Empty, or a path with no slash at its end.
    chroot: str
    digest: str | None = field(repr=False)
    # Whether new nodes are closed to other accounts. Curator leaves them open.
    private_nodes: bool
    # For the store. Every client holds all of its records in memory.
    max_pending: int
    max_history: int


def read_settings(url: StoreUrl) -> Settings:
    if url.variant:
        raise ConfigError(f"{url} takes no driver or variant; write zookeeper://")
    if bool(url.username) != bool(url.password):
        raise ConfigError(f"{url} needs both a user and a password, or neither")
    options = _DEFAULTS | dict(url.options)
    for name in options.keys() - _DEFAULTS.keys():
        raise ConfigError(
            f"{url} has the unknown option {shown(name)}; there are {', '.join(_DEFAULTS)}"
        )
    acl = options["acl"]
    if acl not in ("open", "creator"):
        raise ConfigError(f"acl={shown(acl)} is unknown; use open or creator")
    if acl == "creator" and not url.username:
        raise ConfigError(f"{url} has acl=creator but no account; add user:password@")
    if chroot := url.path.rstrip("/"):
        check_path(chroot, "the chroot")
    return Settings(
        hosts=[_host_and_port(*address) for address in url.addresses or [("", None)]],
        chroot=chroot,
        digest=f"{url.username}:{url.password}" if url.username else None,
        private_nodes=acl == "creator",
        max_pending=_count("max_pending", options["max_pending"]),
        max_history=_count("max_history", options["max_history"]),
    )


def check_path(path: str, what: str) -> None:
    if not path.startswith("/"):
        raise ConfigError(f"{what} {shown(path)} is not a ZooKeeper path; write it like /shedlock")
    check_relative_path(path[1:], what)


def check_relative_path(path: str, what: str) -> None:
    if refused := _REFUSED_CHARACTER.search(path):
        raise ConfigError(
            f"{what} {shown(path)} has U+{ord(refused[0]):04X}, which ZooKeeper refuses; remove it"
        )
    if {"", ".", ".."} & set(path.split("/")):
        raise ConfigError(
            f"{what} {shown(path)} has a part that is empty, . or .., which ZooKeeper refuses; "
            "choose another"
        )


def _count(name: str, text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= _HIGHEST_LIMIT:
        raise ConfigError(
            f"{name}={shown(text)} is not allowed; use a whole number from 1 to {_HIGHEST_LIMIT}"
        )
    return int(text)


def _host_and_port(host: str, port: int | None) -> str:
    return f"{f'[{host}]' if ':' in host else host or 'localhost'}:{port or 2181}"

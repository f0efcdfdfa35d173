"""What a `zookeeper://` URL says, and which paths ZooKeeper accepts."""

import re
from dataclasses import dataclass, field

from onbeat.model.errors import ConfigError, shown
from onbeat.stores.urls import StoreUrl

# ZooKeeper checks UTF-16 units, so it takes every character beyond U+FFFF for a bad surrogate.
_REFUSED_CHARACTER = re.compile("[\0-\x1f\x7f-\x9f\ud800-\uf8ff\ufff0-\U0010ffff]")


@dataclass(frozen=True)
class Settings:
    hosts: list[str]
    # Empty, or a path with no slash at its end.
    chroot: str
    digest: str | None = field(repr=False)
    # Whether new nodes are closed to other accounts. Curator leaves them open.
    private_nodes: bool


def read_settings(url: StoreUrl) -> Settings:
    if url.variant:
        raise ConfigError(f"{url} takes no driver or variant; write zookeeper://")
    if bool(url.username) != bool(url.password):
        raise ConfigError(f"{url} needs both a user and a password, or neither")
    acl = "open"
    for name, value in url.options:
        if name != "acl":
            raise ConfigError(f"{url} has the unknown option {shown(name)}; there is only acl")
        acl = value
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


def _host_and_port(host: str, port: int | None) -> str:
    return f"{f'[{host}]' if ':' in host else host or 'localhost'}:{port or 2181}"

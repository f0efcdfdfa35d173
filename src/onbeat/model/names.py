"""What names and ids may look like."""

import re
from random import Random

from onbeat.model.errors import ConfigError, shown

LONGEST_NAME = 200
_NAMESPACE = re.compile(r"[A-Za-z0-9_.:-]{1,64}")


def checked_name(name: object, option: str, longest: int = LONGEST_NAME) -> str:
    """The name of a job, group, node or lock. Stores rely on it holding no control character."""
    if not isinstance(name, str) or not name.strip():
        raise ConfigError(f"{option}={shown(name)} is not a name; give some text")
    if len(name) > longest:
        raise ConfigError(
            f"{option}={shown(name)} has {len(name)} characters; use {longest} or fewer"
        )
    if not name.isprintable():
        raise ConfigError(f"{option}={shown(name)} has a character that does not print; remove it")
    return name


def checked_namespace(namespace: object) -> str:
    if not isinstance(namespace, str) or not _NAMESPACE.fullmatch(namespace):
        raise ConfigError(
            f"namespace={shown(namespace)} is not allowed; use 1 to 64 letters, digits or _ . : -"
        )
    return namespace


def new_run_id(now: int, random: Random) -> str:
    """The time comes first, so that new ids land together in an index."""
    return f"{now:011x}{random.getrandbits(68):017x}"


def minted_at(run_id: str) -> int:
    return int(run_id[:11], 16)


def new_node_id(name: str, random: Random) -> str:
    """The name is part of the id, so that a run can name its node long after the node is gone."""
    return f"{name}/{random.getrandbits(40):010x}"


def node_name(node_id: str) -> str:
    return node_id.rpartition("/")[0]

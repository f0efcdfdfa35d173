"""Loads the scripts in `lua/` and calls them.

A store's script names its keys in its first statement, `local a, b = unpack(KEYS)`, so that every
key it touches is declared, as Redis requires. Its request is one MessagePack document.
"""

import re
from collections.abc import Sequence
from functools import cache
from hashlib import sha1
from importlib.resources import files
from typing import Any, NamedTuple

import msgspec
from redis.client import NEVER_DECODE
from redis.exceptions import NoScriptError

from onbeat.stores.protocols import StoreOptions
from onbeat.stores.redis.server import Server

_KEYS = re.compile(r"^local ([\w,\s]+?) = unpack\(KEYS\)", re.MULTILINE)
_INCLUDE = re.compile(r"^--#include (\w+)$", re.MULTILINE)


class _Script(NamedTuple):
    source: str
    sha: str
    keys: list[str]


class Scripts:
    def __init__(self, server: Server, options: StoreOptions) -> None:
        self._server = server
        self._clock = options.clock
        # The braces keep a namespace in one Cluster slot.
        self.prefix = f"onbeat:{{{options.namespace}}}:"

    def run(self, name: str, request: object, manifests: Sequence[str] = ()) -> Any:
        """The keys of `manifests` follow the script's own."""
        script = _load(name)
        keys = [self.prefix + key for key in script.keys]
        keys += [f"{self.prefix}manifest:{manifest}" for manifest in manifests]
        now = self._clock() if self._clock else ""
        arguments = (
            len(keys),
            *keys,
            msgspec.msgpack.encode(request),
            now,
            self.prefix + "signals",
        )
        with self._server.errors():
            try:
                return self._server.client.evalsha(script.sha, *arguments)
            except NoScriptError:
                return self._server.client.eval(script.source, *arguments)


def run_standalone(server: Server, name: str, keys: Sequence[bytes], *arguments: str | int) -> Any:
    """Run a script without the store's prelude. Its reply is bytes: others write these keys."""
    with server.errors():
        return server.client.execute_command(
            "EVAL", _read(name), len(keys), *keys, *arguments, **{NEVER_DECODE: True}
        )


@cache
def _load(name: str) -> _Script:
    body = _read(name)
    declared = _KEYS.search(body)
    source = _read("prelude") + _INCLUDE.sub(lambda found: _read(found[1]), body)
    sha = sha1(source.encode(), usedforsecurity=False).hexdigest()
    return _Script(source, sha, re.findall(r"\w+", declared[1]) if declared else [])


@cache
def _read(name: str) -> str:
    return (files(__package__) / "lua" / f"{name}.lua").read_text("utf-8")

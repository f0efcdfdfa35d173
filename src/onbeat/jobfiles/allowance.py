"""Which stored jobs a node runs. Whoever can write to the store gets no more than this."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import Self

from onbeat.handlers.actions import can_switch_to
from onbeat.model.actions import Action, Command, Http
from onbeat.model.errors import ConfigError, shown
from onbeat.model.options import checked_switch
from onbeat.model.references import names_in, substituted
from onbeat.policies.url_patterns import UrlPattern

# A server or a proxy would pass the call on to another site or path than the one in its URL.
_REROUTING = ("host", "forwarded", "x-forwarded-host", "x-original-url", "x-rewrite-url")


@dataclass(frozen=True)
class Allowance:
    commands: bool
    urls: tuple[UrlPattern, ...]
    # The variables that HTTP jobs may refer to. A command can read them all.
    variables: tuple[str, ...]

    @classmethod
    def checked(cls, commands: object, urls: object, variables: object) -> Self:
        allowance = cls(
            checked_switch(commands, "allow_commands"),
            tuple(map(UrlPattern.read, _listed(urls))),
            tuple(map(_variable_pattern, _listed(variables))),
        )
        if allowance.variables and not allowance.urls:
            raise ConfigError("--allow-env is for stored HTTP jobs; give --allow-http with it")
        if allowance.urls and not find_spec("httpx"):
            raise ConfigError(
                "--allow-http needs httpx; install it with: pip install 'onbeat[http]'"
            )
        return allowance

    def __bool__(self) -> bool:
        return self.commands or bool(self.urls)

    def covers(self, url: str) -> bool:
        return any(pattern.covers(url) for pattern in self.urls)

    def vet(self, action: Action) -> None:
        """A `ConfigError` says why this node must not perform it."""
        if isinstance(action, Command):
            self._vet_command(action)
        else:
            self._vet_call(action)

    def _vet_command(self, command: Command) -> None:
        if not self.commands:
            raise ConfigError("it runs a command, and this node has no --allow-commands")
        if command.user and not can_switch_to(command.user):
            raise ConfigError(f"this node cannot run a command as {shown(command.user)}")

    def _vet_call(self, call: Http) -> None:
        if not self.urls:
            raise ConfigError("it calls a URL, and this node has no --allow-http")
        for text in (call.url, *call.headers.values(), call.body or ""):
            for name in names_in(text):
                if not any(fnmatchcase(name, pattern) for pattern in self.variables):
                    raise ConfigError(f"it reads ${{{name}}}, which no --allow-env covers")
        for header in call.headers:
            if header.lower().replace("_", "-") in _REROUTING:
                raise ConfigError(f"its header {header} could lead outside --allow-http")
        if not self.covers(substituted(call.url, _value_of).strip()):
            raise ConfigError(f"no --allow-http covers {call.summary}")


def _value_of(name: str) -> str:
    if name not in os.environ:
        raise ConfigError(f"its URL reads ${{{name}}}, which is not set on this node")
    return os.environ[name]


def _listed(given: object) -> list[object]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _variable_pattern(given: object) -> str:
    if not isinstance(given, str) or not re.fullmatch(r"[A-Za-z0-9_*]+", given):
        raise ConfigError(f"{shown(given)} names no variable; write it like SHOP_TOKEN or SHOP_*")
    return given

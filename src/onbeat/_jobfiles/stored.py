"""Stored jobs: tables that are imported into the store, so that hosts need no copy of the file.

A node builds such a job from its table alone, and only if its allow list covers all that the job
does. Whoever can write to the store therefore gets no more than that list allows.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import tomli_w
from msgspec.structs import replace

from onbeat._core.actions import Action, Command, Http, expand_references, referenced_names
from onbeat._core.definitions import decode, encode
from onbeat._core.errors import ConfigError, missing_extra, short_repr
from onbeat._core.validation import checked_switch
from onbeat._declarations.registry import Declaration, DeclarationSettings, Registry
from onbeat._engine.state import LocalJobs
from onbeat._jobfiles.reading import Table
from onbeat._jobfiles.tables import stored_declaration
from onbeat._policy.deploys import StoredJob, version_of
from onbeat._runner.actions import can_switch_to
from onbeat.locks import Lock, Locks

_SOURCE = "the store"

_DEFAULT_PORTS = {"http": 80, "https": 443}
_NAME = r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*"
_HOST = rf"{_NAME}|\[[0-9a-f:.]+\]"
_FLAGS = re.ASCII | re.IGNORECASE
# Stricter than any client's parser, so that both read the same host: no user, escape or space.
_URL = re.compile(
    rf"(https?)://({_HOST})(?::(\d{{1,5}}))?(/[^?#\\\x00-\x1f]*)?(?:[?#][^\x00-\x1f]*)?", _FLAGS
)
_PATTERN = re.compile(
    rf"(https?)://(\*|\*\.{_NAME}|{_HOST})(?::(\*|\d{{1,5}}))?((?:/[\w.~:@+-]+)*)(?:/\*?)?", _FLAGS
)
# Servers differ in what they take for "..", and in how often they decode.
_PATH_TRAVERSAL = re.compile(r"[/\\]\.\.|%(?:25|2e|2f|5c)", _FLAGS)
# A server or a proxy would pass the call on to another site or path than the one in its URL.
_REROUTING_HEADERS = ("host", "forwarded", "x-forwarded-host", "x-original-url", "x-rewrite-url")


class UrlPattern(NamedTuple):
    """One value of `allow_http`, such as "https://*.internal:8443/hooks"."""

    scheme: str
    # A name, `*.` and a domain, or `*`.
    host: str
    # None matches any port.
    port: int | None
    # The pattern covers this path, and all that is below it.
    path: str

    @classmethod
    def read(cls, text: object) -> Self:
        match = _PATTERN.fullmatch(text) if isinstance(text, str) else None
        if not match or _PATH_TRAVERSAL.search(match[4]):
            raise ConfigError(
                f"{short_repr(text)} is not a URL pattern; write it like https://shop.internal, "
                "https://*.internal:8443/hooks or http://localhost:*"
            )
        scheme = match[1].lower()
        port = None if match[3] == "*" else int(match[3] or _DEFAULT_PORTS[scheme])
        return cls(scheme, match[2].lower(), port, match[4])

    def covers(self, url: str) -> bool:
        if not (match := _URL.fullmatch(url)):
            return False
        scheme, host = match[1].lower(), match[2].lower()
        return (
            scheme == self.scheme
            and self._covers_host(host)
            and self.port in (None, int(match[3] or _DEFAULT_PORTS[scheme]))
            and self._covers_path(match[4] or "")
        )

    def _covers_host(self, host: str) -> bool:
        return host.endswith(self.host[1:]) if self.host[0] == "*" else host == self.host

    def _covers_path(self, path: str) -> bool:
        below = f"{path}/".startswith(f"{self.path}/")
        return not self.path or (below and not _PATH_TRAVERSAL.search(unquote(path)))


@dataclass(frozen=True)
class AllowList:
    """What a node lets stored jobs do. It is false if the node runs none of them.

    A job's hooks must be allowed too. A URL is checked with its references filled in, and again
    before each request. Never allowed are a user or password in the URL, `..` in a limited path,
    and the headers that can send a request elsewhere, such as `Host`. If the node keeps its locks
    outside the store, a job with a `lock` needs `allow_commands`.
    """

    commands: bool
    urls: tuple[UrlPattern, ...]
    # The variables that HTTP jobs may refer to. A command can read them all.
    variables: tuple[str, ...]

    @classmethod
    def checked(cls, commands: object, urls: object, variables: object) -> Self:
        """Build it from `allow_commands`, `allow_http` and `allow_env`."""
        allow_list = cls(
            checked_switch(commands, "allow_commands"),
            tuple(map(UrlPattern.read, _as_list(urls))),
            tuple(map(_variable_pattern, _as_list(variables))),
        )
        if allow_list.variables and not allow_list.urls:
            raise ConfigError("--allow-env is for stored HTTP jobs; give --allow-http with it")
        if allow_list.urls and not find_spec("httpx"):
            raise missing_extra("--allow-http needs httpx", "http")
        return allow_list

    def __bool__(self) -> bool:
        return self.commands or bool(self.urls)

    def covers(self, url: str) -> bool:
        return any(pattern.covers(url) for pattern in self.urls)

    def check(self, action: Action) -> None:
        """Raise a `ConfigError` with the reason, if this node must not perform the action."""
        if isinstance(action, Command):
            self._check_command(action)
        else:
            self._check_call(action)

    def _check_command(self, command: Command) -> None:
        if not self.commands:
            raise ConfigError("it runs a command, and this node has no --allow-commands")
        if command.user and not can_switch_to(command.user):
            raise ConfigError(f"this node cannot run a command as {short_repr(command.user)}")

    def _check_call(self, call: Http) -> None:
        if not self.urls:
            raise ConfigError("it calls a URL, and this node has no --allow-http")
        for text in (call.url, *call.headers.values(), call.body or ""):
            for name in referenced_names(text):
                if not any(fnmatchcase(name, pattern) for pattern in self.variables):
                    raise ConfigError(f"it reads ${{{name}}}, which no --allow-env covers")
        for header in call.headers:
            if header.lower().replace("_", "-") in _REROUTING_HEADERS:
                raise ConfigError(f"its header {header} could lead outside --allow-http")
        if not self.covers(expand_references(call.url, _variable_value).strip()):
            raise ConfigError(f"no --allow-http covers {call.summary}")


@dataclass(frozen=True)
class StoredJobBuilder:
    """Declares a stored job on a node, from its table alone, if the node allows all it does."""

    allow_list: AllowList
    lease_margin: float
    new_lock: Callable[..., Lock]
    # Otherwise the right to write to the store would extend to another system's locks.
    locks_are_in_the_store: bool

    def __call__(self, name: str, table: Table) -> LocalJobs:
        job = stored_declaration(name, table, within=self.allow_list.covers)
        for action in (job.action, *job.hooks):
            self.allow_list.check(action)
        if job.lock and not (self.locks_are_in_the_store or self.allow_list.commands):
            raise ConfigError("it takes a lock outside the store, which needs --allow-commands")
        return _local_jobs(
            job, table, Registry(DeclarationSettings(lease_margin=self.lease_margin), self.new_lock)
        )


def encode_stored_job(job: Declaration, table: Table) -> str:
    """The text that is stored for a job: its table, and the definition that the table gives."""
    entry = encode(
        StoredJob(table, _local_jobs(job, table, _scratch_registry()).manifest[job.name])
    )
    if decode(entry, StoredJob).table != table:
        raise ConfigError("it has a value that JSON cannot hold, such as nan; put it in quotes")
    return entry


def clashes(jobs: Iterable[Declaration]) -> dict[str, str]:
    """The jobs that cannot be declared beside the ones before them, each with the reason."""
    return _scratch_registry().clashes(_SOURCE, jobs)


def as_toml(tables: Mapping[str, Any]) -> str:
    """Write tables, by job name, as the text of a jobs file."""
    try:
        return tomli_w.dumps({"jobs": tables})
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"a jobs file cannot hold this table: {error}") from None


def exported(tables: Mapping[str, Table]) -> str:
    """Do as `as_toml` does, but put a comment in place of any table that cannot be written."""
    parts = []
    for name, table in tables.items():
        try:
            parts.append(as_toml({name: table}))
        except ConfigError:
            parts.append(f"# The stored job {name!a} is unreadable.\n")
    return "\n".join(parts)


def _local_jobs(job: Declaration, table: Table, registry: Registry) -> LocalJobs:
    definition = replace(job.definition, stored=version_of(table))
    registry.replace(_SOURCE, [job._replace(definition=definition)])
    return registry.local_jobs()


def _scratch_registry() -> Registry:
    """A registry for checking jobs that are never run."""
    return Registry(DeclarationSettings(), Locks("memory://").lock)


def _variable_value(name: str) -> str:
    if name not in os.environ:
        raise ConfigError(f"its URL reads ${{{name}}}, which is not set on this node")
    return os.environ[name]


def _as_list(given: object) -> list[object]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _variable_pattern(given: object) -> str:
    if not isinstance(given, str) or not re.fullmatch(r"[A-Za-z0-9_*]+", given):
        raise ConfigError(
            f"{short_repr(given)} names no variable; write it like SHOP_TOKEN or SHOP_*"
        )
    return given

"""What a Redis URL says: where the servers are, and how to talk to them."""

import re
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from onbeat.model.errors import ConfigError, shown
from onbeat.stores.urls import StoreUrl

Address: TypeAlias = tuple[str, int]

_PLAIN_OPTIONS = {"client_name", "db", "password", "username", "wait_replicas"}
_SENTINEL_OPTIONS = {"sentinel_password", "sentinel_username"}
_TLS_OPTIONS = {
    "ssl_ca_certs",
    "ssl_ca_path",
    "ssl_cert_reqs",
    "ssl_certfile",
    "ssl_check_hostname",
    "ssl_keyfile",
    "ssl_password",
}
# The store depends on its own values for these.
_IGNORED = {
    "decode_responses",
    "encoding",
    "health_check_interval",
    "max_connections",
    "protocol",
    "retry_on_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "socket_timeout",
}
_SWITCHES = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


@dataclass(frozen=True)
class Settings:
    # The one server, the sentinels, or some nodes of the cluster.
    addresses: list[Address]
    # The name under which the sentinels watch the primary.
    service: str
    wait_replicas: int
    # redis-py's arguments for a connection to a server with data, and to a sentinel.
    for_data: dict[str, Any] = field(repr=False)
    for_sentinels: dict[str, Any] = field(repr=False)


def read_settings(url: StoreUrl) -> Settings:
    _check_form(url)
    service, database = "", url.path.strip("/")
    if url.variant == "sentinel":
        service, _, database = database.partition("/")
        if not service:
            raise ConfigError(f"{url} does not name the primary; end it like /mymaster/0")
    given = {"db": database or "0", "username": url.username, "password": url.password}
    options = given | _options(url)
    tls = _tls(url, options)
    if not re.fullmatch("[0-9]{1,9}", number := options["db"] or ""):
        raise ConfigError(f"{url} has no database number; end it with one, such as /0")
    if url.variant == "cluster" and int(number):
        raise ConfigError(f"{url} names database {number}, but a cluster has only 0; remove it")
    common = tls | {"client_name": options.get("client_name")}
    port = 26379 if service else 6379
    return Settings(
        addresses=[(h or "localhost", p or port) for h, p in url.addresses or [("", None)]],
        service=service,
        wait_replicas=_replicas(options.get("wait_replicas") or "0"),
        for_data=common | _account(options, "") | {"db": int(number)},
        for_sentinels=tls | _account(options, "sentinel_"),
    )


def _check_form(url: StoreUrl) -> None:
    forms = f"write {url.scheme}+sentinel:// or {url.scheme}+cluster://"
    if url.variant not in (None, "sentinel", "cluster"):
        raise ConfigError(f"{url} has the unknown variant {shown(url.variant)}; {forms}")
    if not url.variant and len(url.addresses) > 1:
        raise ConfigError(f"{url} has several hosts; give one, or {forms}")


def _options(url: StoreUrl) -> dict[str, str]:
    known = _PLAIN_OPTIONS | _TLS_OPTIONS
    if url.variant == "sentinel":
        known |= _SENTINEL_OPTIONS
    for name, _ in url.options:
        if name not in known | _IGNORED | {"ssl", "tls"}:
            names = ", ".join(sorted(known))
            raise ConfigError(f"{url} has the unknown option {shown(name)}; there are {names}")
    return dict(url.options)


def _account(options: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {name: options.get(prefix + name) for name in ("username", "password")}


def _replicas(text: str) -> int:
    if not re.fullmatch("[0-9]{1,3}", text):
        raise ConfigError(f"wait_replicas={shown(text)} is not a count; give one, such as 1")
    return int(text)


def _tls(url: StoreUrl, options: dict[str, Any]) -> dict[str, Any]:
    switches = [_switch(name, value) for name, value in url.options if name in ("ssl", "tls")]
    given = {name: options[name] for name in _TLS_OPTIONS & options.keys()}
    if url.scheme not in ("rediss", "valkeys") and not any(switches):
        if given:
            secure = f"rediss+{url.variant}" if url.variant else "rediss"
            raise ConfigError(f"{url} has {min(given)} but does not use TLS; write {secure}://")
        return {}
    # Celery's URLs say CERT_REQUIRED where redis-py's say required.
    checks = given.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    if checks not in ("none", "optional", "required"):
        raise ConfigError(f"ssl_cert_reqs={shown(checks)} is unknown; use required or none")
    check_name = _switch("ssl_check_hostname", given.get("ssl_check_hostname", "true"))
    return given | {
        "ssl_cert_reqs": checks,
        "ssl_check_hostname": check_name and checks != "none",
    }


def _switch(name: str, value: str) -> bool:
    if value.lower() not in _SWITCHES:
        raise ConfigError(f"{name}={shown(value)} is not a switch; use true or false")
    return _SWITCHES[value.lower()]

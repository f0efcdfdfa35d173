"""Connections to Redis, with deadlines, and its errors as ours."""

import importlib.metadata
import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from onbeat.model.errors import ConfigError, shown
from onbeat.stores.urls import StoreUrl

log = logging.getLogger("onbeat")

# redis-py asks this at its first connection, when a fork could cut the imports behind it short.
with suppress(importlib.metadata.PackageNotFoundError):
    importlib.metadata.version("redis")

_PLAIN_OPTIONS = {"client_name", "db", "password", "username"}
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
_SETTINGS = ("maxmemory", "maxmemory-policy", "appendonly", "appendfsync", "save")
_SWITCHES = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class Server:
    def __init__(self, url: StoreUrl, deadline: float) -> None:
        self.url = url
        self.deadline = deadline
        self._pool = redis.ConnectionPool(
            **_settings(url),
            decode_responses=True,
            protocol=2,
            socket_timeout=deadline,
            socket_connect_timeout=min(deadline, 2),
            socket_keepalive=True,
            max_connections=2**31,
            # A repeat that the engine did not ask for would hide a lost reply from it.
            retry=Retry(NoBackoff(), 0),
        )
        self.client: Any = redis.Redis(connection_pool=self._pool)
        self._checked_eviction = False
        weakref.finalize(self, self._pool.disconnect).atexit = False

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            if isinstance(error, redis.TimeoutError | redis.ReadOnlyError):
                # The idle connections lead to the same silent or demoted server.
                self.close()
            raise self.url.failure(error) from None

    def if_allowed(self, *command: str) -> Any:
        """The reply, or None if the server refuses, as it does to an account without the right."""
        with self.errors(), suppress(redis.ResponseError):
            return self.client.execute_command(*command)
        return None

    def describe(self) -> tuple[str, dict[str, str]]:
        """The server's name and version, and its settings that bear on losing data."""
        info = self.if_allowed("INFO") or {}
        # Hosted servers often refuse CONFIG, and INFO tells a part of the same.
        told = {
            "maxmemory": info.get("maxmemory"),
            "maxmemory-policy": info.get("maxmemory_policy"),
            "appendonly": {0: "no", 1: "yes"}.get(info.get("aof_enabled", -1)),
        }
        for name in _SETTINGS:
            if (answer := self.if_allowed("CONFIG GET", name)) is None:
                break
            told |= answer
        product = "Valkey" if "valkey_version" in info else "Redis"
        server = f"{product} {info.get(f'{product.lower()}_version', '')}".strip()
        return server, {name: str(value) for name, value in told.items() if value is not None}

    def warn_if_evicting(self) -> None:
        if self._checked_eviction:
            return
        memory = self.if_allowed("INFO", "memory") or {}
        self._checked_eviction = True
        if memory.get("maxmemory") and memory.get("maxmemory_policy") != "noeviction":
            log.warning(
                "%s has maxmemory-policy %s, so it may discard onbeat's data when it is full; "
                "set it to noeviction",
                self.url,
                memory.get("maxmemory_policy"),
            )

    def close(self) -> None:
        self._pool.disconnect(inuse_connections=False)


def _settings(url: StoreUrl) -> dict[str, Any]:
    if url.variant or len(url.addresses) > 1:
        raise ConfigError(f"{url}: Sentinel and Cluster are not supported; give one redis:// host")
    host, port = url.addresses[0] if url.addresses else ("", None)
    settings: dict[str, Any] = {
        "host": host or "localhost",
        "port": port or 6379,
        "db": url.path.strip("/") or "0",
        "username": url.username,
        "password": url.password,
    }
    tls = url.scheme in ("rediss", "valkeys")
    for name, value in url.options:
        if name in ("ssl", "tls"):
            tls = _switch(name, value) or tls
        elif name in _PLAIN_OPTIONS | _TLS_OPTIONS:
            settings[name] = value
        elif name not in _IGNORED:
            known = ", ".join(sorted(_PLAIN_OPTIONS | _TLS_OPTIONS))
            raise ConfigError(f"{url} has the unknown option {shown(name)}; there are {known}")
    if not settings["db"].isdecimal():
        raise ConfigError(f"{url} has no database number; end it with one, such as /0")
    settings["db"] = int(settings["db"])
    if tls:
        return _with_tls(settings)
    if given := _TLS_OPTIONS & settings.keys():
        raise ConfigError(f"{url} has {min(given)} but does not use TLS; write rediss://")
    return settings


def _with_tls(settings: dict[str, Any]) -> dict[str, Any]:
    # Celery's URLs say CERT_REQUIRED where redis-py's say required.
    checks = settings.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    if checks not in ("none", "optional", "required"):
        raise ConfigError(f"ssl_cert_reqs={shown(checks)} is unknown; use required or none")
    check_name = _switch("ssl_check_hostname", settings.get("ssl_check_hostname", "true"))
    return settings | {
        "connection_class": redis.SSLConnection,
        "ssl_cert_reqs": checks,
        "ssl_check_hostname": check_name and checks != "none",
    }


def _switch(name: str, value: str) -> bool:
    if value.lower() not in _SWITCHES:
        raise ConfigError(f"{name}={shown(value)} is not a switch; use true or false")
    return _SWITCHES[value.lower()]

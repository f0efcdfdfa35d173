from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from scripts import system_packages
from tests.support.servers.base import HOST, Server


class RedisServer(Server):
    def __init__(self, *, settings: Mapping[str, object] | None = None, **options: Any) -> None:
        """`settings` add to those of redis.conf, or replace them."""
        self._settings = dict(settings or {})
        super().__init__(**options)

    @property
    def url(self) -> str:
        address = f":{self.password}@{HOST}:{self.port}/0"
        if self.tls:
            return f"rediss://{address}?ssl_ca_certs={quote(str(self.certificate))}"
        return f"redis://{address}"

    def client(self, **options: Any) -> redis.Redis:
        return redis.Redis.from_url(self.url, **options)

    def _initialise(self) -> None:
        settings: dict[str, object] = {
            "bind": HOST,
            "port": 0 if self.tls else self.port,
            "requirepass": self.password,
            "pidfile": self._pid_file,
            "save": "",
            "appendonly": "yes",
            "appendfsync": "everysec" if self.durable else "no",
            **self._settings,
        }
        if self.tls:
            settings |= {
                "tls-port": self.port,
                "tls-cert-file": self.certificate,
                "tls-key-file": self._key,
                "tls-auth-clients": "no",
            }
        self._write("redis.conf", "".join(f'{key} "{value}"\n' for key, value in settings.items()))

    def _command(self) -> list[str | Path]:
        return [system_packages.locate("redis-server"), self.folder / "redis.conf"]

    def _answers(self) -> bool:
        try:
            with self.client(socket_timeout=10, retry=Retry(NoBackoff(), 0)) as client:
                return bool(client.ping())
        except (redis.ConnectionError, redis.TimeoutError):
            return False

from pathlib import Path
from typing import Any

from tests.support.servers.base import HOST
from tests.support.servers.group import ELECTION_SECONDS, ServerGroup, addresses_of
from tests.support.servers.redis import RedisServer
from tests.support.waiting import wait_for

SERVICE = "shop"


class Sentinel(RedisServer):
    def __init__(self, primary: RedisServer, **options: Any) -> None:
        self._primary = primary
        super().__init__(**options)

    def about_service(self, command: str, *arguments: object) -> Any:
        return self.ask("SENTINEL", command, SERVICE, *arguments)

    def is_ready(self, replicas: int) -> bool:
        """Whether it knows both other sentinels, and has heard from so many replicas."""
        rows = [dict(zip(r[::2], r[1::2], strict=True)) for r in self.about_service("replicas")]
        linked = [row for row in rows if row["master-link-status"] == "ok"]
        return len(linked) == replicas and len(self.about_service("sentinels")) == 2

    def _configuration(self) -> str:
        return super()._configuration() + (
            f"sentinel monitor {SERVICE} {HOST} {self._primary.port} 2\n"
            f"sentinel auth-pass {SERVICE} {self._primary.password}\n"
            f"sentinel failover-timeout {SERVICE} 3000\n"
        )

    def _command(self) -> list[str | Path]:
        return [*super()._command(), "--sentinel"]


class RedisSentinelGroup(ServerGroup):
    """A primary, two replicas and three sentinels, which have a password of their own."""

    def __init__(self, *, tls: bool = False) -> None:
        self._tls = tls

    @property
    def url(self) -> str:
        first, sentinel = self.servers[0], self.sentinels[0]
        place = f":{first.password}@{addresses_of(self.sentinels)}/{SERVICE}"
        url = f"+sentinel://{place}?sentinel_password={sentinel.password}"
        return f"rediss{url}&ssl_ca_certs={first.certificate}" if self._tls else f"redis{url}"

    def primary(self) -> RedisServer:
        _, port = self.sentinels[0].about_service("get-master-addr-by-name")
        return next(server for server in self.servers if server.port == int(port))

    def watch_closely(self) -> None:
        """Fail over after a second's silence. Until this call, a busy machine causes none."""
        for sentinel in self.sentinels:
            wait_for(lambda each=sentinel: each.is_ready(2), "the sentinels to meet")
            sentinel.about_service("set", "down-after-milliseconds", 1000)

    def fail_over(self) -> None:
        """As an operator would, while the primary is well."""
        wait_for(lambda: self.sentinels[0].is_ready(2), "the sentinels to meet")
        self.sentinels[0].about_service("failover")

    def wait_for_successor(self, old: RedisServer) -> RedisServer:
        wait_for(lambda: self.primary() is not old, "a failover", ELECTION_SECONDS)
        return self.primary()

    def _start(self) -> None:
        primary = self._started(RedisServer(tls=self._tls))
        self.servers = [primary, *(self._started(primary.new_replica()) for _ in range(2))]
        primary.wait_for_replicas(2)
        first = self._started(Sentinel(primary, tls=self._tls, certified_as=primary))
        alike = first.likeness()
        self.sentinels = [first, *(self._started(Sentinel(primary, **alike)) for _ in range(2))]

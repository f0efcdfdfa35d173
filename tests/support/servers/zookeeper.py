import os
import signal
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from kazoo.client import KazooClient

from scripts import system_packages
from tests.support.servers.base import HOST, Server


@contextmanager
def connect(url: str, **options: Any) -> Iterator[KazooClient]:
    client = KazooClient(url.removeprefix("zookeeper://"), **options)
    client.start()
    try:
        yield client
    finally:
        client.stop()
        client.close()


class ZookeeperServer(Server):
    """One ZooKeeper server. Anyone may connect: ZooKeeper has passwords only on nodes."""

    _stop_signal = signal.SIGTERM
    _main_class = "org.apache.zookeeper.server.ZooKeeperServerMain"

    @property
    def url(self) -> str:
        return f"zookeeper://{HOST}:{self.port}"

    def client(self, **options: Any) -> AbstractContextManager[KazooClient]:
        return connect(self.url, **options)

    def _initialise(self) -> None:
        if self.tls:
            raise ValueError("ZookeeperServer does not serve TLS")
        settings = self._configuration()
        self._write("zoo.cfg", "".join(f"{key}={value}\n" for key, value in settings.items()))

    def _configuration(self) -> dict[str, object]:
        return {
            "clientPortAddress": HOST,
            "clientPort": self.port,
            "dataDir": self.folder / "data",
            "admin.enableServer": "false",
            "4lw.commands.whitelist": "srvr,cons,mntr",
            "maxClientCnxns": 0,
            # Short ticks let a test wait for a session to expire.
            "tickTime": 100,
            "maxSessionTimeout": 40_000,
            "forceSync": "yes" if self.durable else "no",
            "preAllocSize": 1024,
        }

    def _command(self) -> list[str | Path]:
        library = system_packages.locate("zookeeper")
        logger = library.with_name("slf4j-simple.jar")
        return [
            system_packages.locate("default-jre-headless"),
            *("-Xmx256m", "-XX:+UseSerialGC", "-XX:-UsePerfData"),
            *([] if self.durable else ["-XX:TieredStopAtLevel=1"]),
            *("-Djava.net.preferIPv4Stack=true", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"),
            *("-cp", f"{library}{os.pathsep}{logger}"),
            self._main_class,
            self.folder / "zoo.cfg",
        ]

    def ask(self, command: str) -> str:
        """The answer to a four-letter command: `srvr`, `mntr`, or `cons` for the connections."""
        with socket.create_connection((HOST, self.port), timeout=1) as connection:
            connection.sendall(command.encode())
            with connection.makefile() as answer:
                return answer.read()

    def _answers(self) -> bool:
        try:
            return "Mode: standalone" in self.ask("srvr")
        except OSError:
            return False

"""Throwaway database servers on loopback, for tests and benchmarks.

To add one, subclass `Server`, name its package in scripts/system_packages.py and give it a fixture
in tests/conftest.py.
"""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import psycopg
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from scripts import system_packages
from tests.support.waiting import wait_for

HOST = "127.0.0.1"
SCRIPTS = Path(system_packages.__file__).parent
START_SECONDS = 60
STOP_SECONDS = 60


class Server(ABC):
    """A server with its own port, password and folder. `with` starts it and closes it."""

    # Accounts to try in turn when we are root, for a server that refuses to run as root.
    _unprivileged_users: tuple[str, ...] = ()

    def __init__(self, *, durable: bool = False, tls: bool = False) -> None:
        self.durable = durable
        self.tls = tls
        self.password = f"hunter2-{secrets.token_hex(8)}"
        self._account = self._choose_account()
        self._process: subprocess.Popen[bytes] | None = None
        self._initialised = False
        with ExitStack() as resources:
            self.port: int = resources.enter_context(_reserve_port()).getsockname()[1]
            self.folder = Path(tempfile.mkdtemp(prefix=f"onbeat-{type(self).__name__}-"))
            resources.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self._hand_over(self.folder)
            self.certificate = self.folder / "certificate.pem"
            self._key = self.folder / "key.pem"
            self._log_file = self.folder / "server.log"
            self._pid_file = self.folder / "server.pid"
            self._watchdog = resources.enter_context(self._start_watchdog())
            resources.callback(self._watchdog.kill)
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    @abstractmethod
    def url(self) -> str:
        """The URL with the password and, under TLS, the options that verify the certificate."""

    @property
    def pid(self) -> int:
        if self._process is None:
            raise RuntimeError(f"{type(self).__name__} is not running")
        return self._process.pid

    def start(self) -> None:
        """Return once the server answers. After `stop()` it has the same port and data."""
        if self._process is not None and self._process.poll() is None:
            return
        if not self._initialised:
            if self.tls:
                self._create_certificate()
            self._initialise()
            self._initialised = True
        process = self._process = self._spawn(self._command())
        try:
            wait_for(lambda: process.poll() is not None or self._answers(), "it", START_SECONDS)
        except AssertionError:
            self.stop()
            raise self._failure(f"did not answer within {START_SECONDS} s") from None
        if process.returncode is not None:
            raise self._failure(f"exited with status {process.returncode}")

    def stop(self) -> None:
        """Shut down cleanly, disconnecting any clients."""
        process, self._process = self._process, None
        if process is None:
            return
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)  # A test may have frozen it.
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            raise self._failure(f"did not stop within {STOP_SECONDS} s") from None

    def close(self) -> None:
        """Stop for good, and remove the data."""
        with self._resources:
            self.stop()

    def log(self) -> str:
        return self._log_file.read_text(errors="replace")

    @abstractmethod
    def _initialise(self) -> None:
        """Fill the folder before the first start."""

    @abstractmethod
    def _command(self) -> list[str | Path]:
        """Run the server in the foreground, keeping `_pid_file` until SIGINT shuts it down."""

    @abstractmethod
    def _answers(self) -> bool: ...

    def _choose_account(self) -> pwd.struct_passwd | None:
        if os.geteuid() != 0:
            return None
        accounts = {account.pw_name: account for account in pwd.getpwall()}
        return next((accounts[name] for name in self._unprivileged_users if name in accounts), None)

    def _hand_over(self, path: Path) -> None:
        if self._account:
            os.chown(path, self._account.pw_uid, self._account.pw_gid)

    def _write(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.write_text(text)
        self._hand_over(path)
        return path

    def _start_watchdog(self) -> subprocess.Popen[bytes]:
        script = SCRIPTS / "server_watchdog.py"
        return subprocess.Popen(
            [sys.executable, "-I", "-S", script, str(os.getpid()), self.folder, self._pid_file],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            process_group=0,
        )

    def _spawn(self, command: list[str | Path]) -> subprocess.Popen[bytes]:
        identity: dict[str, Any] = {}
        if account := self._account:
            identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        with self._log_file.open("ab") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                process_group=self._watchdog.pid,
                **identity,
            )

    def _run(self, command: list[str | Path]) -> None:
        if self._spawn(command).wait() != 0:
            raise self._failure(f"could not be set up by {command[0]}")

    def _create_certificate(self) -> None:
        self._run(
            [
                system_packages.locate("openssl"),
                *("req", "-x509", "-nodes", "-days", "30", "-subj", "/CN=localhost"),
                *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
                *("-addext", f"subjectAltName=IP:{HOST},DNS:localhost"),
                *("-keyout", self._key, "-out", self.certificate),
            ]
        )

    def _failure(self, what: str) -> RuntimeError:
        return RuntimeError(f"{type(self).__name__} {what}. Its log:\n{self.log()}")


class PostgresServer(Server):
    """PostgreSQL, reached as a superuser. `url` names a database like `create_database()`'s."""

    user = "onbeat"
    _unprivileged_users = ("postgres", "nobody")
    _default_database = "onbeat"
    _has_default_database = False

    @property
    def url(self) -> str:
        return self._url_of(self._default_database)

    def start(self) -> None:
        super().start()
        if not self._has_default_database:
            self._create_database(self._default_database)
            self._has_default_database = True

    def connect(self, url: str | None = None) -> psycopg.Connection[Any]:
        return psycopg.connect(url or self.url, autocommit=True, connect_timeout=10)

    def create_database(self) -> str:
        """Return the URL of a new, empty database."""
        name = f"test_{secrets.token_hex(6)}"
        self._create_database(name)
        return self._url_of(name)

    def _create_database(self, name: str) -> None:
        with self.connect(self._url_of("postgres")) as connection:
            collation = self._linguistic_collation(connection)
            connection.execute(f"CREATE DATABASE {name} TEMPLATE template0 {collation}")

    @staticmethod
    def _linguistic_collation(connection: psycopg.Connection[Any]) -> str:
        # Production databases rarely sort by bytes, so code that assumes they do should fail here.
        available = {name for (name,) in connection.execute("SELECT collname FROM pg_collation")}
        if "en-US-x-icu" in available and connection.info.server_version >= 150000:
            return "LOCALE_PROVIDER icu ICU_LOCALE 'en-US'"
        if "en_US" in available:
            return "LC_COLLATE 'en_US.UTF-8' LC_CTYPE 'en_US.UTF-8'"
        return ""

    def _url_of(self, database: str) -> str:
        url = f"postgresql://{self.user}:{self.password}@{HOST}:{self.port}/{database}"
        if self.tls:
            url += f"?sslmode=verify-full&sslrootcert={quote(str(self.certificate))}"
        return url

    def _initialise(self) -> None:
        self._run(
            [
                system_packages.locate("postgresql") / "initdb",
                *("--pgdata=data", "--encoding=UTF8", "--locale=C", "--no-sync"),
                *("--auth=scram-sha-256", f"--username={self.user}"),
                f"--pwfile={self._write('password', self.password)}",
            ]
        )
        connection_type = "hostssl" if self.tls else "host"
        self._write("data/pg_hba.conf", f"{connection_type} all all {HOST}/32 scram-sha-256\n")

    def _command(self) -> list[str | Path]:
        settings: dict[str, object] = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "external_pid_file": self._pid_file,
            "max_connections": 300,
            "fsync": self.durable,
            "full_page_writes": self.durable,
            "synchronous_commit": self.durable,
            "shared_buffers": "512MB" if self.durable else "64MB",
        }
        if self.tls:
            settings |= {"ssl": True, "ssl_cert_file": self.certificate, "ssl_key_file": self._key}
        return [
            system_packages.locate("postgresql") / "postgres",
            *("-D", "data"),
            *(f"--{name}={value}" for name, value in settings.items()),
        ]

    def _answers(self) -> bool:
        try:
            self.connect(self._url_of("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True


class RedisServer(Server):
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


def _reserve_port() -> socket.socket:
    # While this socket is bound, the kernel gives its port to nobody who asks for a free one, even
    # when the server is stopped. It never listens, so the server can bind the port too.
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((HOST, 0))
    return reservation


def faketime_environment(offset: str | None = None, *, file: Path | None = None) -> dict[str, str]:
    """Return variables that shift a child's wall clock, and leave its monotonic clock true.

    `offset` is a sign, a number and one unit: "+3m", "-90s". With `file`, the child reads the
    offset from there whenever it reads the clock; step it by renaming another file over that one,
    so that it is never seen empty. The file starts with `offset`, if one is given.

    Keep the PYTHONPATH that is returned: `time.sleep` fails in the child without it.
    """
    python_path = [str(SCRIPTS / "faketime_site"), os.environ.get("PYTHONPATH")]
    environment = {
        "LD_PRELOAD": str(system_packages.locate("libfaketime")),
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        # This workaround makes timed waits on a condition variable, the GIL's included, end early.
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        "NO_FAKE_STAT": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
    }
    if file is None:
        return environment | {"FAKETIME": offset or "+0"}
    if offset is not None or not file.exists():
        file.write_text(offset or "+0")
    return environment | {"FAKETIME_TIMESTAMP_FILE": str(file.absolute()), "FAKETIME_NO_CACHE": "1"}

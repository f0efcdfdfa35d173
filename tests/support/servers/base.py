"""What every test server has: a port, a folder, a process and a watchdog."""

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
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from scripts import system_packages
from tests.support import pids
from tests.support.servers.small_disk import SmallDisk
from tests.support.waiting import wait_for

HOST = "127.0.0.1"
SCRIPTS = Path(system_packages.__file__).parent
START_SECONDS = 60
STOP_SECONDS = 60


class Server(ABC):
    """A server with its own port, password and folder. `with` starts it and closes it."""

    # Accounts to try in turn when we are root, for a server that refuses to run as root.
    _unprivileged_users: tuple[str, ...] = ()
    _stop_signal = signal.SIGINT

    def __init__(
        self,
        *,
        durable: bool = False,
        tls: bool = False,
        environment: Mapping[str, str] | None = None,
        password: str | None = None,
        certified_as: "Server | None" = None,
        small_disk: bool = False,
    ) -> None:
        """`environment` adds variables for the server's process, such as a false clock.

        Under TLS it shares the certificate of `certified_as`. With `small_disk`, its data is on
        `self.disk`, which a test can fill.
        """
        self.environment = dict(environment or {})
        self.durable = durable
        self.tls = tls
        self.password = password or f"hunter2-{secrets.token_hex(8)}"
        self.disk: SmallDisk | None = None
        self._certified_as = certified_as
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
            if small_disk:
                (data := self.folder / "data").mkdir()
                self.disk = resources.enter_context(closing(SmallDisk(data, **self._identity())))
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
        process = self._process = self._spawn(self._command(), self.environment)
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
        process.send_signal(self._stop_signal)
        process.send_signal(signal.SIGCONT)  # A test may have frozen it.
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            raise self._failure(f"did not stop within {STOP_SECONDS} s") from None

    def kill(self) -> None:
        """As by `kill -9` of all its processes. `start()` then recovers the data."""
        process, self._process = self._process, None
        if process is None:
            return
        # Frozen first, so that it starts no child after they are listed.
        process.send_signal(signal.SIGSTOP)
        children = pids.children(process.pid)
        for child in children:
            os.kill(child, signal.SIGKILL)
        process.kill()
        process.wait()
        # PostgreSQL will not start while one of them still has its shared memory.
        wait_for(lambda: not any(map(pids.running, children)), "the server's children to end")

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
        """Run the server in the foreground, keeping `_pid_file` until `_stop_signal` ends it."""

    @abstractmethod
    def _answers(self) -> bool: ...

    def _choose_account(self) -> pwd.struct_passwd | None:
        if os.geteuid() != 0:
            return None
        accounts = {account.pw_name: account for account in pwd.getpwall()}
        return next((accounts[name] for name in self._unprivileged_users if name in accounts), None)

    def _identity(self) -> dict[str, Any]:
        if account := self._account:
            return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        return {}

    def _another_port(self) -> int:
        return self._resources.enter_context(_reserve_port()).getsockname()[1]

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
        arguments = [str(os.getpid()), self.folder, self._pid_file, self._stop_signal.name]
        return subprocess.Popen(
            [sys.executable, "-I", "-S", script, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            process_group=0,
        )

    def _spawn(
        self,
        command: list[str | Path],
        environment: Mapping[str, str],
        input_file: Path | str = os.devnull,
    ) -> subprocess.Popen[bytes]:
        if self.disk:
            command = [*self.disk.prefix(self.folder), *command]
        with self._log_file.open("ab") as log, Path(input_file).open("rb") as stdin:
            return subprocess.Popen(
                command,
                stdin=stdin,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env={**os.environ, **environment},
                process_group=self._watchdog.pid,
                **self._identity(),
            )

    def _run(self, command: list[str | Path], input_file: Path | str = os.devnull) -> None:
        if self._spawn(command, {}, input_file).wait() != 0:
            raise self._failure(f"could not be set up by {command[0]}")

    def _create_certificate(self) -> None:
        if other := self._certified_as:
            self.certificate, self._key = other.certificate, other._key
            return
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


class SqlServer(Server):
    def __init__(self, *, timezone: str | None = None, **options: Any) -> None:
        """`timezone` is the zone that a connection starts in, such as America/New_York."""
        self.timezone = timezone
        super().__init__(**options)


def _reserve_port() -> socket.socket:
    # While this socket is bound, the kernel gives its port to nobody who asks for a free one, even
    # when the server is stopped. It never listens, so the server can bind the port too.
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((HOST, 0))
    return reservation

import signal
import socket
from pathlib import Path

from scripts import system_packages
from tests.support.servers.base import HOST, Server


class Nginx(Server):
    """A reverse proxy that passes what is under `prefix` to the URL `upstream`.

    If that ends in a slash, nginx takes the prefix off.
    """

    _stop_signal = signal.SIGTERM

    def __init__(self, prefix: str, upstream: str) -> None:
        self._prefix = prefix
        self._upstream = upstream
        super().__init__()

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def _initialise(self) -> None:
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        temporary = " ".join(f"{kind}_temp_path {self.folder};" for kind in kinds)
        self._write(
            "nginx.conf",
            f"""
            daemon off; master_process off; pid {self._pid_file}; events {{}}
            http {{
                access_log off; {temporary}
                server {{
                    listen {HOST}:{self.port};
                    location {self._prefix}/ {{ proxy_pass {self._upstream}; }}
                    location / {{ return 404; }}
                }}
            }}
            """,
        )

    def _command(self) -> list[str | Path]:
        return [system_packages.locate_nginx(), "-e", "stderr", "-c", self.folder / "nginx.conf"]

    def _answers(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

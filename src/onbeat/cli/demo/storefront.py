"""The shop's web site: a server on loopback, which is all that the demo's HTTP jobs may call."""

from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import Any

# Tells the nodes' processes which port the server got.
_URL_FILE = "storefront.url"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b"The shop is open.\n"
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET  # noqa: N815

    def log_message(self, *_: Any) -> None:
        """Keep the demo's terminal clear."""


@contextmanager
def serve(folder: Path) -> Iterator[str]:
    """Answer every request with success, on a free port. Yields the site's URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        (folder / _URL_FILE).write_text(f"http://127.0.0.1:{server.server_port}")
        Thread(target=server.serve_forever, name="onbeat-demo-storefront", daemon=True).start()
        try:
            yield url_of(folder)
        finally:
            server.shutdown()


def url_of(folder: Path) -> str:
    return (folder / _URL_FILE).read_text()


def warming_job(url: str) -> dict[str, Any]:
    """Return the table of a job that calls the site."""
    return {
        "every": "1m",
        "http": {"url": f"{url}/offers"},
        "timeout": "10s",
        "group": "catalogue",
        "description": "Fetches the page of offers, to keep it cached. You can edit it.",
    }

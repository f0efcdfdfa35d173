"""HTTP jobs against a local server."""

import json
import logging
import os
import socket
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import httpx
import pytest

from onbeat import Scheduler
from onbeat.handlers.excerpts import MOST_KEPT
from onbeat.testing import Harness
from onbeat.triggers import Every
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


class Replies(BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        _, kind, *rest = self.path.partition("?")[0].split("/")
        with suppress(OSError):
            getattr(self, kind)(*map(unquote, rest))

    do_POST = do_GET  # noqa: N815

    def status(self, code, body=b"", **headers):
        self.send_response(int(code))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def redirect(self, port, code=302):
        self.status(code, Location=f"http://127.0.0.1:{port}/status/204")

    def circle(self):
        self.status(302, Location="/circle")

    def drip(self):
        self.status(200)
        while not self.server.over.wait(0.05):
            self.wfile.write(b".")

    def silence(self):
        self.server.over.wait()

    def hang_up(self):
        pass

    def large(self):
        self.status(200, b"x" * 20_000_000)

    def echo(self):
        self.status(500, f"{self.path} {self.headers.items()} ".encode("latin-1") + self.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ExitStack() as cleanup:

        def start():
            server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Replies))
            server.requests, server.over = [], threading.Event()
            server.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            cleanup.callback(server.shutdown)
            cleanup.callback(server.over.set)
            return server

        yield start


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def run_of(app, ended, server):
    def run(path, **options):
        app.http("job", server.url + path if path.startswith("/") else path, **options)
        return ended()[0]

    return run


@pytest.mark.parametrize(
    ("path", "options", "reason"),
    [
        ("/status/204", {}, None),
        ("/status/500", {}, "HTTP 500 Internal Server Error"),
        ("/status/404", {"accept": ["2xx", 404]}, None),
        ("/status/200", {"accept": 201}, "HTTP 200 OK"),
        ("/circle", {}, "HTTP 302 Found; set redirects to follow it"),
        ("/circle", {"accept": "3xx"}, None),
        ("/circle", {"redirects": True}, "it was redirected more than 10 times"),
    ],
)
def test_the_status_decides(run_of, path, options, reason):
    run = run_of(path, **options)
    assert (run.state, run.reason) == ("failed" if reason else "succeeded", reason)


def test_the_request_carries_the_context(run_of, server):
    options = {"headers": {"user-agent": "shop"}, "body": "é", "sharding_context": True}
    run = run_of("/status/204", method="post", shards=["nörth\r\n"], **options)
    (request,) = server.requests
    assert (request.command, request.body.decode()) == ("POST", "é")
    assert request.headers.get_all("User-Agent") == ["shop"]
    expected = {"Job": "job", "Run-Id": run.id, "Due": run.due.isoformat(), "Attempt": "1"}
    expected |= {"Shard": "0", "Shards": "1", "Parameter": "nörth\r\n"}
    assert {name: unquote(request.headers[f"Onbeat-{name}"]) for name in expected} == expected
    assert json.loads(request.headers["shardingContext"])["shardingParameter"] == "nörth\r\n"
    assert run.output == "HTTP 204 No Content\n"


@pytest.mark.parametrize("same_site", [True, False])
def test_a_redirect_to_another_site_goes_without_the_jobs_headers(run_of, server, serve, same_site):
    target = server if same_site else serve()
    run = run_of(f"/redirect/{target.server_port}", redirects=True, headers={"X-Key": "hunter2"})
    assert run.state == "succeeded"
    assert ("X-Key" in target.requests[-1].headers) == same_site


@pytest.mark.parametrize("same_site", [True, False])
def test_a_redirect_takes_the_body_to_no_other_site(run_of, server, serve, same_site):
    target = server if same_site else serve()
    path = f"/redirect/{target.server_port}/307"
    run = run_of(path, redirects=True, method="POST", body="hunter2")
    assert run.state == ("succeeded" if same_site else "failed")
    assert [each.body for each in target.requests] == [b"hunter2"] * 2 * same_site


@pytest.mark.parametrize("limit", ["deadline", "timeout"])
@pytest.mark.parametrize("path", ["/drip", "/silence"])
def test_a_call_that_times_out_is_retried_with_the_same_key(run_of, server, path, limit):
    run = run_of(path, retries=1, backoff=0, **{limit: "1s"})
    assert run.state == "failed"
    assert run.reason.startswith("timed out after 1s; outcome unknown")
    assert [each.headers["Idempotency-Key"] for each in server.requests] == [run.id] * 2
    assert (run.output or "").startswith("HTTP 200 OK\n.") == (path == "/drip")


def test_a_cancellation_cuts_the_call_off(app, ended, server):
    def cancel():
        wait_for(lambda: server.requests, "the request")
        app.admin.cancel(app.admin.runs()[0].id)

    app.http("job", f"{server.url}/silence")
    assert ended(meanwhile=cancel)[0].state == "cancelled"


def test_a_server_that_hangs_up_may_have_acted(run_of):
    assert "outcome unknown" in run_of("/hang_up").reason


def test_a_refused_connection_is_a_plain_failure(run_of):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        run = run_of(f"http://127.0.0.1:{reserved.getsockname()[1]}/")
    assert run.reason.startswith("could not connect: ")


def test_both_kinds_really_run_under_the_harness(server):
    app = Scheduler("memory://")
    app.http("call", f"{server.url}/status/204", Every("1h"), timeout="1s")
    app.command("greet", "echo hello", after="call")
    with Harness(app) as cluster:
        cluster.advance("1h")
        outputs = [run.output for job in ("call", "greet") for run in cluster.runs(job)]
    assert outputs == ["HTTP 204 No Content\n", "hello\n"]


def test_a_large_reply_is_cut(run_of):
    kept, gap = run_of("/large").output.rsplit("\n", 1)
    assert kept == "HTTP 200 OK\n".ljust(MOST_KEPT, "x")
    assert gap.endswith("bytes left out]")


def test_credentials_reach_the_server_and_nothing_else(
    app, run_of, server, monkeypatch, caplog, tmp_path
):
    caplog.set_level(logging.DEBUG)
    for name in "ABCD":
        monkeypatch.setenv(name, f"hunter2{name}é")
    url = server.url.replace("//", "//shop:${A}@") + "/echo?q=${B}&token=hunter2E"
    headers = {"X-Shop": "${C}", "X-Api-Key": "hunter2F"}
    run = run_of(url, method="POST", headers=headers, body="<${D}>")
    (request,) = server.requests
    assert request.path == "/echo?q=hunter2B%C3%A9&token=hunter2E"
    assert request.body.decode() == "<hunter2Dé>"
    assert "/echo?q=***&token=***" in run.output
    assert app.admin.jobs()[0].command == f"POST {server.url}/echo"
    app.stop()
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("onbeat.db*"))
    for text in (stored, caplog.text.encode()):
        assert not [name for name in "ABCDEF" if f"hunter2{name}".encode() in text]
        assert request.headers["Authorization"].split()[1].encode() not in text
    httpx.get(f"{server.url}/status/204")
    assert "/status/204" in caplog.text


@pytest.mark.parametrize(
    ("url", "headers", "reason"),
    [("${VALUE}", {}, "its URL is not"), ("/status/204", {"X-Shop": "${VALUE}"}, "not valid HTTP")],
)
def test_an_unusable_secret_is_not_quoted(run_of, monkeypatch, caplog, url, headers, reason):
    monkeypatch.setenv("VALUE", "hunter2\nhunter3")
    run = run_of(url, headers=headers)
    assert reason in run.reason
    assert "hunter" not in repr(run) + caplog.text

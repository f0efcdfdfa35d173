"""HTTP jobs against a local server."""

import json
import logging
import os
import socket
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

import httpx
import pytest

from onbeat import Scheduler
from onbeat._runner.http import proxy_for
from onbeat._runner.redaction import MOST_KEPT
from onbeat.testing import Harness
from onbeat.triggers import Every
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


class Replies(BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        # A proxy is sent the whole URL.
        _, kind, *rest = urlsplit(self.path).path.split("/")
        with suppress(OSError):
            getattr(self, kind)(*map(unquote, rest))

    do_POST = do_PUT = do_GET  # noqa: N815

    def status(self, code, body=b"", **headers):
        self.send_response(int(code))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def redirect(self, port, code=302):
        self.status(code, Location=f"http://127.0.0.1:{port}/status/204")

    def busy(self, wait):
        self.send_response_only(503)
        self.send_header("Date", "Sun, 06 Nov 1994 08:00:00 GMT")
        self.send_header("Retry-After", wait)
        self.end_headers()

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

    def echo(self, *_):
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


@pytest.mark.parametrize("method", ["POST", "PUT"])
@pytest.mark.parametrize("code", [301, 307, 308])
def test_a_redirect_keeps_the_method_and_the_body(run_of, server, code, method):
    run = run_of(f"/redirect/{server.server_port}/{code}", redirects=True, method=method, body="a")
    assert run.state == "succeeded"
    assert [(each.command, each.body) for each in server.requests] == [(method, b"a")] * 2


@pytest.mark.parametrize("redirects", [True, False])
@pytest.mark.parametrize(("accept", "state"), [("2xx", "failed"), (302, "succeeded")])
def test_a_302_turns_no_post_into_a_get(run_of, server, redirects, accept, state):
    path = f"/redirect/{server.server_port}/302"
    run = run_of(path, redirects=redirects, method="POST", body="a", accept=accept)
    assert (run.state, len(server.requests)) == (state, 1)
    assert state == "succeeded" or "give the URL that it leads to" in run.reason


def test_a_303_leads_to_the_outcome_of_a_post(run_of, server):
    run = run_of(f"/redirect/{server.server_port}/303", redirects=True, method="POST", body="a")
    assert (run.state, [each.command for each in server.requests]) == ("succeeded", ["POST", "GET"])


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("120", 120),
        ("Sun, 06 Nov 1994 08:05:00 GMT", 300),
        ("Sun Nov  6 08:05:00 1994", 300),
        ("9" * 400, 86400),
        ("1", 10),
        ("-5", 10),
        ("soon", 10),
        ("Sun, 06 Nov 1994 07:00:00 GMT", 10),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_retry_waits_for_retry_after_and_is_counted(server, header, seconds):
    app = Scheduler("memory://")
    app.http("job", f"{server.url}/busy/{quote(header)}", retries=1, backoff="10s")
    with Harness(app) as cluster:
        app.admin.run_now("job")
        cluster.advance(seconds - 1)
        assert len(server.requests) == 1
        cluster.advance(2)
        assert [(run.state, run.attempt) for run in cluster.runs("job")] == [("failed", 2)]


@pytest.mark.parametrize(
    ("exempt", "is_direct"),
    [("127.0.0.0/8", True), ("fd00::/8,[::1], 127.0.0.0/30", True), ("127.9.0.0/16,::/0", False)],
)
def test_no_proxy_takes_networks(run_of, server, serve, monkeypatch, exempt, is_direct):
    proxy = serve()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", exempt)
    assert run_of("/status/204").state == "succeeded"
    assert (len(server.requests), len(proxy.requests)) == (is_direct, not is_direct)


def test_each_redirect_has_its_own_route(run_of, server, serve, monkeypatch):
    proxy, other = serve(), serve()
    monkeypatch.setenv("ALL_PROXY", proxy.url.removeprefix("http://"))
    monkeypatch.setenv("NO_PROXY", f"127.0.0.1:{server.server_port}")
    assert run_of(f"/redirect/{other.server_port}", redirects=True).state == "succeeded"
    assert [len(each.requests) for each in (server, proxy, other)] == [1, 1, 0]


@pytest.mark.parametrize(
    ("entry", "covered", "other"),
    [
        ("shop.example", "https://a.SHOP.example", "https://myshop.example"),
        ("Shop.example", "https://shop.example:8443", "https://shop.example.test"),
        (".shop.example", "https://a.shop.example", "https://shop.example"),
        ("*.shop.example", "https://a.shop.example", "https://myshop.example"),
        ("shop.example:443", "https://shop.example", "https://shop.example:8443"),
        ("http://shop.example", "http://shop.example", "https://shop.example"),
        ("192.0.2.0/25", "https://192.0.2.127", "https://192.0.2.128"),
        ("192.0.2.0/25", "https://192.0.2.1", "https://shop.example"),
        ("2001:db8::/64", "https://[2001:db8::5]", "https://[2001:db8:1::5]"),
        ("2001:db8::1", "https://[2001:db8:0::1]", "https://[2001:db8::]:1"),
        ("[2001:db8::1]:80", "http://[2001:db8::1]", "https://[2001:db8::1]"),
    ],
)
def test_what_an_entry_of_no_proxy_covers(serve, monkeypatch, entry, covered, other):
    monkeypatch.setenv("ALL_PROXY", proxy := serve().url)
    monkeypatch.setenv("NO_PROXY", f"192.0.2.0/99,:,{entry}")
    assert [proxy_for(httpx.URL(url)) for url in (covered, other)] == [None, proxy]
    monkeypatch.setenv("NO_PROXY", "a,*")
    assert proxy_for(httpx.URL(other)) is None


def test_a_key_in_the_path_or_the_body_is_hidden_and_the_rest_is_not(app, run_of, server):
    body = '{"password": "hunter2", "rows": 154320}'
    key = "Zx81kQ0pLm3Vb7Nc5Ty9Wd2E"
    run = run_of(f"/echo/{key}?author=alice", method="POST", body=body)
    assert "/echo/***?author=alice " in run.output
    assert run.output.endswith('{"password": "***", "rows": 154320}')
    assert app.admin.jobs()[0].command == f"POST {server.url}/echo/***"


@pytest.mark.parametrize("limit", ["deadline", "timeout"])
@pytest.mark.parametrize("path", ["/drip", "/silence"])
@pytest.mark.matrix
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

"""Under a prefix in another application, and on a port of its own."""

import re
import socket

import pytest
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.routing import Mount

from onbeat import ConfigError
from onbeat.web import Console
from onbeat.web.serving import serve
from tests.web.support import API, BROWSER, TOKEN, Client, refused

pytestmark = pytest.mark.slow


def in_fastapi(console):
    host = FastAPI()
    host.mount("/ops/onbeat", console)
    return host


def in_nested_starlette(console):
    return Starlette(routes=[Mount("/{area}", routes=[Mount("/onbeat", console)])])


def behind_a_proxy_that_strips_the_prefix(console):
    async def proxied(scope, receive, send):
        path, raw = scope["path"].removeprefix("/ops/onbeat"), scope["raw_path"][11:]
        changes = {"root_path": "/ops/onbeat", "path": path, "raw_path": raw}
        await console(scope | changes, receive, send)

    return proxied


@pytest.fixture(params=[in_fastapi, in_nested_starlette, behind_a_proxy_that_strips_the_prefix])
def mounted(request, web, shop):
    web.serve(request.param(web.console(shop.app)))


def test_the_api_works_under_a_prefix(web, mounted):
    operator = web.client(TOKEN, "/ops/onbeat")
    refused(web.client(None, "/ops/onbeat").get(f"{API}/jobs"), 401)
    operator.write("stored-jobs/eu%2Fbackup", {"table": {"command": "true"}}, "PUT")
    assert operator.write("jobs/eu%2Fbackup/pause") == {"changed": True}
    assert operator.read("jobs/eu%2Fbackup")["state"] == "paused"
    assert operator.read("openapi.json")["servers"] == [{"url": "/ops/onbeat"}]
    assert "'/api/v1/nothing'" in refused(operator.get(f"{API}/nothing"), 404)
    for path in ("/healthz", "/readyz", "/metrics"):
        assert operator.get(path).status_code == 200


def test_a_browser_never_leaves_the_prefix(web, mounted):
    browser, outside = web.client(None, "/ops/onbeat"), web.client()
    login = browser.get("/job?name=report", headers=BROWSER, follow_redirects=True)
    assert (login.status_code, login.url.path) == (200, "/ops/onbeat/login")
    assert browser.log_in(TOKEN, next="/elsewhere")["next"] == "/ops/onbeat/"
    target = browser.log_in(TOKEN, next=login.url.params["next"])["next"]
    assert target == "/ops/onbeat/job?name=report"
    assert [cookie.path for cookie in browser.cookies.jar] == ["/ops/onbeat"]
    links = set(re.findall(r'(?:href|src|action)="(/[^"]*)"', browser.get("/job?name=report").text))
    assert [link for link in links if not link.startswith("/ops/onbeat/")] == []
    assert {outside.get(link).status_code for link in links if "/static/" in link} == {200}


def test_the_host_keeps_its_own_routes_and_headers(web, shop):
    host = in_fastapi(web.console(shop.app))
    host.get("/hello")(lambda: "hello")
    web.serve(host)
    response = web.client().get("/hello")
    assert (response.json(), "Content-Security-Policy" in response.headers) == ("hello", False)
    bare = web.client(TOKEN).get("/ops/onbeat", follow_redirects=True)
    assert (bare.status_code, bare.url.path) == (200, "/ops/onbeat/")


def test_two_consoles_on_one_host_keep_their_logins_apart(web, url):
    other = "another-0123456789abcdef"
    mounts = [Mount("/inner", web.console(url, token=other)), Mount("", web.console(url))]
    web.serve(Starlette(routes=mounts))
    browser = web.client()
    browser.log_in(TOKEN)
    refused(browser.get(f"/inner{API}/jobs"), 401)
    browser.post("/inner/login", json={"token": other})
    assert {browser.get(f"{root}{API}/jobs").status_code for root in ("", "/inner")} == {200}


def test_building_a_console_does_not_touch_the_store(tmp_path):
    Console(f"sqlite:///{tmp_path / 'onbeat.db'}", token=TOKEN).close()
    assert list(tmp_path.iterdir()) == []


def test_a_port_is_refused_while_it_is_served_and_free_afterwards(url):
    with serve(Console(url, token=TOKEN), "127.0.0.1", 0) as served, Client(served.url) as client:
        assert "Server" not in client.get("/healthz").headers
        with (
            pytest.raises(ConfigError, match=f"127.0.0.1:{served.port}.*choose another"),
            serve(Console(url, token=TOKEN), "127.0.0.1", served.port),
        ):
            pass
    socket.create_server(("127.0.0.1", served.port)).close()

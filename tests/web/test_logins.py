"""Tokens, sessions and the throttle, through a server."""

import logging
import os
import re
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr

import pytest

from onbeat import ConfigError
from onbeat.web import Console
from onbeat.web.tokens import MOST_FAILURES
from tests.web.support import API, METRICS_TOKEN, TOKEN, VIEWER_TOKEN, done, refused, token_file

pytestmark = pytest.mark.slow


def test_a_login_gives_a_cookie_that_scripts_cannot_read_and_that_holds_no_token(stranger):
    response = stranger.post("/login", json={"token": TOKEN})
    cookie = response.headers["Set-Cookie"]
    assert {"HttpOnly", "SameSite=lax", "Path=/", "Max-Age=43200"} == set(cookie.split("; ")[1:])
    assert TOKEN not in cookie + response.text
    assert (done(response)["role"], stranger.items("jobs")) == ("operator", [])


def test_the_cookie_is_secure_behind_a_proxy_with_tls(stranger):
    response = stranger.post(
        "/login", json={"token": TOKEN}, headers={"X-Forwarded-Proto": "https"}
    )
    assert "Secure" in response.headers["Set-Cookie"].split("; ")


def test_changes_are_recorded_under_the_name_given_at_login(web, shop, operator):
    ann, nameless = web.client(), web.client()
    ann.log_in(TOKEN, name=" Ann ")
    nameless.log_in(TOKEN)
    for client in (ann, nameless, operator):
        client.write("jobs/report/run-now")
    assert [each.by for each in shop.admin.changes()] == ["api", "console", "Ann (console)"]


def test_after_logging_out_a_copy_of_the_cookie_is_worthless(web, stranger):
    stranger.log_in(TOKEN)
    copy = web.client()
    copy.cookies = dict(stranger.cookies)
    assert copy.items("jobs") == []
    done(stranger.post("/logout"))
    assert not stranger.cookies
    refused(copy.get(f"{API}/jobs"), 401)


def test_a_logout_holds_for_other_consoles_and_ends_no_other_session(web, cluster, stranger):
    first, copy, other = web.client(), web.client(), web.client()
    for browser in (first, stranger, other):
        browser.log_in(TOKEN)
    copy.cookies = dict(first.cookies)
    for browser in (first, stranger):
        done(browser.post("/logout"))
    web.console(cluster.admin)
    refused(copy.get(f"{API}/jobs"), 401)
    assert other.items("jobs") == []


def test_a_login_outlives_a_restart_but_not_a_change_of_its_token(web, cluster, stranger):
    stranger.log_in(TOKEN)
    web.console(cluster.admin)
    assert stranger.items("jobs") == []
    web.console(cluster.admin, token="another-0123456789abcdef")
    refused(stranger.get(f"{API}/jobs"), 401)


def test_another_site_cannot_log_a_browser_in(stranger):
    as_a_form = stranger.post(
        "/login", content=f'{{"token": "{TOKEN}"}}', headers={"Content-Type": "text/plain"}
    )
    assert "JSON" in refused(as_a_form, 415)
    for site in ("cross-site", "same-site"):
        refused(
            stranger.post("/login", json={"token": TOKEN}, headers={"Sec-Fetch-Site": site}), 403
        )
    assert not stranger.cookies


def test_a_login_leads_only_to_the_consoles_own_pages(stranger):
    assert stranger.log_in(TOKEN, next="/job?name=a%2Fb")["next"] == "/job?name=a%2Fb"
    for target in ("https://x.invalid/", "//x.invalid", "/\\x.invalid", "/\t/x", "/%2e%2e/x", ""):
        assert stranger.log_in(TOKEN, next=target)["next"] == "/"


def test_a_bad_login_is_explained_without_its_token(stranger):
    for body, words in [
        ({}, "token is missing"),
        ({"token": [TOKEN]}, "token is not allowed; use text"),
        ({"token": TOKEN, "name": "a\nb"}, "does not print"),
        ({"token": TOKEN, "name": "n" * 61}, "60 or fewer"),
    ]:
        message = refused(stranger.post("/login", json=body), 400)
        assert words in message
        assert TOKEN not in message
    assert (
        stranger.head_only(
            "POST", "/login", {"Content-Type": "application/json", "Content-Length": "20000"}
        )
        == 413
    )


def test_wrong_logins_are_throttled_while_sessions_and_probes_go_on(
    web, stranger, operator, caplog
):
    earlier = web.client()
    earlier.log_in(TOKEN)
    for attempt in range(MOST_FAILURES):
        disguise = {"X-Forwarded-For": f"192.0.2.{attempt}"}
        refused(stranger.post("/login", json={"token": "a-typo"}, headers=disguise), 401)
    response = stranger.post("/login", json={"token": TOKEN})
    assert "too many wrong tokens" in refused(response, 429)
    assert 0 < int(response.headers["Retry-After"]) <= 60
    refused(operator.get(f"{API}/jobs"), 429)
    assert earlier.items("jobs") == []
    assert stranger.get("/healthz").status_code == 200
    assert "10 wrong tokens from '127.0.0.1'" in caplog.text
    assert "a-typo" not in caplog.text


def test_wrong_bearer_tokens_are_throttled_but_one_stale_token_is_not(web, operator):
    stale = web.client("last-years-token")
    for _ in range(2 * MOST_FAILURES):
        refused(stale.get("/metrics"), 401)
    assert operator.items("jobs") == []
    for attempt in range(MOST_FAILURES - 1):
        refused(web.client(f"typo-{attempt}").get("/metrics"), 401)
    refused(operator.get("/metrics"), 429)


def test_with_no_token_set_one_is_generated_and_put_in_a_private_file(web, url, capsys, caplog):
    caplog.set_level(logging.DEBUG)
    web.console(url, token=None, viewer_token=None)
    stranger = web.client()
    for _ in range(2):
        refused(stranger.get(f"{API}/jobs"), 401)
    (notice,) = capsys.readouterr().err.splitlines()
    assert not re.search(r"\w{48}", notice)
    token = token_file(notice).read_text().strip()
    assert token_file(notice).stat().st_mode & 0o777 == 0o600
    assert token not in stranger.get("/login").text
    assert web.client(token).write("pause") == {"changed": True}
    assert token not in caplog.text + "".join(capsys.readouterr())
    assert Console(url).generated_token != token


@pytest.mark.matrix
def test_the_token_file_outlives_a_forked_child_and_goes_at_exit(tmp_path):
    script = """
import os, sys
from starlette.testclient import TestClient
from onbeat.web import Console
console = Console("memory://")
TestClient(console).get("/healthz")
if not os.fork():
    sys.exit()
os.wait()
assert len(os.listdir(os.environ["TMPDIR"])) == 1
"""
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert not token_file(done.stderr).exists()


def test_a_terminal_is_shown_the_generated_token(web, url):
    web.console(url, token=None)
    screen, terminal = os.openpty()
    with os.fdopen(screen) as shown, os.fdopen(terminal, "w") as stream, redirect_stderr(stream):
        web.client().get("/healthz")
        (token,) = re.findall(r"log in with (\w{48})\n", shown.readline())
    assert web.client(token).items("jobs") == []


def test_where_no_file_can_be_written_it_asks_for_a_token(web, url, capsys, monkeypatch, tmp_path):
    web.console(url, token=None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert web.client().get("/healthz").status_code == 200
    notice = capsys.readouterr().err
    assert "set $ONBEAT_TOKEN to" in notice
    assert not re.search(r"\w{48}", notice)


def test_an_application_that_reads_the_generated_token_shows_it_itself(web, url, capsys):
    token = web.console(url, token=None).generated_token
    assert web.client(token).items("jobs") == []
    assert capsys.readouterr().err == ""


def test_the_tokens_come_from_the_environment(web, url, monkeypatch):
    monkeypatch.setenv("ONBEAT_TOKEN", f"{TOKEN}\n")
    monkeypatch.setenv("ONBEAT_VIEWER_TOKEN", VIEWER_TOKEN)
    monkeypatch.setenv("ONBEAT_METRICS_TOKEN", METRICS_TOKEN)
    console = web.console(url, token=None, viewer_token=None, metrics_token=None)
    assert console.generated_token is None
    assert web.client(METRICS_TOKEN).get("/metrics").status_code == 200
    assert web.client().log_in(TOKEN)["role"] == "operator"
    assert web.client().log_in(VIEWER_TOKEN)["role"] == "viewer"


def test_empty_variables_open_nothing(web, url, monkeypatch):
    monkeypatch.setenv("ONBEAT_TOKEN", "")
    monkeypatch.setenv("ONBEAT_VIEWER_TOKEN", "")
    assert web.console(url, token=None, viewer_token=None).generated_token
    refused(web.client().post("/login", json={"token": ""}), 401)
    refused(web.client().get(f"{API}/jobs", headers={"Authorization": "Bearer"}), 401)


def test_a_token_may_have_more_than_ascii(web, url):
    token = "schlüssel-0123456789"
    web.console(url, token=token)
    assert web.client().log_in(token)["role"] == "operator"
    done(web.client().get(f"{API}/jobs", headers={b"Authorization": f"Bearer {token}".encode()}))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"token": TOKEN, "viewer_token": TOKEN}, "give each its own"),
        ({"token": TOKEN, "metrics_token": TOKEN}, "same as the operator's"),
        ({"viewer_token": TOKEN, "metrics_token": TOKEN}, "same as the viewer's"),
        ({"token": " "}, "token is empty"),
        ({"token": f"{TOKEN}\nmore"}, "not one line"),
        ({"viewer_token": TOKEN.encode()}, "give it as text"),
        ({"hide_arguments": "no"}, "use True or False"),
        ({"namespaces": "production"}, "not a list of names"),
        ({"stalled": []}, "not a function"),
    ],
)
def test_a_bad_setting_is_refused_without_showing_a_token(options, words):
    with pytest.raises(ConfigError, match=words) as caught:
        Console("memory://", **options)
    assert TOKEN not in str(caught.value)


def test_a_short_token_gets_a_warning(caplog):
    Console("memory://", token="hunter2")
    assert "could be guessed" in caplog.text
    assert "hunter2" not in caplog.text

"""The console behind Django's login, under real WSGI and ASGI servers."""

import json
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from onbeat import Admin
from scripts import system_packages
from tests.integrations.test_django import MANAGE, database_at

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

ROOT, API = "/ops/jobs", "/ops/jobs/api/v1"
TOKEN = "operator-0123456789abcdef"
SERVERS = {
    "wsgi": "gunicorn django.core.wsgi:get_wsgi_application() -b 127.0.0.1:0 --no-control-socket",
    "asgi": "uvicorn django.core.asgi:get_asgi_application --factory --port=0",
}
SET_UP = """
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from ledger.jobs import app, write

call_command("migrate", run_syncdb=True)
call_command("makemigrations", check=True)
call_command("dumpdata", all=True)
call_command("remove_stale_contenttypes", interactive=False)
for name, codename in ("ada", "operate_console"), ("vic", "view_console"), ("nob", "view_user"):
    User.objects.create(username=name).user_permissions.add(Permission.objects.get(codename=codename))
with app:
    write.using(delay="1h").enqueue("card 4242")
"""


@pytest.fixture
def serve(launch, tmp_path):
    def start(kind, *middleware):
        url = f"sqlite:///{tmp_path}/shop.db"
        contrib = [f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")]
        settings = {
            "DATABASES": {"default": database_at(url) | {"ATOMIC_REQUESTS": True}},
            "INSTALLED_APPS": [*contrib, "onbeat.integrations.django", "ledger"],
            "MIDDLEWARE": [
                "django.contrib.sessions.middleware.SessionMiddleware",
                "django.contrib.auth.middleware.AuthenticationMiddleware",
                *middleware,
            ],
            "ROOT_URLCONF": "config.urls",
            "ALLOWED_HOSTS": ["127.0.0.1"],
        }
        variables = {
            "PROJECT_SETTINGS": json.dumps(settings),
            "DJANGO_SETTINGS_MODULE": "config.settings",
            "ONBEAT_TOKEN": TOKEN,
        }
        launch(MANAGE, "shell", "-c", SET_UP, **variables).finished()
        return launch("-m", *SERVERS[kind].split(), folder=MANAGE.parent, **variables), url

    return start


def csrf_header(client):
    return {"X-CSRF-Token": re.search(r'data-csrf="(\w+)"', client.get(f"{ROOT}/").text)[1]}


@pytest.mark.parametrize(
    ("kind", "middleware"), [("wsgi", []), ("asgi", ["django.middleware.csrf.CsrfViewMiddleware"])]
)
def test_who_may_do_what(serve, kind, middleware):
    server, url = serve(kind, *middleware)
    pause, bearer = f"{API}/jobs/write/pause", {"Authorization": f"Bearer {TOKEN}"}
    with server.client() as client, Admin(url) as admin:
        assert (
            client.get(f"{ROOT}/runs").headers["location"] == f"/accounts/login/?next={ROOT}/runs"
        )
        assert client.post(pause, headers=bearer).status_code == 401
        client.get("/as/nob")
        assert {client.get(each).status_code for each in (f"{ROOT}/", f"{API}/runs")} == {403}

        client.get("/as/vic")
        (run,) = admin.runs()
        for address in (f"{API}/runs/{run.id}", f"{ROOT}/run?id={run.id}"):
            reply = client.get(address)
            assert (reply.status_code, "4242" in reply.text) == (200, False)
        refusal = client.post(pause, headers=csrf_header(client) | bearer)
        assert (refusal.status_code, "a viewer may not" in refusal.text) == (403, True)

        viewers_token = csrf_header(client)
        client.get("/as/ada")
        assert "4242" in client.get(f"{API}/runs/{run.id}").text
        other_site = csrf_header(client) | {"Origin": "https://example.com"}
        for headers in ({}, bearer, viewers_token, other_site):
            assert client.post(pause, headers=headers).status_code == 403
        assert admin.changes() == []
        assert client.post(pause, headers=csrf_header(client), json={}).json()["changed"]
        assert [(each.by, each.action) for each in admin.changes()] == [("ada (console)", "pause")]

        assert "'a/b'" in client.get(f"{API}/jobs/a%2Fb").json()["error"]
        assert client.get(f"{API}/runs?namespace=other").status_code == 404
        assert client.get(f"{ROOT}/login?next=//example.com").headers["location"] == f"{ROOT}/"
        assert "script-src 'self'" in client.get(f"{ROOT}/").headers["content-security-policy"]


def test_in_a_browser(serve):
    server, url = serve("wsgi", "django.middleware.csrf.CsrfViewMiddleware")
    with server.client() as client, sync_playwright() as playwright, Admin(url) as admin:
        browser = playwright.chromium.launch(executable_path=system_packages.locate("chromium"))
        page = browser.new_page(base_url=str(client.base_url))
        page.goto("/as/ada")
        page.goto(f"{ROOT}/job?name=write")
        page.get_by_role("button", name="Pause").first.click()
        expect(page.get_by_role("button", name="Resume").first).to_be_visible(timeout=30_000)
        assert admin.job("write").state == "paused"
        page.context.clear_cookies()
        expect(page.locator("#stale")).to_contain_text("Your session has ended", timeout=30_000)
        browser.close()

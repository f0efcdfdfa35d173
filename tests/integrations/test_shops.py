"""The Django shop in examples/, run as its docstring says."""

import shutil
from pathlib import Path

import django
import pytest

from onbeat import Admin
from tests.support.waiting import wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(django.VERSION < (6,), reason="django.tasks needs Django 6"),
]

EXAMPLES = Path(__file__).parents[2] / "examples"
PASSWORD = "for the test alone"


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(EXAMPLES / name, tmp_path / name)


def check_the_shop(server, folder):
    with server.client() as client, Admin(f"sqlite:///{folder}/shop.db") as admin:
        wait_for(admin.nodes, "a node")
        paid = client.post("/orders").json()["id"]
        assert client.post(f"/orders/{paid}/pay").json()["status"] == "paid"
        unpaid = client.post("/orders").json()["id"]
        wait_for(lambda: client.get(f"/orders/{unpaid}").json()["status"] == "cancelled", "its end")
        assert admin.job("send_daily_report").in_words == "at 08:00 every day, Europe/Berlin"
        admin.run_now("send_daily_report")
        server.wait_for_log("paid orders: 1")
        server.wait_for_log(f"receipt for order {paid}")
        login = client.get("/jobs/jobs", follow_redirects=True)
        form = {"username": "ada", "password": PASSWORD, "next": "/jobs/jobs"}
        form["csrfmiddlewaretoken"] = client.cookies["csrftoken"]
        page = client.post(login.url, data=form, follow_redirects=True)
        assert "shop.tasks.send_receipt" in page.text


@pytest.mark.matrix
def test_the_django_shop_under_gunicorn(launch, copy_of):
    folder = copy_of("django_shop")
    launch("manage.py", "migrate", folder=folder).finished()
    user = "createsuperuser", "--noinput", "--username=ada", "--email=ada@example.com"
    launch("manage.py", *user, folder=folder, DJANGO_SUPERUSER_PASSWORD=PASSWORD).finished()
    flags = "--bind=127.0.0.1:0", "--no-control-socket", "--workers=2", "--preload"
    server = launch("-m", "gunicorn", "shop.wsgi", *flags, folder=folder, TIME_TO_PAY="3s")
    check_the_shop(server, folder)


def test_the_django_shops_own_test(launch, copy_of):
    folder = copy_of("django_shop")
    assert "Ran 3 tests" in launch("manage.py", "test", folder=folder).finished()
    assert not (folder / "shop.db").exists()

"""The guide's files make a project that does what the guide says."""

import os
import subprocess
import sys

import django
import pytest

from tests.manual.pages import blocks_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.matrix,
    pytest.mark.skipif(django.VERSION < (6,), reason="django.tasks needs Django 6"),
]

# What a project has before it follows the guide, and the tests of what the guide adds.
PROJECT = {
    "settings.py": """
SECRET_KEY = "for a test"
ROOT_URLCONF = "urls"
TIME_ZONE = "UTC"
INSTALLED_APPS = [
    "django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions", "shop"
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": "shop.db",
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
}
""",
    "shop/__init__.py": "",
    "shop/context.py": """
from contextvars import ContextVar
request_id = ContextVar("request_id")
""",
    "shop/models.py": """
from django.db import models

class Order(models.Model):
    cents = models.IntegerField()

class Payment(models.Model):
    order_id = models.IntegerField()
""",
    "shop/test_the_rest.py": """
from django.contrib.auth.models import User
from django.test import TestCase
from onbeat.integrations.django import app
from onbeat.testing import Harness
from shop.jobs import pay
from shop.models import Payment

class Tests(TestCase):
    def test_the_payment_and_the_report(self):
        with Harness(app) as cluster:
            pay.enqueue(7)
            cluster.advance("1d")
            assert [each.order_id for each in Payment.objects.all()] == [7]
            assert [run.state for run in cluster.runs("send_daily_report")] == ["succeeded"]

    def test_the_console_is_behind_the_login(self):
        assert self.client.get("/jobs/").status_code == 302
        self.client.force_login(User.objects.create_superuser("ada"))
        assert self.client.get("/jobs/").status_code == 200
""",
}


def test_the_projects_tests_pass(tmp_path):
    files = dict(PROJECT)
    for block in blocks_of("django.md"):
        name = block.partition("\n")[0].removeprefix("# ")
        files[name] = files.get(name, "") + block
    (tmp_path / "shop").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    done = subprocess.run(
        [sys.executable, "-m", "django", "test"],
        cwd=tmp_path,
        env=os.environ | {"DJANGO_SETTINGS_MODULE": "settings"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Ran 3 tests" in done.stderr
    assert "no issues" in done.stdout + done.stderr

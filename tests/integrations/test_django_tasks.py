"""The backend for `django.tasks`, in a real project."""

import json
from functools import partial

import django
import pytest

from tests.integrations.test_django import MANAGE, database_at

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(django.VERSION < (6,), reason="django.tasks needs Django 6"),
]

OPTIONS = {
    "BY_QUEUE": {"bulk": {"CONCURRENCY": 1}},
    "BY_TASK": {
        "post.tasks.flaky": {"RETRIES": 12, "BACKOFF": "1m"},
        "post.tasks.slow": {"TIMEOUT": "1m"},
    },
}
ON_A_NODE = """
import time
from post.late import forgotten
from post.tasks import anote, broken, elsewhere
from post.urls import beside_the_views

def finished(result):
    while not result.is_finished:
        time.sleep(0.02)
        result.refresh()
    return result

assert finished(anote.enqueue("async")).return_value[0] == 1
assert finished(broken.enqueue()).errors[0].exception_class is KeyError
assert finished(beside_the_views.enqueue()).return_value == "found"
moved = finished(elsewhere.using(backend="default").enqueue())
assert moved.return_value == "post.tasks.elsewhere"
forgotten.enqueue(), forgotten.enqueue()
"""


@pytest.fixture
def project(launch, tmp_path):
    def configure(options=OPTIONS, urls="post.urls"):
        backend = {"BACKEND": "onbeat.integrations.django.Backend", "OPTIONS": options}
        settings = {
            "DATABASES": {"default": database_at(f"sqlite:///{tmp_path}/shop.db")},
            "INSTALLED_APPS": ["onbeat.integrations.django", "ledger", "post"],
            "ROOT_URLCONF": urls,
            "TASKS": {
                "default": backend | {"QUEUES": ["default", "bulk", "mail"]},
                "immediate": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
            },
        }
        return partial(launch, MANAGE, PROJECT_SETTINGS=json.dumps(settings))

    return configure


def test_under_a_harness_in_a_test_case(project):
    assert "\nOK" in project()("test", "scenarios.django_tasks").finished()


@pytest.mark.matrix
def test_on_a_node_in_another_process(project):
    manage = project()
    manage("migrate", "--run-syncdb").finished()
    manage("onbeat", "run", "--processes", "1").wait_for_log("joined")
    output = manage("shell", "-c", ON_A_NODE).finished()
    assert output.count("no node can run") == 1
    assert "no node can run the task post.late.forgotten" in output


@pytest.mark.matrix
def test_views_that_do_not_import_are_a_broken_target(project):
    node = project(urls="post.absent")("onbeat", "--skip-checks", "run", "--processes", "1")
    assert "No module named 'post.absent'" in node.finished(2)


@pytest.mark.parametrize(
    ("options", "status", "remedy"),
    [({"RETRY": 1}, 1, "retries"), ({"BY_TASK": {"post.tasks.eho": {}}}, 0, "onbeat.W002")],
)
def test_a_mistake_in_the_options(project, options, status, remedy):
    assert remedy in project(options)("check").finished(status)

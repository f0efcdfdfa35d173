"""What holds for every command: statuses, messages and secrets."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import typer

from onbeat import Admin
from onbeat.cli.app import app

STORE_COMMANDS = [
    ["jobs"],
    ["runs"],
    ["nodes"],
    ["locks"],
    ["migrate"],
    ["reset-cursor", "report"],
    ["enqueue", "charge"],
    ["retry", "--job", "charge"],
    ["discard", "--job", "charge"],
    ["cancel", "abc"],
    ["pause", "--all"],
    ["resume", "report"],
    ["override", "report", "@daily"],
    ["run-now", "report"],
    ["backfill", "report", "--stop"],
    ["delete", "report"],
    ["drain", "web-1"],
    ["undrain", "web-1"],
    ["changes"],
    ["schedules", "charge"],
]


@pytest.mark.slow
def test_the_installed_command_shows_its_version():
    command = Path(sys.executable).with_name("onbeat")
    output = subprocess.check_output([command, "--version"], text=True)
    assert output == f"onbeat {version('onbeat')}\n"


def test_no_arguments_show_the_commands(onbeat):
    result = onbeat()
    assert result.status == 2
    assert "reset-cursor" in result.out


def test_help_does_not_show_the_variable(onbeat, monkeypatch):
    monkeypatch.setenv("ONBEAT_STORE", "redis://:hunter2@db")
    result = onbeat("jobs", "--help")
    assert result.status == 0
    assert "ONBEAT_STORE" in result.out
    assert "hunter2" not in result.out


@pytest.mark.parametrize(
    "arguments",
    [
        ["jobs", "postgresql://shop:hunter2@db/shop"],
        ["jobs", "--stor=redis://:hunter2@db"],
        ["jobs", "--store", "postgresql://shop:hunter2/@db/shop"],
        ["jobs", "--store", "host=db password=hunter2"],
        ["jobs", "--namespace", f"redis://:hunter2{'x' * 40}@{'db.' * 30}com"],
        ["runs", "--limit", "postgresql://db/shop?password=hunter2"],
        ["runs", "--store", "memory://", "--state", "done"],
        ["runs", "--store", "memory://", "--limit", "0"],
        ["runs", "--store", "sqlite:///typo.db", "--state", "done"],
        ["runs", "--store", "sqlite:///typo.db", "--limit", "0"],
        ["check", "redis://:hunter2@db"],
        ["run", "app.py", "--log-level", "loud"],
        ["run", "app.py", "--processes", "0"],
        ["run"],
        ["redis://:hunter2@db"],
    ],
)
def test_bad_usage_gets_one_message_without_the_password(onbeat, arguments):
    assert "hunter2" not in onbeat(*arguments).refusal()


@pytest.mark.slow
def test_an_unreachable_store_is_a_failure(onbeat, unreachable_url):
    for command in STORE_COMMANDS:
        message = onbeat(*command, "--store", unreachable_url).refusal(status=1)
        assert "127.0.0.1" in message, command
        assert "hunter2" not in message, command


# ZooKeeper lets anyone connect.
@pytest.mark.parametrize("server_url", ["postgresql", "mysql", "redis"], indirect=True)
def test_a_wrong_password_is_a_failure(onbeat, server_url):
    url = server_url.replace("hunter2", "hunter3")
    assert "hunter3" not in onbeat("jobs", "--store", url).refusal(status=1)


def test_even_a_bug_gets_one_message(onbeat, monkeypatch):
    monkeypatch.setattr(Admin, "jobs", lambda _: 1 / 0)
    message = onbeat("jobs", "--store", "memory://").refusal(status=1)
    assert "unexpected ZeroDivisionError" in message


@pytest.mark.slow
def test_a_closed_pipe_is_quiet():
    command = [sys.executable, "-m", "onbeat", "next", "* * * * *"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0


def test_help_leaves_the_wrapping_of_paragraphs_to_the_terminal():
    commands = typer.main.get_command(app).commands
    assert "--allow-http the node runs stored jobs too" in commands["run"].help
    assert "SIGTERM.\n\nSIGHUP" in commands["run"].help

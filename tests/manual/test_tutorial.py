"""docs/tutorial.md, followed with real processes and a real PostgreSQL."""

import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest

from tests.manual.pages import DOCS, blocks_of
from tests.support.waiting import wait_for
from tests.web.support import token_file

pytestmark = [pytest.mark.slow, pytest.mark.matrix]


class Terminals:
    """Runs commands in a shell, in one folder, with the variables that were exported."""

    def __init__(self, folder):
        self.folder, self.started = folder, []
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = os.environ | {"PATH": path}

    def start(self, commands):
        *exports, last = commands.splitlines()
        self.export(*exports)
        log = self.folder / f"terminal-{len(self.started)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                ["bash", "-c", f"exec {last}"],
                cwd=self.folder,
                env=self.environment,
                stdout=output,
                stderr=output,
            )
        process.shown = log.read_text
        self.started.append(process)
        return process

    def export(self, *lines):
        self.environment |= dict(re.fullmatch(r"export (\w+)=(.+)\n?", x).groups() for x in lines)

    def run(self, commands):
        process = self.start(commands)
        assert process.wait(60) == 0, process.shown()
        return process.shown()


@pytest.fixture
def terminals(tmp_path):
    terminals = Terminals(tmp_path)
    yield terminals
    for process in terminals.started:
        process.kill()
        process.wait()


def interrupt(process):
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0, process.shown()


def test_the_tutorial(terminals, tmp_path, postgres):
    url = postgres.create_database()
    page = [x.replace("postgresql://localhost/shop", url) for x in blocks_of("tutorial.md", "sh")]
    _, install, export, node, nodes, kill, runs, restart, enqueue, console, copy, move, look = page
    job, task, checkout = blocks_of("tutorial.md")
    _, second_attempt, receipt = blocks_of("tutorial.md", "text")

    # tests/test_distribution.py installs from a git URL.
    project = tomllib.loads((DOCS.parent / "pyproject.toml").read_text())["project"]
    extras = re.search(r"onbeat\[(.+)\] @ git\+", install)[1].split(",")
    assert set(extras) <= project["optional-dependencies"].keys()

    (tmp_path / "app.py").write_text(job)
    terminals.export(export)
    pair = terminals.start(node), terminals.start(node)

    def reports():
        return re.findall(
            r"report (\S+): attempt 1 in process (\d+)", "".join(x.shown() for x in pair)
        )

    wait_for(reports, "a report", 60)
    wait_for(lambda: terminals.run(nodes).count("alive") == 2, "both nodes", 60)
    earlier = set(reports())
    ((due, pid),) = wait_for(lambda: set(reports()) - earlier, "a report to begin", 60)
    (survivor,) = (each for each in pair if each.pid != int(pid))
    terminals.run(kill.replace("4242", pid))
    lines = second_attempt.replace("09:30:10", due).replace("4243", str(survivor.pid)).splitlines()
    wait_for(lambda: all(line in survivor.shown() for line in lines), "the second attempt", 60)
    assert len(dict(reports())) == len(reports())
    wait_for(lambda: re.search(r"report +succeeded +2 ", terminals.run(runs)), "the history")

    (tmp_path / "app.py").write_text(f"{job}\n\n{task}")
    (tmp_path / "checkout.py").write_text(checkout)
    interrupt(survivor)
    restarted = terminals.start(restart)
    assert terminals.run(enqueue) == receipt

    # The default port may be taken.
    server = terminals.start(f"{console.strip()} --bind 127.0.0.1:0")
    token = wait_for(lambda: token_file(server.shown()), "a token").read_text().strip()
    login = re.search(r"log in at (\S+)", server.shown())
    with httpx.Client(base_url=login[1], trust_env=False, timeout=30) as client:
        reply = client.get("/api/v1/jobs", headers={"Authorization": f"Bearer {token}"})
    assert [each["name"] for each in reply.json()["items"]] == ["report", "send_receipt"]

    interrupt(server)
    interrupt(restarted)
    terminals.run(copy)
    moved = terminals.start(move)
    wait_for(lambda: "attempt 1 in process" in moved.shown(), "a report on PostgreSQL", 60)
    listing = terminals.run(look)
    assert (listing.count("pending"), listing.count("succeeded")) == (1, 1)

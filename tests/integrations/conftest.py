import os
import re
import subprocess
import sys

import pytest

from tests.support.groups import end_group
from tests.support.waiting import wait_for
from tests.web.support import Client


class Program(subprocess.Popen):
    """A Python program in a process group of its own, with its output in one file."""

    def __init__(self, arguments, folder, log, variables):
        self._log = log
        defaults = {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        with log.open("w") as output:
            super().__init__(
                [sys.executable, *map(str, arguments)],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | defaults | variables,
                process_group=0,
            )

    def log(self):
        return self._log.read_text()

    def wait_for_log(self, text, times=1):
        wait_for(lambda: self.log().count(text) >= times, f"{text!r} in {self._log}", timeout=60)

    def client(self):
        address = re.compile(r"(?:http://|TCP address )(127\.0\.0\.1:\d+)")
        found = wait_for(lambda: address.search(self.log()), "an address")
        return Client(f"http://{found[1]}")

    def finished(self, status=0):
        """Its output."""
        assert self.wait(120) == status, self.log()
        return self.log()


@pytest.fixture
def launch(tmp_path):
    programs = []

    def start(*arguments, folder=tmp_path, **variables):
        programs.append(Program(arguments, folder, tmp_path / f"{len(programs)}.log", variables))
        return programs[-1]

    yield start
    for program in programs:
        end_group(program)


@pytest.fixture
def noted(tmp_path):
    """What handlers of one kind have noted, each with its process."""
    (ledger := tmp_path / "ledger").touch()

    def read(kind):
        lines = (line.split() for line in ledger.read_text().splitlines())
        return [(words[1], int(words[2])) for words in lines if words[0] == kind]

    return read

"""A disk that a test can really fill, without being root."""

import os
import subprocess
from pathlib import Path
from typing import Any
from unittest import SkipTest

_MEGABYTES = 192
_MOUNT = f'mount -t tmpfs -o size={_MEGABYTES}m,mode=700 small "$0" && echo mounted && exec cat'


class SmallDisk:
    """A tmpfs over `folder`, in a namespace of its own. Only commands after `prefix` see it."""

    def __init__(self, folder: Path, **identity: Any) -> None:
        """`identity` is that of the folder's owner, as `Popen` takes it."""
        self._filler = folder / "filler"
        self._identity = identity
        # It holds the namespace until its input is closed, as it is when this process dies.
        self._holder = subprocess.Popen(
            [
                *("unshare", "--user", "--map-current-user", "--keep-caps", "--mount"),
                *("sh", "-c", _MOUNT, folder),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            text=True,
            **identity,
        )
        assert self._holder.stdout
        if (answer := self._holder.stdout.readline().strip()) != "mounted":
            self.close()
            raise SkipTest(f"a full disk needs user namespaces, which are refused here: {answer}")

    def prefix(self, working_folder: Path) -> list[str]:
        return [
            *("nsenter", f"--target={self._holder.pid}", "--user", "--mount"),
            *("--preserve-credentials", "env", f"--chdir={working_folder}"),
        ]

    def fill(self) -> None:
        complaint = self._run("sh", "-c", 'cat /dev/zero >> "$0"', self._filler).stderr
        assert "No space left" in complaint, complaint

    def make_room(self) -> None:
        self._run("rm", self._filler).check_returncode()

    def close(self) -> None:
        self._holder.communicate()

    def _run(self, *command: str | Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*self.prefix(Path("/")), *command],
            capture_output=True,
            text=True,
            env=os.environ | {"LC_ALL": "C"},
            **self._identity,
        )

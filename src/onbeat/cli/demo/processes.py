"""The processes of a demo's nodes."""

import signal
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from onbeat.cli.children import Child, ending
from onbeat.model.errors import OnbeatError


class Processes:
    def __init__(self, module: str, names: Iterable[str], folder: Path, cleanup: ExitStack) -> None:
        """Start `module` once for each name. `cleanup` kills whichever are left."""
        self._folder = folder
        self._children: dict[str, Child] = {}
        self._killed: set[str] = set()
        for name in names:
            with self._log_of(name).open("wb") as log:
                child = Child(module, [str(folder), name], stderr=log)
            self._children[name] = child
            cleanup.callback(child.release)
            cleanup.callback(child.kill)

    @property
    def pids(self) -> dict[str, int]:
        return {name: child.pid for name, child in self._children.items()}

    def raise_if_one_crashed(self) -> None:
        for name, child in self._children.items():
            if (status := child.status()) and name not in self._killed:
                last_words = self._log_of(name).read_text(errors="replace").splitlines()[-1:]
                raise OnbeatError(": ".join([f"{name} {ending(status)}", *last_words]))

    def drain(self) -> None:
        for child in self._children.values():
            child.forward(signal.SIGTERM)

    def has_stopped(self) -> bool:
        return all(child.status() is not None for child in self._children.values())

    def _kill(self, name: str) -> None:
        self._killed.add(name)
        self._children[name].kill()

    def _log_of(self, name: str) -> Path:
        return self._folder / f"{name}.log"

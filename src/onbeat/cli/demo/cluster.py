"""The demo's three processes."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from onbeat.admin import Admin
from onbeat.cli.demo import node
from onbeat.cli.demo.ledger import Entry
from onbeat.cli.demo.processes import Processes

_NAMES = ("node-1", "node-2", "node-3")


class Kill(NamedTuple):
    # The start of the run that was cut short.
    run: Entry
    pid: int
    at: float


class Cluster(Processes):
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.kill: Kill | None = None
        self._admin = cleanup.enter_context(Admin(node.store_in(folder), namespace=node.NAMESPACE))
        super().__init__(node.__name__, _NAMES, folder, cleanup)

    def has_formed(self) -> bool:
        return len(self._admin.nodes()) == len(_NAMES)

    def kill_during(self, run: Entry) -> None:
        """Kill the run's node, unless this is not cleanly the middle of that one run."""
        # Work that is done but not yet recorded would rightly run again, and count as a duplicate.
        held = [each for each in self._admin.runs(state="running") if each.node == run.node]
        if len(held) == 1 and 0.25 < (time.time() - run.at) / node.WORK_SECONDS < 0.6:
            self._kill(run.node)
            self.kill = Kill(run, self.pids[run.node], time.time())

"""The application that each node runs. `Cluster.start` passes its settings as one JSON argument."""

import json
import logging
import sys
import time
from pathlib import Path

from onbeat import Cancelled, Scheduler, current_run
from tests.processes.ledger import Ledger

POLL_SECONDS = 0.02


class Handlers:
    """The kinds of job. The long ones go on until `Node.release` names their job."""

    def __init__(self, folder):
        self._folder = folder
        self._ledger = Ledger(folder)

    def quick(self):
        self._ledger.record("started", current_run())

    def cooperative(self):
        """Ends as soon as it is told to stop."""
        self._work(current_run().sleep)

    def stubborn(self):
        """Never asks whether it should stop."""
        self._work(time.sleep)

    def gated(self):
        """Goes on until `Cluster.open_gate` has passed its window."""
        run, gate = current_run(), self._folder / "gate"
        self._work(run.sleep, lambda: gate.exists() and run.due.timestamp() < int(gate.read_text()))

    def _work(self, sleep, done=None):
        run = current_run()
        done = done or (self._folder / f"{run.node}.{run.job}.released").exists
        self._ledger.record("started", run)
        try:
            while not done():
                sleep(POLL_SECONDS)
        except Cancelled:
            self._ledger.record("stopped", run)
            raise
        self._ledger.record("finished", run)


def build(settings):
    if settings["python_clock"]:
        skew_python_clock(Path(settings["python_clock"]))
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    handlers = Handlers(Path(settings["folder"]))
    app = Scheduler(**settings["scheduler"])
    for name, options in settings["jobs"].items():
        handler = getattr(handlers, options.pop("kind", "quick"))
        app.every(options.pop("every", "1s"), name=name, **options)(handler)
    return app


def skew_python_clock(offset_file):
    true_ns = time.time_ns
    time.time_ns = lambda: true_ns() + int(offset_file.read_text()) * 10**9
    time.time = lambda: time.time_ns() / 10**9


def serve(app, settings):
    if settings["held"]:
        print("ready", flush=True)
        sys.stdin.readline()
    app.run()


def main(settings):
    serve(build(settings), settings)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

"""A process that is no node. Once told to proceed, it enqueues one task and moves another."""

import json
import sys
import time
from pathlib import Path

from tests.processes.application import build
from tests.processes.queueing import Tasks

DELAY = 2


def main(settings):
    tasks = Tasks(build(settings), Path(settings["folder"]))
    print(f"ready at {time.time()}", flush=True)
    sys.stdin.readline()
    tasks.gated.using(delay=DELAY).enqueue()
    tasks.gated.using(delay="1h", key="moved").enqueue()
    assert tasks.gated.reschedule("moved", delay=DELAY)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

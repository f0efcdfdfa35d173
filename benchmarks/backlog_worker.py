"""One node of the backlog benchmark. It runs some tasks, then prints what it measured as JSON."""

import json
import sys
import time
from itertools import count
from pathlib import Path

from onbeat import Scheduler


def main(to_run: int) -> None:
    app, started, claims = Scheduler(), count(1), []

    @app.task
    def cancel_unpaid(order_id: int) -> None:
        if next(started) == to_run:
            app.stop()

    store = app._store_handle.use()
    claim = store.claim

    def timed_claim(*arguments):
        began = time.perf_counter()
        claimed = claim(*arguments)
        if claimed.runs:
            claims.append((time.perf_counter() - began, len(claimed.runs)))
        return claimed

    store.claim = timed_claim
    app.run()
    # Not getrusage, whose peak includes that of the process which started this one.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    peak_kib = int(status["VmHWM"].split()[0])
    # For each run, since a node's claims grow from a few runs to a thousand.
    seconds, runs = map(sum, zip(*claims, strict=True))
    print(json.dumps({"claim_us": seconds / runs * 1e6, "peak_mib": peak_kib / 1024}))


if __name__ == "__main__":
    main(int(sys.argv[1]))

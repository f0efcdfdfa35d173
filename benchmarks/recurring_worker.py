"""One node of the recurring benchmark. Its handlers note each call in memory."""

import json
import sys
import time
from array import array
from pathlib import Path

from onbeat import Scheduler, current_run


def main(jobs: int, handlers: str, options: dict[str, int], ledger: Path) -> None:
    app = Scheduler(**options)
    # Triples of job number, due time and start time.
    notes = array("d")

    def plain() -> None:
        run = current_run()
        notes.extend((int(run.job), run.due.timestamp(), time.time()))

    async def coroutine() -> None:
        plain()

    for number in range(jobs):
        app.cron("* * * * * *", name=str(number))(plain if handlers == "plain" else coroutine)
    app.run()
    ledger.write_bytes(notes.tobytes())


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]), Path(sys.argv[4]))

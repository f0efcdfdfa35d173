"""What handlers really did, kept in a file that the product knows nothing of."""

import json
import time
from collections import Counter
from dataclasses import astuple, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    event: str
    node: str
    job: str
    run: str
    attempt: int
    token: int
    shard: int
    # Epoch seconds. `at` is by the true clock, whatever the node's own says.
    due: float
    at: float

    @classmethod
    def of(cls, event, run, at):
        facts = run.node, run.job, run.id, run.attempt, run.token, run.shard, run.due.timestamp()
        return cls(event, *facts, at)


class Ledger:
    def __init__(self, folder):
        self._file = Path(folder) / "ledger.jsonl"
        self._file.touch()
        # The monotonic clock is the same in every process, and no test skews it.
        self._epoch = -time.monotonic() + time.time()

    def record(self, event, run):
        line = json.dumps(astuple(Entry.of(event, run, time.monotonic())))
        # One write in append mode, so that the lines of different processes never mix.
        with self._file.open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    def everything(self):
        """In the order that they were written."""
        rows = map(json.loads, self._file.read_text().split("\n")[:-1])
        return [Entry(*fields, self._epoch + monotonic) for *fields, monotonic in rows]

    def entries(self, event="started", **wanted):
        """The entries whose fields have these values."""
        return [
            entry
            for entry in self.everything()
            if entry.event == event and all(getattr(entry, k) == v for k, v in wanted.items())
        ]

    def duplicates(self, job):
        """The windows that were started more than once."""
        starts = Counter(entry.due for entry in self.entries(job=job))
        return sorted(due for due, count in starts.items() if count > 1)

    def gaps(self, job):
        """The windows of a one-second job, between its first and last, that were not started."""
        started = {round(entry.due) for entry in self.entries(job=job)}
        return sorted(set(range(min(started), max(started))) - started)

    def early(self):
        return [entry for entry in self.entries() if entry.at < entry.due]

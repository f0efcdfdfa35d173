"""The file in which the demo's handlers write what they do. The count trusts nothing else."""

from collections import Counter
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct


class Entry(Struct, frozen=True):
    event: Literal["started", "finished"]
    # The window, in whole epoch seconds.
    window: int
    attempt: int
    node: str
    at: float


class Tally(NamedTuple):
    windows: int
    duplicates: int
    gaps: int
    # Windows that the killed node left unfinished, and another node finished.
    takeovers: int


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "ledger.jsonl"
        self._path.touch()

    def add(self, entry: Entry) -> None:
        # One write in append mode, so that the lines of different processes never mix.
        with self._path.open("ab", buffering=0) as file:
            file.write(msgspec.json.encode(entry) + b"\n")

    def read(self) -> list[Entry]:
        whole_lines = self._path.read_bytes().split(b"\n")[:-1]
        return [msgspec.json.decode(line, type=Entry) for line in whole_lines]


def unfinished(entries: list[Entry]) -> list[Entry]:
    """The starts that have no finish."""
    done = {(each.window, each.attempt, each.node) for each in entries if each.event == "finished"}
    return [each for each in entries if (each.window, each.attempt, each.node) not in done]


def tally(entries: list[Entry], killed: str | None) -> Tally:
    """Every second from the first window to the last should have been run exactly once.

    Only a start that died with the killed node may be repeated without being a duplicate.
    """
    seen = [entry.window for entry in entries]
    windows = range(min(seen), max(seen) + 1) if seen else range(0)
    cut_short = Counter(entry.window for entry in unfinished(entries) if entry.node == killed)
    starts = Counter(entry.window for entry in entries if entry.event == "started") - cut_short
    finished = {entry.window for entry in entries if entry.event == "finished"}
    return Tally(
        windows=len(windows),
        duplicates=sum(count - 1 for count in starts.values()),
        gaps=sum(window not in finished for window in windows),
        takeovers=len(finished & cut_short.keys()),
    )

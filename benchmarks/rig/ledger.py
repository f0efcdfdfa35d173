"""The handlers' own record of their calls, from which every count and time comes."""

import asyncio
import mmap
import os
import time
from array import array
from bisect import bisect_left
from itertools import count
from pathlib import Path

# For each process. The files are sparse, so only what is written takes memory.
_MOST_CALLS = 2**25
_CALL_BYTES = 16


class Miscount(Exception):
    """Some run did not happen exactly once."""


class _Pen:
    """A process's own file, so that a note costs neither a lock nor a system call."""

    def __init__(self, folder: Path, pause: float) -> None:
        self.folder, self.pause = folder, pause
        self.open()
        os.register_at_fork(after_in_child=self.open)

    def open(self) -> None:
        draft = self.folder / f"{os.getpid()}.new"
        with draft.open("wb+") as file:
            file.truncate(_MOST_CALLS * _CALL_BYTES)
            self.cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        draft.rename(draft.with_suffix(".calls"))
        self.places = count(0, 2)


_pen: _Pen


def open_pen(folder: Path, pause: float) -> None:
    """From now on this process's handlers note their calls, and then wait `pause` seconds."""
    global _pen
    _pen = _Pen(folder, pause)


def note(number: int) -> None:
    place = next(_pen.places)
    _pen.cells[place] = number
    _pen.cells[place + 1] = time.time()


def plain(number: int) -> None:
    note(number)
    if _pen.pause:
        time.sleep(_pen.pause)


async def coroutine(number: int) -> None:
    note(number)
    if _pen.pause:
        await asyncio.sleep(_pen.pause)


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[Path, memoryview] = {}

    def __len__(self) -> int:
        return sum(_length(cells) for cells in self._cells())

    def read(self) -> tuple[array, array]:
        """The calls' numbers, and when each began."""
        numbers, times = array("d"), array("d")
        for cells in self._cells():
            end = 2 * _length(cells)
            numbers.frombytes(cells[0:end:2].tobytes())
            times.frombytes(cells[1:end:2].tobytes())
        return numbers, times

    def starts(self, total: int) -> array:
        """When each of the numbers below `total` began, which each must have done exactly once."""
        starts = array("d", bytes(8 * total))
        for number, at in zip(*self.read(), strict=True):
            if 0 <= number < total:
                if starts[int(number)]:
                    raise Miscount(f"run {number:.0f} happened twice")
                starts[int(number)] = at
        if missing := starts.count(0):
            raise Miscount(f"{missing:,} of {total:,} runs did not happen")
        return starts

    def _cells(self) -> list[memoryview]:
        for path in set(self.folder.glob("*.calls")) - self._files.keys():
            with path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._files[path] = memoryview(mapped).cast("d")
        return list(self._files.values())


def _length(cells: memoryview) -> int:
    return bisect_left(range(_MOST_CALLS), True, key=lambda call: not cells[2 * call + 1])

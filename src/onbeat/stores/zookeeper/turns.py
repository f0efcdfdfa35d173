"""The queue in which writers wait once they have collided, so that a slow one cannot starve.

It decides nothing: the log's head does. So a writer that overstays its turn is simply removed.
"""

import time
from contextlib import suppress
from secrets import token_hex
from threading import Event

from kazoo.exceptions import NodeExistsError, NoNodeError

from onbeat.stores.zookeeper.connection import Call
from onbeat.stores.zookeeper.log import View

_SHORTEST = 0.25
# A turn lasts this many times as long as the work took when it was last tried.
_MARGIN = 3


class Turns:
    def __init__(self, root: str, longest: float) -> None:
        self._folder = f"{root}/turns"
        self._longest = longest
        # Its place in the order, its milliseconds, and something unique.
        self._mine: str | None = None

    def may_write(self, view: View) -> bool:
        return not view.turns or view.turns[0] == self._mine

    def wait(self, call: Call, view: View, work_seconds: float) -> None:
        """Join the queue, and return at its front or once removed from it."""
        if self._mine not in view.turns:
            # One that was removed for being slow asks for longer.
            least = 2 * _seconds(self._mine) if self._mine else _SHORTEST
            seconds = min(max(work_seconds * _MARGIN, least), self._longest)
            self._mine = f"{view.zxid:016x}-{round(seconds * 1000)}-{token_hex(4)}"
            call.repeatable(lambda: self._join(call))
        call.extend()
        call.repeatable(lambda: self._reach_front(call))

    def leave(self, call: Call) -> None:
        if self._mine:
            # Nobody waits for the answer: if this is lost, the next in line removes the turn.
            call.kazoo.delete_async(f"{self._folder}/{self._mine}")
            self._mine = None

    def _join(self, call: Call) -> None:
        with suppress(NodeExistsError):
            call.result(call.kazoo.create_async(f"{self._folder}/{self._mine}", ephemeral=True))

    def _reach_front(self, call: Call) -> None:
        front, ends_at, moved = "", 0.0, Event()

        def on_change(_: object) -> None:
            moved.set()

        while True:
            turns = sorted(call.result(call.kazoo.get_children_async(self._folder)))
            if self._mine not in turns[1:]:
                return
            if turns[0] != front:
                front = turns[0]
                ends_at = time.monotonic() + _seconds(front)
            moved.clear()
            call.extend()
            with suppress(NoNodeError):
                if time.monotonic() >= ends_at:
                    call.result(call.kazoo.delete_async(f"{self._folder}/{front}"))
                    continue
                ahead = turns[turns.index(self._mine) - 1]
                call.result(call.kazoo.get_async(f"{self._folder}/{ahead}", on_change))
                moved.wait(ends_at - time.monotonic())
                call.extend()


def _seconds(turn: str) -> float:
    return int(turn.split("-")[1]) / 1000

"""Takes the book's letters to one channel. Each send has a thread that nothing waits for."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from onbeat.model.clock import Clock
from onbeat.observe.alerts import pacing
from onbeat.observe.alerts.book import Book, Front, Held
from onbeat.observe.alerts.channels import Channel
from onbeat.observe.alerts.messages import Message, message_of
from onbeat.observe.alerts.records import Cursor

log = logging.getLogger("onbeat.alerts")

# A thread cannot be ended, so a channel that hangs for good must not get ever more.
_MOST_HANGING = 3


@dataclass
class _Send:
    claim: Held[Cursor]
    # The last letter in it.
    serial: int
    failure: str | None = "the send was interrupted"
    ended: bool = False


class Courier:
    def __init__(
        self, channel: Channel, book: Book, namespace: str, clock: Clock, on_end: Callable[[], None]
    ) -> None:
        self._channel = channel
        self._book = book
        self._namespace = namespace
        self._clock = clock
        self._on_end = on_end
        # Each stays until the book has its outcome.
        self._sends: list[_Send] = []

    @property
    def has_news(self) -> bool:
        return any(send.ended for send in self._sends)

    def keep_enrolled(self, front: Front, now: int) -> bool:
        """True if the book has changed."""
        held = front.cursors.get(self._channel.id)
        others = (each.value for each in front.cursors.values())
        cursor = pacing.kept_up(held.value if held else None, others, front.turn.value.serial, now)
        if not held:
            self._book.enrol(self._channel.id, cursor)
        elif cursor != held.value:
            self._book.change(held, cursor)
        return not held or cursor != held.value

    def record(self, now: int) -> None:
        for send in [each for each in self._sends if each.ended]:
            if send.failure:
                self._book.change(send.claim, pacing.refused(send.claim.value, now))
            else:
                self._record_delivery(send, now)
            self._sends.remove(send)

    def dispatch(self, front: Front, now: int) -> None:
        held, serial = front.cursors.get(self._channel.id), front.turn.value.serial
        if not held or not pacing.may_send(held.value, serial, now):
            return
        if self.has_news or len(self._sends) >= _MOST_HANGING:
            return
        letters = self._book.letters(held.value.sent, serial)
        message = message_of(letters, serial - held.value.sent - len(letters), self._namespace)
        if claim := self._book.change(held, pacing.claimed(held.value, now)):
            if self._sends:
                log.warning("%s has not answered, so it is tried again", self._channel.name)
            send = _Send(claim, serial)
            self._clock.spawn(partial(self._deliver, send, message), "onbeat-courier")
            self._sends.append(send)

    def _record_delivery(self, send: _Send, now: int) -> None:
        """It counts even if it was so slow that the claim has passed to another."""
        held: Held[Cursor] | None = send.claim
        while held and not self._book.change(held, pacing.delivered(held.value, send.serial, now)):
            held = self._book.front().cursors.get(self._channel.id)

    def _deliver(self, send: _Send, message: Message) -> None:
        name = self._channel.name
        try:
            send.failure = self._channel.send(message)
        finally:
            send.ended = True
            self._on_end()
        if send.failure:
            log.warning("could not send to %s, and will try again: %s", name, send.failure)
        else:
            log.info("sent to %s: %s", name, message.title)

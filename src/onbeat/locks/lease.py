"""One acquisition of a lock, from the grant to the release."""

import atexit
import logging
import math
import os
import threading
import time
from dataclasses import replace
from datetime import timedelta
from typing import Self

from onbeat.locks.offloading import offloaded
from onbeat.locks.terms import Terms
from onbeat.model.durations import Duration, format_millis, to_millis
from onbeat.model.errors import StoreError
from onbeat.model.events import Emitter, LockAcquired, LockLost, LockReleased
from onbeat.stores.lock_protocol import Grant, LockProvider

log = logging.getLogger("onbeat.locks")

# Shares of `at_most`. A kept-alive lease counts as lost a margin before it can pass on.
_RENEW_AFTER = 1 / 3
_MARGIN = 1 / 10
_LONGEST_RETRY = 1.0
# Time for an exiting process to be gone, with its threads, before their locks are free.
_EXIT_ALLOWANCE = 1.0
_TAKEN = "another holder has it, or it was forced open"


class Lease:
    """A held lock. As a context manager it releases on the way out."""

    def __init__(
        self, provider: LockProvider, grant: Grant, terms: Terms, asked_at: float, events: Emitter
    ) -> None:
        self._provider = provider
        self._grant = grant
        self._terms = terms
        self._events = events
        self._pid = os.getpid()
        self._thread = threading.current_thread()
        # Each bound errs on the safe side of the request: the store acted somewhere in between.
        self._acquired_at = time.monotonic()
        self._keep_until = self._acquired_at + terms.at_least / 1000
        self._renewed_at = asked_at
        self._trusted_until = asked_at + self._trust(terms)
        self._loss: str | None = None
        self._ended = False
        self._calling = threading.RLock()
        self._marking = threading.Lock()
        self._changed = threading.Event() if terms.keep_alive else None

    def __repr__(self) -> str:
        state = "lost" if self.lost else "released" if self._ended else "held"
        return f"<lease on {self.name!r}, {state}>"

    @property
    def name(self) -> str:
        return self._grant.name

    @property
    def lost(self) -> bool:
        """Whether the lock may have passed to another holder. It asks no store, and stays true."""
        if not self._loss and not self._ended and time.monotonic() >= self._trusted_until:
            at_most = format_millis(self._terms.at_most)
            self._lose(
                f"it could not be renewed within at_most={at_most}"
                if self._terms.keep_alive
                else f"the work outlived at_most={at_most}; raise it, or set keep_alive=True"
            )
        return self._loss is not None

    def extend(self, at_most: Duration, *, at_least: Duration | None = None) -> bool:
        """Hold it for `at_most` from now. False if the lease was lost or released."""
        terms = replace(
            self._terms,
            at_most=to_millis(at_most, "at_most", at_least=1),
            at_least=0 if at_least is None else to_millis(at_least, "at_least"),
        )
        if self._given_up:
            return False
        with self._calling:
            extended = self._renew(terms)
            if extended and at_least is not None:
                self._keep_until = time.monotonic() + terms.at_least / 1000
        if self._changed:
            self._changed.set()
        return extended

    def release(self) -> bool:
        """Free the lock, but not before `at_least`. False if the lease was lost or released."""
        if self._given_up:
            return False
        with self._calling:
            if self._ended:
                return False
            was_lost = self.lost
            # Whatever the store says next, a lease that its holder is done with must run out.
            if self._changed:
                self._terms = replace(self._terms, keep_alive=False)
                self._changed.set()
            released = self._provider.release(self._grant, self._millis_to_keep())
            if not released:
                self._lose(_TAKEN)
            self._ended = True
            _unreleased.discard(self)
        if not released or was_lost:
            return False
        held_for = self._held_for()
        log.info("released lock %r after %.3f s", self.name, held_for.total_seconds())
        self._events.emit(LockReleased(name=self.name, held_for=held_for))
        return True

    async def aextend(self, at_most: Duration, *, at_least: Duration | None = None) -> bool:
        return await offloaded(lambda: self.extend(at_most, at_least=at_least))

    async def arelease(self) -> bool:
        return await offloaded(self.release)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._finish()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await offloaded(self._finish)

    @property
    def _given_up(self) -> bool:
        """A forked child has a copy of the lease, but it stays the parent's."""
        return self._ended or self._pid != os.getpid()

    @property
    def _live(self) -> bool:
        return not self._given_up and not self.lost

    def _begin(self) -> None:
        _remember(self)
        at_most = self._terms.at_most
        log.info("acquired lock %r for at most %s", self.name, format_millis(at_most))
        self._events.emit(LockAcquired(name=self.name, at_most=timedelta(milliseconds=at_most)))
        if self._changed:
            threading.Thread(
                target=self._keep_alive, args=[self._changed], name="onbeat-keep-alive", daemon=True
            ).start()

    def _finish(self) -> None:
        """Release without raising, which would hide the result of the work."""
        try:
            self.release()
        except StoreError as error:
            _unreleased.discard(self)
            log.warning("lock %r was not released, and will expire: %s", self.name, error)

    def _renew(self, terms: Terms) -> bool:
        if not self._live:
            return False
        asked_at = time.monotonic()
        trusted_until = asked_at + self._trust(terms)
        # An extension can also shorten the lease, and does so even if its reply is lost.
        self._trusted_until = min(self._trusted_until, trusted_until)
        if not self._provider.extend(self._grant, max(terms.at_most, self._millis_to_keep())):
            self._lose(_TAKEN)
            return False
        self._terms = replace(terms, keep_alive=self._terms.keep_alive)
        self._renewed_at, self._trusted_until = asked_at, trusted_until
        return self._loss is None

    def _keep_alive(self, changed: threading.Event) -> None:
        retry_at, warned = 0.0, False
        while self._terms.keep_alive and self._live:
            seconds = self._terms.at_most / 1000
            due = min(max(self._renewed_at + seconds * _RENEW_AFTER, retry_at), self._trusted_until)
            if changed.wait(max(due - time.monotonic(), 0)):
                changed.clear()
                continue
            try:
                with self._calling:
                    if self._terms.keep_alive:
                        self._renew(self._terms)
                warned = False
            except StoreError as error:
                retry_at = time.monotonic() + min(seconds * _MARGIN, _LONGEST_RETRY)
                if not warned:
                    log.warning("lock %r was not renewed; retrying: %s", self.name, error)
                warned = True

    def _lose(self, reason: str) -> None:
        with self._marking:
            if self._loss:
                return
            self._loss = reason
        log.warning("lost lock %r: %s", self.name, reason)
        self._events.emit(LockLost(name=self.name, held_for=self._held_for(), reason=reason))

    def _millis_to_keep(self) -> int:
        return max(math.ceil((self._keep_until - time.monotonic()) * 1000), 0)

    def _held_for(self) -> timedelta:
        return timedelta(seconds=time.monotonic() - self._acquired_at)

    @staticmethod
    def _trust(terms: Terms) -> float:
        return terms.at_most / 1000 * (1 - _MARGIN if terms.keep_alive else 1)


_unreleased: set[Lease] = set()
_sweep_at = 1000


def _remember(lease: Lease) -> None:
    global _sweep_at
    _unreleased.add(lease)
    # Some programs never release, and let each lease run out instead.
    if len(_unreleased) >= _sweep_at:
        now = time.monotonic()
        _unreleased.difference_update(
            [old for old in list(_unreleased) if old._trusted_until < now]
        )
        _sweep_at = max(2 * len(_unreleased), 1000)


def release_all(events: Emitter) -> None:
    """Release the leases of the one `Locks` that these events belong to."""
    for lease in list(_unreleased):
        if lease._events is events:
            lease._finish()


# Registered on import, and so run after any node has drained its handlers.
@atexit.register
def _release_at_exit() -> None:
    now = time.monotonic()
    for lease in list(_unreleased):
        if lease._trusted_until > now:
            if lease._thread.daemon and lease._thread.is_alive():
                lease._keep_until = max(lease._keep_until, time.monotonic() + _EXIT_ALLOWANCE)
            lease._finish()

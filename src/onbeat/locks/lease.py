"""One acquisition of a lock, from the grant to the release.

A lease asks no store whether it is still good. It keeps a deadline on the local clock, which each
renewal moves, and counts as lost once that has passed.

One thread watches those deadlines for holders that are too busy or too stuck to look.
"""

import atexit
import logging
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Protocol, Self

from onbeat._core.errors import ConfigError, LeaseLost, StoreError
from onbeat._core.secrets import logged_name
from onbeat._core.threads import DeadlineWatcher, Offloader
from onbeat._core.time import MINUTE, Clock, Duration, format_millis, to_millis
from onbeat._shared.emitter import Emitter
from onbeat.events import LockAcquired, LockLost, LockReleased
from onbeat.stores.lock_protocol import Grant, LockProvider
from onbeat.stores.sidecar import Renewal, relayed, route_of

log = logging.getLogger("onbeat.locks")

# Fractions of `at_most`. A renewed lease counts as lost `_MARGIN` before it can pass on.
_RENEW_AFTER = 1 / 3
_MARGIN = 1 / 10
_MAX_RETRY_PAUSE = 1.0
# Even after its first renewal is due, such a lease outlasts the longest call that a sidecar covers.
# So it starts no sidecar until then, and most such leases never do.
_LONG_LEASE = 10 * MINUTE
# Time for an exiting process to be gone, with its threads, before their locks are free.
_EXIT_DELAY = 1.0
_TAKEN = "another holder has it, or it was forced open"
_UNCONFIRMED = "a release that was not confirmed may have taken effect"
_MIN_SWEEP_SIZE = 1000

# The watcher acts when a lease is due for its first renewal, or runs out. So a lock that is
# released sooner, as most are, never costs a thread of its own. Without a thread, a loss is still
# noticed at the release.
lease_watcher = DeadlineWatcher("onbeat-lock-expiry", linger=0.05)

# The leases to release at exit, and the size at which the expired ones are next dropped.
_unreleased: set["Lease"] = set()
_sweep_at = _MIN_SWEEP_SIZE


@dataclass(frozen=True)
class LockConfig:
    """A lock's checked settings. Durations are in milliseconds."""

    at_most: int
    at_least: int = 0
    # None renews the lease only while a block holds it.
    keep_alive: bool | None = None
    wait: int = 0
    # The name as it was given, if it has fields to fill in.
    template: str | None = None

    def __post_init__(self) -> None:
        if self.at_least > self.at_most:
            raise ConfigError(
                f"at_least={format_millis(self.at_least)} is above "
                f"at_most={format_millis(self.at_most)}; lower at_least or raise at_most"
            )


class Expiring(Protocol):
    """What a test harness needs of a lease, to report its loss on time."""

    _trusted_until: float

    def _notice_loss(self) -> None: ...


class Expiry(Protocol):
    """Watches leases for their holders: `lease_watcher`, or a test harness's stand-in."""

    def add(self, lease: "Lease") -> None: ...

    def discard(self, lease: "Lease") -> None: ...


class Lease:
    """A lock that is held, from its acquisition until it is released or lost.

    `Lock.try_acquire()`, `with lock as lease` and `current_lease()` each give one. In `with lease:`
    it is renewed, unless its lock has `keep_alive=False`, and it is released at the end. Losing a
    lease does not stop the code that holds it, so long work should check `lost`.

    >>> from onbeat import Locks
    >>> lease = Locks("memory://").lock("export", at_most="1m").try_acquire()
    >>> lease.extend("5m")
    True
    >>> lease.lost
    False
    >>> lease.release()
    True
    """

    def __init__(
        self,
        provider: LockProvider,
        grant: Grant,
        config: LockConfig,
        asked_at: float,
        events: Emitter,
        offloader: Offloader,
        thread: threading.Thread,
        clock: Clock,
        expiry: Expiry,
    ) -> None:
        self._clock = clock
        self._expiry = expiry
        self._route = route_of(provider)
        self._provider = relayed(provider)
        # The sidecar's order to renew the lease, and the config that the order was given for.
        self._sidecar_renewal: Renewal | None = None
        self._sidecar_config = config
        self._grant = grant
        self._config = config
        self._kept_alive = bool(config.keep_alive)
        self._events = events
        self._offloader = offloader
        self._pid = os.getpid()
        # The holder's thread, which for a coroutine is not the one that called the store.
        self._thread = thread
        # Each bound errs on the safe side of the request: the store acted somewhere in between.
        self._acquired_at = self._clock.monotonic()
        self._keep_until = self._acquired_at + config.at_least / 1000
        self._renewed_at = asked_at
        # Until then, no other holder can have the lock.
        self._trusted_until = asked_at + self._trusted_seconds(config)
        # From the first try at a release: when that may have freed the lock, answered or not.
        self._freed_at: float | None = None
        # Why the lease was lost, if it was.
        self._loss: str | None = None
        self._loss_reported = False
        # Why it was released by someone other than its holder.
        self._revoked: str | None = None
        self._ended = False
        self._blocks = 0
        self._used_in_block = False
        self._call_mutex = threading.RLock()
        self._state_mutex = threading.RLock()
        # Wakes the thread that renews the lease, once there is one.
        self._renewer_wakeup: threading.Event | None = None
        self._retry_at: float | None = None

    def __repr__(self) -> str:
        state = "released" if self._ended else "held"
        return f"<lease on {self._logged_name!r}, {'lost' if self.lost else state}>"

    @property
    def name(self) -> str:
        """The lock's name as it is stored, with any template filled in."""
        return self._grant.name

    @property
    def lost(self) -> bool:
        """Whether the lock may have passed to another holder. Reading this asks no store.

        A lease that is renewed counts as lost a tenth of `at_most` before it can pass on. One that
        was forced open is found to be lost at its next renewal, extension or release.

        It is also true once `Locks.close()` or the exit has released the lease. After a `release()`
        that raised, it is true as soon as `at_least` has passed, because the store may have acted.
        If a second `release()` then returns True, the lock had not passed on.
        """
        self._notice_loss()
        unconfirmed = self._freed_at is not None and self._freed_at <= self._clock.monotonic()
        return bool(self._loss or self._revoked) or (unconfirmed and not self._ended)

    def extend(self, at_most: Duration, *, at_least: Duration | None = None) -> bool:
        """Hold the lock for `at_most` from now, and from each later renewal.

        Args:
            at_most: The lease's new length, which may be shorter than what is left of it.
            at_least: If given, a release within this time from now leaves the lock held until then.

        Returns:
            False if the lease was lost or released.

        Raises:
            ConfigError: A duration is wrong, or `at_least` is above `at_most`.
            StoreError: The store did not answer, and may or may not have extended the lease.
        """
        config = replace(
            self._config,
            at_most=to_millis(at_most, "at_most", at_least=1),
            at_least=0 if at_least is None else to_millis(at_least, "at_least"),
        )
        if self._is_unusable:
            return False
        with self._store_call():
            extended = self._renew(config)
            if extended and at_least is not None:
                self._keep_until = self._clock.monotonic() + config.at_least / 1000
        if self._renewer_wakeup:
            self._renewer_wakeup.set()
        return extended

    def release(self) -> bool:
        """Free the lock. If `at_least` has not passed yet, the lock frees itself when it has.

        Returns:
            False if the lease was lost or already released. A successor's lock is never touched.

        Raises:
            StoreError: The store did not answer. The lease is no longer renewed, and `release()`
                may be called again.
        """
        if self._is_unusable:
            return False
        with self._store_call():
            if self._ended:
                return False
            self._check_deadline()
            retried = self._freed_at is not None
            if not retried:
                self._freed_at = max(self._keep_until, self._clock.monotonic())
            self._expiry.discard(self)
            self._cancel_sidecar_renewal()
            # Whatever the store says next, a lease that its holder is done with must run out.
            if self._renewer_wakeup:
                self._renewer_wakeup.set()
            if not self._provider.release(self._grant, self._millis_to_keep()):
                self._mark_lost(_UNCONFIRMED if retried else _TAKEN)
            self._ended = True
            _unreleased.discard(self)
        if self._loss:
            return False
        if self._is_observed():
            held_for = self._held_for()
            log.info("released lock %r after %.3f s", self._logged_name, held_for.total_seconds())
            self._events.emit(LockReleased(**self._event_fields(), held_for=held_for))
        return True

    async def aextend(self, at_most: Duration, *, at_least: Duration | None = None) -> bool:
        """The same as `extend`, for a coroutine."""
        return await self._offloader.run(lambda: self.extend(at_most, at_least=at_least))

    async def arelease(self) -> bool:
        """The same as `release`, for a coroutine."""
        return await self._offloader.run(self.release)

    def __enter__(self) -> Self:
        self._enter_block()
        return self

    def __exit__(self, *_: object) -> None:
        self._release_quietly()

    async def __aenter__(self) -> Self:
        self._enter_block()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._offloader.run(self._release_quietly)

    @property
    def _logged_name(self) -> str:
        return logged_name(self.name, self._config.template)

    @property
    def _inherited(self) -> bool:
        """Whether this is a forked child's copy. The lease itself stays the parent's."""
        return self._pid != os.getpid()

    @property
    def _is_unusable(self) -> bool:
        return self._ended or self._inherited

    @property
    def _disowned(self) -> bool:
        """Whether its blocks no longer count as locked. If revoked they do, and so see the loss."""
        return self._inherited or (self._ended and not self._revoked)

    @property
    def _renewable(self) -> bool:
        self._check_deadline()
        return self._freed_at is None and not (self._loss or self._revoked or self._inherited)

    @property
    def _needs_sidecar(self) -> bool:
        return bool(self._route) and self._kept_alive and isinstance(self._expiry, DeadlineWatcher)

    @property
    def _renew_at(self) -> float:
        regular = self._renewed_at + self._config.at_most / 1000 * _RENEW_AFTER
        return min(max(regular, self._retry_at or regular), self._trusted_until)

    @property
    def _due_at(self) -> float:
        """When the watcher must act: to start the renewing thread, or else to report the loss."""
        return (
            self._renew_at if self._kept_alive and not self._renewer_wakeup else self._trusted_until
        )

    def _begin(self) -> None:
        """Start any renewal, and report the acquisition."""
        _track_until_released(self)
        at_most = self._config.at_most
        try:
            # First, because a listener may take longer than the lease lasts.
            if self._kept_alive:
                self._keep_alive()
            if self._is_observed():
                log.info(
                    "acquired lock %r for at most %s", self._logged_name, format_millis(at_most)
                )
                self._events.emit(
                    LockAcquired(**self._event_fields(), at_most=timedelta(milliseconds=at_most))
                )
        except BaseException:
            # Nobody gets this lease, so it would be renewed for ever.
            self._abandon()
            raise

    def _count_blocks(self, change: int) -> int:
        """Count a block as entered or left, and return how many are now inside the lease."""
        if self._inherited:
            return 0
        with self._state_mutex:
            self._blocks += change
            return self._blocks

    def _enter_block(self) -> None:
        """Renew or watch the lease from now on. Outside a block, it may be meant to run out."""
        self._used_in_block = True
        if self._kept_alive or not self._renewable:
            return
        if self._config.keep_alive is None:
            self._keep_alive()
        else:
            self._expiry.add(self)

    def _abandon(self) -> None:
        """Release the lease at once. No work began, so `at_least` has nothing to protect."""
        self._keep_until = 0
        self._release_quietly()

    def _revoke(self, reason: str) -> None:
        """Release it in its holder's place. That is reported as a loss if the work may go on."""
        if self._inherited:
            return
        if self._freed_at is None:
            self._check_deadline()
            self._revoked = reason
            elsewhere = self._thread is not threading.current_thread() and self._thread.is_alive()
            if self._used_in_block or elsewhere:
                self._mark_lost(reason)
            self._notice_loss()
        self._release_quietly()

    def _release_quietly(self) -> None:
        """Release without raising, which would hide the result of the work."""
        try:
            self.release()
        except StoreError as error:
            _unreleased.discard(self)
            log.warning("lock %r was not released, and will expire: %s", self._logged_name, error)

    @contextmanager
    def _store_call(self) -> Iterator[None]:
        """Allow one store call at a time. Listeners run afterwards, as they may use the lease."""
        try:
            with self._call_mutex:
                yield
        finally:
            self._notice_loss()

    def _renew(self, config: LockConfig) -> bool:
        if not self._renewable:
            return False
        asked_at = self._clock.monotonic()
        trusted_until = asked_at + self._trusted_seconds(config)
        sidecar_is_current = (
            self._sidecar_renewal and config.at_most == self._sidecar_config.at_most
        )
        if self._needs_sidecar and not sidecar_is_current:
            self._start_sidecar_renewal(config, due=asked_at)
        # An extension can also shorten the lease, and does so even if its reply is lost.
        self._trust_until(min(self._trusted_until, trusted_until))
        if not self._provider.extend(self._grant, max(config.at_most, self._millis_to_keep())):
            self._mark_lost(_TAKEN)
            return False
        self._config = config
        self._renewed_at = asked_at
        if self._sidecar_renewal:
            with self._state_mutex:
                self._sidecar_renewal.postpone(self._renew_at)
        self._trust_until(trusted_until)
        return self._loss is None

    def _trust_until(self, deadline: float) -> None:
        self._trusted_until = deadline
        if self._used_in_block or self._kept_alive:
            self._expiry.add(self)

    def _keep_alive(self) -> None:
        self._kept_alive = True
        self._expiry.add(self)
        # A test harness's watcher only notices losses, and starts no renewal.
        if not isinstance(self._expiry, DeadlineWatcher):
            self._start_renewing()
        elif self._needs_sidecar and self._config.at_most < _LONG_LEASE:
            self._start_sidecar_renewal(self._config, due=self._renew_at)

    def _start_sidecar_renewal(self, config: LockConfig, due: float) -> None:
        """Have the sidecar renew it whenever this process's threads cannot get the GIL."""
        with self._state_mutex:
            self._count_sidecar_renewals()
            if self._route and self._freed_at is None and not self._loss:
                self._sidecar_renewal = self._sidecar_renewal or Renewal()
                self._sidecar_config = config
                at_most = max(config.at_most, self._millis_to_keep())
                period = config.at_most / 1000 * _RENEW_AFTER
                self._route.keep_lock(self._sidecar_renewal, self._grant, at_most, due, period)

    def _cancel_sidecar_renewal(self) -> None:
        if self._sidecar_renewal and not self._inherited:
            with self._state_mutex:
                self._sidecar_renewal.cancel()

    def _count_sidecar_renewals(self) -> None:
        """Move the deadline on by the renewals that the sidecar has made."""
        if self._sidecar_renewal and not self._inherited:
            with self._state_mutex:
                until = self._sidecar_renewal.renewed_at() + self._trusted_seconds(
                    self._sidecar_config
                )
                self._trusted_until = max(self._trusted_until, until)

    def _attend(self) -> None:
        """Start renewing the lease, or report its loss. The watcher calls this at `_due_at`.

        Both happen on another thread, or a slow store or listener would hold up other leases.
        """
        renew = self._kept_alive and self._renewable
        try:
            if not renew:
                self._clock.spawn(self._notice_loss, "onbeat-lock-loss")
            elif not self._renewer_wakeup:
                self._start_renewing()
        except RuntimeError:
            # No thread may start, as when the interpreter is exiting while handlers drain.
            self._renewer_wakeup = None
            if renew:
                self._try_to_renew()
            self._notice_loss()
        if self._renewable:
            self._expiry.add(self)
            # A release may have come just before it was added.
            if self._freed_at is not None:
                self._expiry.discard(self)

    def _start_renewing(self) -> None:
        wakeup = self._renewer_wakeup = threading.Event()
        self._clock.spawn(lambda: self._renew_until_released(wakeup), "onbeat-keep-alive")

    def _renew_until_released(self, wakeup: threading.Event) -> None:
        while self._renewable:
            self._clock.wait(wakeup, max(self._renew_at - self._clock.monotonic(), 0))
            if wakeup.is_set():
                wakeup.clear()
            else:
                self._try_to_renew()
        self._notice_loss()

    def _try_to_renew(self) -> None:
        try:
            with self._store_call():
                self._renew(self._config)
            self._retry_at = None
        except StoreError as error:
            if self._retry_at is None:
                log.warning("lock %r was not renewed; retrying: %s", self._logged_name, error)
            pause = min(self._config.at_most / 1000 * _MARGIN, _MAX_RETRY_PAUSE)
            self._retry_at = self._clock.monotonic() + pause

    def _check_deadline(self) -> None:
        now = self._clock.monotonic()
        if now >= self._trusted_until:
            self._count_sidecar_renewals()
        if not self._loss and self._freed_at is None and now >= self._trusted_until:
            at_most = format_millis(self._config.at_most)
            self._mark_lost(
                f"it could not be renewed within at_most={at_most}"
                if self._kept_alive
                else f"the work outlived at_most={at_most}; raise it, or set keep_alive=True"
            )

    def _mark_lost(self, reason: str) -> None:
        with self._state_mutex:
            self._loss = self._loss or reason
        self._cancel_sidecar_renewal()

    def _notice_loss(self) -> None:
        """Report a loss, once. This runs listeners, so it is never called under `_call_mutex`."""
        self._check_deadline()
        if not (reason := self._loss):
            return
        with self._state_mutex:
            was_reported, self._loss_reported = self._loss_reported, True
        if not was_reported:
            log.warning("lost lock %r: %s", self._logged_name, reason)
            self._events.emit(
                LockLost(**self._event_fields(), held_for=self._held_for(), reason=reason)
            )

    def _is_observed(self) -> bool:
        return bool(self._events or self._events.tap) or log.isEnabledFor(logging.INFO)

    def _event_fields(self) -> dict[str, Any]:
        return {"name": self.name, "template": self._config.template}

    def _lost_error(self) -> LeaseLost:
        reason = self._loss or self._revoked or _UNCONFIRMED
        return LeaseLost(f"the lock {self._logged_name!r} was lost: {reason}")

    def _millis_to_keep(self) -> int:
        return max(math.ceil((self._keep_until - self._clock.monotonic()) * 1000), 0)

    def _held_for(self) -> timedelta:
        return timedelta(seconds=self._clock.monotonic() - self._acquired_at)

    def _trusted_seconds(self, config: LockConfig) -> float:
        """How long a grant or a renewal can be relied on, from the moment that it was asked for."""
        return config.at_most / 1000 * (1 - _MARGIN if self._kept_alive else 1)


def _track_until_released(lease: Lease) -> None:
    global _sweep_at
    _unreleased.add(lease)
    # Some programs never release, and let each lease run out instead.
    if len(_unreleased) >= _sweep_at:
        _unreleased.difference_update(
            [old for old in list(_unreleased) if old._trusted_until < old._clock.monotonic()]
        )
        _sweep_at = max(2 * len(_unreleased), _MIN_SWEEP_SIZE)


def release_all(events: Emitter) -> None:
    """Release the leases of the one `Locks` that these events belong to."""
    for lease in list(_unreleased):
        if lease._events is events:
            lease._revoke("its `Locks` was closed")


def forget_all(clock: Clock) -> None:
    """Forget the leases on a fake clock that has stopped, which need no release at exit."""
    _unreleased.difference_update([each for each in list(_unreleased) if each._clock is clock])


# Registered on import, and so run after any node has drained its handlers.
@atexit.register
def _release_at_exit() -> None:
    for lease in list(_unreleased):
        now = lease._clock.monotonic()
        lease._count_sidecar_renewals()
        if lease._trusted_until > now:
            if lease._thread.daemon and lease._thread.is_alive():
                lease._keep_until = max(lease._keep_until, now + _EXIT_DELAY)
            lease._revoke("the process is exiting")

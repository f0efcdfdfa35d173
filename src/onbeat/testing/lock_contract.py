"""What every lock provider must do, as pytest tests.

Leases run out in real time, so a test waits for the store to say so, and checks only that it never
says so too soon.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from threading import Barrier

import pytest

from onbeat.stores import open_locks
from onbeat.stores.lock_protocol import Grant, LockOptions, LockProvider

# Leases, in milliseconds: one that outlasts a test, and one that a test waits out.
LONG = 600_000
SHORT = 50


class LockRig:
    """A lock name that no other test uses, and two clients of its store: `ours` and `theirs`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._opened: list[LockProvider] = []
        self.name = f"contract-{secrets.token_hex(6)}"
        self.ours, self.theirs = self.open(), self.open()

    def open(self) -> LockProvider:
        self._opened.append(open_locks(self._url, LockOptions(deadline=20)))
        return self._opened[-1]

    def close(self) -> None:
        for provider in self._opened:
            provider.close()

    def take(self, at_most: int = LONG, suffix: str = "") -> Grant:
        """Acquire the lock through `ours`, or with a suffix another lock."""
        grant = self.ours.acquire(self.name + suffix, at_most)
        assert grant
        return grant

    def is_held(self) -> bool:
        record = self.theirs.record(self.name)
        return bool(record and record.held)

    def time_left(self) -> timedelta:
        record = self.theirs.record(self.name)
        assert record
        assert record.lock_until
        return record.lock_until - datetime.now(UTC)

    def wait_until(self, condition: Callable[[], object]) -> None:
        give_up_at = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < give_up_at, "the lock did not come free"
            time.sleep(0.005)

    def expired(self) -> Grant:
        """Return a grant whose lease has run out."""
        grant = self.take(SHORT)
        self.wait_until(lambda: not self.is_held())
        return grant


class LockContract:
    """The tests that a lock provider must pass.

    Subclass it with a `url` fixture:

        class TestMyLocks(LockContract):
            @pytest.fixture
            def url(self) -> str:
                return "mystore://localhost"
    """

    @pytest.fixture
    def rig(self, url: str) -> Iterator[LockRig]:
        rig = LockRig(url)
        yield rig
        rig.close()

    def test_a_new_name_is_acquired_shown_held_and_released(self, rig: LockRig) -> None:
        assert rig.theirs.record(rig.name) is None
        grant = rig.take()
        assert rig.is_held()
        assert timedelta(minutes=9) < rig.time_left() <= timedelta(minutes=10, seconds=1)
        assert rig.ours.release(grant, 0)
        assert not rig.is_held()

    def test_a_held_name_is_refused_even_through_the_same_provider(self, rig: LockRig) -> None:
        rig.take()
        assert rig.ours.acquire(rig.name, SHORT) is None
        assert rig.theirs.acquire(rig.name, SHORT) is None
        assert rig.time_left() > timedelta(minutes=9)

    def test_names_are_independent(self, rig: LockRig) -> None:
        suffixes = ["", "-2", " x", "%", "_", "*", "{a}", "'\"", "报告"]
        grants = [rig.take(suffix=suffix) for suffix in suffixes]
        assert all(rig.ours.release(grant, 0) for grant in grants[1:])
        assert rig.is_held()

    def test_rounds_need_no_pause(self, rig: LockRig) -> None:
        for _ in range(10):
            grant = rig.take()
            assert rig.theirs.acquire(rig.name, LONG) is None
            assert rig.ours.release(grant, 0)

    def test_an_abandoned_lease_runs_out_and_not_before_its_time(self, rig: LockRig) -> None:
        rig.ours.record(rig.name)
        asked_at = time.monotonic()
        rig.take(300)
        rig.wait_until(lambda: rig.theirs.acquire(rig.name, LONG))
        assert time.monotonic() - asked_at >= 0.298

    def test_a_release_can_keep_the_lock_for_a_while(self, rig: LockRig) -> None:
        grant = rig.take()
        asked_at = time.monotonic()
        assert rig.ours.release(grant, 300)
        rig.wait_until(lambda: rig.theirs.acquire(rig.name, LONG))
        assert time.monotonic() - asked_at >= 0.298

    def test_extensions_move_the_deadline_either_way(self, rig: LockRig) -> None:
        grant = rig.take(60_000)
        for minutes in (5, 20, 20, 2):
            assert rig.ours.extend(grant, minutes * 60_000)
            assert abs(rig.time_left() - timedelta(minutes=minutes)) < timedelta(seconds=30)
        assert rig.ours.release(grant, 0)
        assert not rig.is_held()

    def test_an_extended_lease_outlives_its_first_deadline(self, rig: LockRig) -> None:
        grant = rig.take(1500)
        assert rig.ours.extend(grant, LONG)
        rig.take(1500, "-timer")
        rig.wait_until(lambda: rig.theirs.acquire(f"{rig.name}-timer", SHORT))
        assert rig.theirs.acquire(rig.name, LONG) is None

    def test_a_released_grant_is_spent(self, rig: LockRig) -> None:
        grant = rig.take()
        rig.ours.release(grant, 0)
        assert not rig.ours.extend(grant, LONG)
        assert not rig.ours.release(grant, LONG)
        assert not rig.is_held()

    def test_an_expired_grant_reports_its_loss_and_leaves_the_lock_free(self, rig: LockRig) -> None:
        grant = rig.expired()
        assert not rig.ours.extend(grant, LONG)
        assert not rig.ours.release(grant, LONG)
        assert rig.theirs.acquire(rig.name, LONG)

    @pytest.mark.parametrize("successor", ["ours", "theirs"])
    def test_an_expired_holder_cannot_touch_its_successor(
        self, rig: LockRig, successor: str
    ) -> None:
        grant = rig.expired()
        assert getattr(rig, successor).acquire(rig.name, LONG)
        assert not rig.ours.extend(grant, 10 * LONG)
        assert not rig.ours.release(grant, 0)
        assert timedelta(minutes=9) < rig.time_left() < timedelta(minutes=11)

    def test_forcing_a_lock_open_ends_its_lease(self, rig: LockRig) -> None:
        assert not rig.theirs.force_open(rig.name)
        grant = rig.take()
        assert rig.theirs.force_open(rig.name)
        assert not rig.theirs.force_open(rig.name)
        assert not rig.ours.extend(grant, LONG)
        assert rig.theirs.acquire(rig.name, LONG)

    def test_forcing_one_lease_open_spares_the_next(self, rig: LockRig) -> None:
        def lease() -> str | None:
            record = rig.theirs.record(rig.name)
            return record.lease if record else None

        grant = rig.take()
        first = lease()
        assert first
        assert rig.ours.release(grant, 0)
        assert lease() is None
        assert not rig.theirs.force_open(rig.name, first)
        grant = rig.take()
        second = lease()
        assert second
        assert not rig.theirs.force_open(rig.name, first)
        assert rig.ours.extend(grant, LONG)
        assert rig.theirs.force_open(rig.name, second)
        assert not rig.ours.extend(grant, LONG)

    def test_records_are_listed_by_plain_prefix(self, rig: LockRig) -> None:
        for suffix in ("_b", "_a", "xa", "*a", "%a"):
            rig.take(suffix=suffix)
        rig.ours.release(rig.take(suffix="_0"), 0)

        def listed(prefix: str, limit: int = 9) -> list[str]:
            records = rig.theirs.records(rig.name + prefix, held_only=True, limit=limit)
            return [record.name.removeprefix(rig.name) for record in records]

        assert (listed("_"), listed("_", 1)) == (["_a", "_b"], ["_a"])
        assert (listed("*"), listed("%"), listed("?")) == (["*a"], ["%a"], [])

    def test_pruning_spares_held_recent_and_other_locks(self, rig: LockRig) -> None:
        rig.take()
        for suffix in ("-a", "_a"):
            rig.ours.release(rig.take(suffix=suffix), 0)
        other = rig.ours.record(f"{rig.name}-a")
        assert rig.ours.prune(rig.name, LONG) == 0
        rig.ours.prune(f"{rig.name}_", 0)
        assert rig.ours.record(f"{rig.name}-a") == other
        rig.ours.prune(rig.name, 0)
        assert rig.is_held()
        assert rig.take(suffix="_a")

    @pytest.mark.parametrize("state", ["new", "released"])
    def test_one_of_many_contenders_wins(self, rig: LockRig, state: str) -> None:
        providers, barrier = [rig.open() for _ in range(6)], Barrier(6, timeout=60)
        if state == "released":
            rig.ours.release(rig.take(), 0)

        def contend(provider: LockProvider) -> bool:
            provider.record(rig.name)
            barrier.wait()
            return provider.acquire(rig.name, LONG) is not None

        with ThreadPoolExecutor(6) as threads:
            assert sum(threads.map(contend, providers)) == 1

    def test_locked_counters_lose_no_increment(self, rig: LockRig) -> None:
        counters = [0, 0]

        def increment(which: int, times: int) -> None:
            for _ in range(times):
                while not (grant := rig.ours.acquire(f"{rig.name}-{which}", LONG)):
                    time.sleep(0.005)
                value = counters[which]
                time.sleep(0.001)
                counters[which] = value + 1
                assert rig.ours.release(grant, 4)

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(increment, [0, 1] * 4, [10, *[100] * 7]))
        assert counters == [310, 400]

    def test_a_closed_provider_reconnects_and_its_leases_stand(self, rig: LockRig) -> None:
        grant = rig.take()
        rig.ours.close()
        assert rig.is_held()
        assert rig.ours.release(grant, 0)

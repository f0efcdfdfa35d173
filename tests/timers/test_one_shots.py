"""Timers that run once, and the contract of an `Executor`."""

import asyncio
import sys
import threading
import time
import weakref
from concurrent.futures import as_completed, wait
from datetime import UTC, datetime, timedelta

import pytest

from onbeat import ConfigError, ScheduledExecutor
from onbeat.timers.pool import WALL_CHECK_SECONDS
from tests.support.waiting import wait_for


def test_a_delay_runs_out_on_the_monotonic_clock(timers, clock, advance):
    future = timers.schedule("10s", dict, delay=1, fn=2, self=3)
    wait_for(lambda: clock.last_wait == 10, "one wait for the whole delay")
    clock.wall_step = 3600
    advance(9)
    assert (future.done(), future.remaining()) == (False, 1)
    advance(1)
    assert future.result(0) == {"delay": 1, "fn": 2, "self": 3}


def test_an_instant_follows_a_wall_clock_set_forward(timers, clock):
    earlier = timers.schedule("1m", int)
    future = timers.schedule_at(clock.instant(3600), int)
    wait_for(lambda: clock.last_wait == WALL_CHECK_SECONDS, "short waits")
    clock.wall_step = 3600
    assert future.result(10) == 0
    assert not earlier.done()


def test_an_instant_follows_a_wall_clock_set_back(timers, clock, advance):
    future = timers.schedule_at(clock.instant(10), int)
    clock.wall_step = -100
    advance(109)
    assert (future.done(), future.remaining()) == (False, 1)
    advance(1)
    assert future.done()


def test_real_clocks_never_start_a_timer_early():
    with ScheduledExecutor() as timers:
        start, instant = time.monotonic(), datetime.now(UTC) + timedelta(milliseconds=20)
        assert timers.schedule_at(instant, datetime.now, UTC).result(10) >= instant
        assert timers.schedule("30ms", time.monotonic).result(10) >= start + 0.03


def test_the_earliest_runs_first_and_ties_go_to_the_first_submitted(timers, clock, advance):
    order = []
    timers.schedule(6, order.append, "last")
    for number in range(0, 20, 2):
        timers.schedule(5, order.append, number)
        timers.schedule_at(clock.instant(5), order.append, number + 1)
    advance(6)
    assert order == [*range(20), "last"]


def test_an_exception_is_logged_and_kept_and_the_thread_lives(timers, clock, caplog):
    thread = timers.submit(threading.current_thread).result(10)
    assert isinstance(timers.schedule(0, sys.exit).exception(10), SystemExit)
    assert caplog.messages == ["Timer exit failed"]
    timers.schedule(1, int).add_done_callback(sys.exit)
    clock.now = 1
    assert timers.submit(threading.current_thread).result(10) is thread


def test_waiters_see_a_cancellation_at_once(timers):
    future = timers.schedule("1d", int)
    assert future.cancel()
    assert future.cancel()
    assert wait([future], 0).done == {future}


def test_a_running_one_shot_cannot_be_cancelled(timers, gate):
    future = timers.submit(gate)
    assert gate.entered.wait(10)
    assert future.running()
    assert not future.cancel()
    gate.opened.set()


def test_cancelled_timers_do_not_pile_up(timers, clock, advance):
    kept = timers.schedule(1, int)
    for _ in range(500):
        timers.schedule("1d", int).cancel()
        timers.schedule_at(clock.instant(9), int).cancel()
    queue = timers._pool._queue
    assert len(queue._monotonic) + len(queue._wall) < 100
    advance(1)
    assert kept.done()


@pytest.mark.parametrize("delay", [0, "1d"])
def test_a_finished_future_keeps_no_arguments(timers, delay):
    argument = threading.Event()
    reference = weakref.ref(argument)
    future = timers.schedule(delay, id, argument)
    del argument
    if delay:
        future.cancel()
    wait_for(lambda: reference() is None, "the argument to be freed")
    assert future.done()


def test_it_serves_wherever_an_executor_does():
    async def in_executor():
        return await asyncio.get_running_loop().run_in_executor(timers, pow, 2, 3)

    with ScheduledExecutor(4) as timers:
        assert list(timers.map(abs, range(0, -200, -1))) == list(range(200))
        assert asyncio.run(in_executor()) == 8
        futures = {timers.schedule("1ms", int) for _ in range(5)}
        assert set(as_completed(futures, 10)) == futures


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.schedule("5", int), "has no unit"),
        (lambda t: t.schedule(-1, int), "delay=-1 is too short"),
        (lambda t: t.schedule_at(datetime.fromisoformat("2030-01-01"), int), "no time zone"),
        (lambda t: t.schedule(1, None), "not callable"),
        (lambda t: t.submit(asyncio.sleep, 1), "coroutine function"),
        (lambda t: t.at_fixed_rate(1, lambda: (yield)), "is a generator"),
        (lambda t: t.at_fixed_rate(0, int), "period=0 is too short"),
        (lambda t: t.with_fixed_delay(0, int), "delay=0 is too short"),
        (lambda t: t.using(first="soon"), "first='soon'"),
        (lambda t: t.using(catch_up="no"), "True or False"),
        (lambda t: t.using(from_start=True).at_fixed_rate(1, int), "use with_fixed_delay"),
        (lambda t: t.using(catch_up=True).with_fixed_delay(1, int), "use at_fixed_rate"),
        (lambda t: ScheduledExecutor(0), "max_workers=0"),
        (lambda t: ScheduledExecutor(name=""), "name=''"),
    ],
)
def test_mistakes_are_refused_at_the_call(timers, call, message):
    with pytest.raises(ConfigError, match=message):
        call(timers)


@pytest.mark.parametrize("repeats", [False, True])
def test_a_hidden_coroutine_fails_rather_than_do_nothing(timers, caplog, repeats):
    def hidden():
        return asyncio.sleep(0)

    repeater = timers.using(first=0, stop_on_error=True)
    future = repeater.at_fixed_rate(1, hidden) if repeats else timers.submit(hidden)
    with pytest.raises(ConfigError, match="hidden returned a coroutine"):
        future.result(10)
    assert "never await" in caplog.text


def test_a_failure_is_logged_without_its_password(timers, caplog):
    def connect(password):
        raise OSError(f"postgresql://shop:{password}@db/shop")

    assert timers.submit(connect, "hunter2").exception(10)
    assert ("shop:***@db" in caplog.text, "hunter2" in caplog.text) == (True, False)

"""Fixed rates and fixed delays."""

from concurrent.futures import wait

import pytest

from onbeat import ScheduledExecutor
from tests.support.waiting import wait_for


@pytest.fixture
def starts_of(timers, clock, advance):
    """The first four start times of a function whose runs take `lengths` seconds."""

    def starts_of(method, lengths, **options):
        starts, futures = [], []

        def work():
            starts.append(clock.now)
            clock.now += lengths[len(starts) - 1]
            if len(starts) == 4:
                wait_for(lambda: futures, "the future")[0].cancel()

        futures.append(future := getattr(timers.using(**options), method)("10s", work))
        while not future.done():
            # On the executor's thread, so that time moves only when nothing else is due.
            timers.submit(tick, future).result(10)
            advance()
        return starts

    def tick(future):
        clock.now += max(0, future.remaining())

    return starts_of


@pytest.mark.parametrize(
    ("method", "lengths", "options", "expected"),
    [
        ("at_fixed_rate", [3, 3, 3, 3], {}, [10, 20, 30, 40]),
        ("at_fixed_rate", [3, 3, 3, 3], {"first": 1}, [1, 11, 21, 31]),
        ("at_fixed_rate", [25, 1, 1, 1], {}, [10, 35, 36, 40]),
        ("at_fixed_rate", [25, 1, 1, 1], {"catch_up": False}, [10, 35, 40, 50]),
        ("with_fixed_delay", [3, 3, 3, 3], {"first": 0}, [0, 13, 26, 39]),
        ("with_fixed_delay", [3, 3, 3, 3], {"first": 0, "from_start": True}, [0, 10, 20, 30]),
        ("with_fixed_delay", [25, 1, 1, 1], {"from_start": True}, [10, 35, 45, 55]),
    ],
)
def test_start_times(starts_of, method, lengths, options, expected):
    assert starts_of(method, lengths, **options) == expected


@pytest.mark.parametrize(("catch_up", "expected"), [(True, [0, 0, 0, 5]), (False, [0, 5, 15, 25])])
def test_a_past_first_instant_sets_the_grid(starts_of, clock, catch_up, expected):
    first = clock.instant(-25)
    assert starts_of("at_fixed_rate", [0] * 4, first=first, catch_up=catch_up) == expected


def test_only_the_first_instant_follows_the_wall_clock(timers, clock, advance):
    starts = []
    timers.using(first=clock.instant(100)).at_fixed_rate(10, lambda: starts.append(clock.now))
    clock.wall_step = 3600
    advance()
    clock.wall_step = -3600
    advance(10)
    assert starts == [0, 10]


def test_keywords_belong_to_the_function(timers, advance):
    seen = {}
    timers.at_fixed_rate(1, seen.update, first=1, period=2)
    timers.with_fixed_delay(1, seen.update, catch_up=3, delay=4)
    advance(1)
    assert seen == {"first": 1, "period": 2, "catch_up": 3, "delay": 4}


def test_an_exception_does_not_end_the_repetition(timers, advance, caplog):
    future = timers.at_fixed_rate(1, divmod, 1, 0)
    advance(3)
    assert caplog.messages == ["Timer divmod failed"] * 3
    assert (future.done(), future.remaining()) == (False, 1)


def test_stop_on_error(timers, advance, caplog):
    future = timers.using(stop_on_error=True).at_fixed_rate(1, divmod, 1, 0)
    advance(3)
    assert caplog.messages == ["Timer divmod failed; it will not run again"]
    assert isinstance(future.exception(0), ZeroDivisionError)


def test_a_run_overlaps_no_other_and_is_the_last_once_cancelled(clock, gate):
    with ScheduledExecutor(4) as timers:
        future = timers.using(first=0).at_fixed_rate(1, gate)
        assert gate.entered.wait(10)
        clock.now = 10
        timers.submit(int).result(10)
        assert future.running()
        assert future.cancel()
        assert not wait([future], 0).done
        gate.opened.set()
        assert wait([future], 10).done
    assert gate.calls == 1

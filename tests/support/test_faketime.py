import os
import subprocess
import sys
import time

import pytest

from tests.support.servers import faketime_environment

pytestmark = pytest.mark.slow

TIME_EACH_WAIT = """
import asyncio, contextlib, queue, select, threading, time
for wait in (
    time.sleep,
    threading.Event().wait,
    lambda seconds: queue.SimpleQueue().get(timeout=seconds),
    lambda seconds: select.select([], [], [], seconds),
    lambda seconds: asyncio.run(asyncio.sleep(seconds)),
):
    start = time.monotonic()
    with contextlib.suppress(queue.Empty):
        wait(0.1)
    print(time.monotonic() - start)
"""


def numbers_printed_by(program, variables):
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | variables, timeout=30
    )
    return [float(word) for word in output.split()]


@pytest.mark.parametrize(("offset", "seconds"), [("+3m", 180), ("-90s", -90)])
def test_only_the_wall_clock_is_shifted(offset, seconds):
    wall_before, monotonic_before = time.time(), time.monotonic()
    wall, monotonic = numbers_printed_by(
        "import time; print(time.time(), time.monotonic())", faketime_environment(offset)
    )
    assert wall_before <= wall - seconds <= time.time()
    assert monotonic_before <= monotonic <= time.monotonic()


@pytest.mark.parametrize("offset", ["+3m", "-3m"])
@pytest.mark.parametrize("from_file", [False, True])
def test_timeouts_last_as_long_as_asked(offset, from_file, tmp_path):
    variables = faketime_environment(offset, file=tmp_path / "offset" if from_file else None)
    durations = numbers_printed_by(TIME_EACH_WAIT, variables)
    assert 0.099 <= min(durations) <= max(durations) < 10


def test_a_file_steps_the_clock_of_a_running_process(tmp_path):
    file = tmp_path / "offset"
    program = f"""
import pathlib, time
print(time.time())
pathlib.Path({str(file)!r}).write_text("-1h")
print(time.time())
"""
    before, after = numbers_printed_by(program, faketime_environment("+1h", file=file))
    assert before - after == pytest.approx(7200, abs=30)

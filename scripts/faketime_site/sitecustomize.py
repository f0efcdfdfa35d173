"""Repairs `time.sleep` in a Python process under libfaketime, which loads this by PYTHONPATH.

Python sleeps with clock_nanosleep until a monotonic deadline. libfaketime 0.9.10 shifts that
deadline even when told to leave the monotonic clock alone, and the call fails with EINVAL.
"""

import select
import time


def _sleep(seconds: float, /) -> None:
    select.select([], [], [], seconds)


time.sleep = _sleep

"""The start of a worker process. It imports little, because its memory is measured."""

import logging
import os
import threading
from collections.abc import Callable
from multiprocessing import parent_process
from pathlib import Path
from typing import Any

from benchmarks.rig import ledger


def work(job: Callable[[str], object], url: str, folder: Path, pause: float, together: Any) -> None:
    logging.basicConfig(level=logging.ERROR)
    threading.Thread(target=_end_with_the_benchmark, daemon=True).start()
    ledger.open_pen(folder, pause)
    together.wait()
    job(url)


def _end_with_the_benchmark() -> None:
    parent_process().join()
    os._exit(1)

"""Load each store that is a server. The exit status is 1 if anything is still growing."""

import argparse
import io
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import repeat
from pathlib import Path

from tests.promises.chaos.arena import SERVERS
from tests.promises.soak import gauges
from tests.promises.soak.trial import run_soak


def try_store(store, minutes):
    folder = Path(tempfile.mkdtemp(prefix=f"onbeat-soak-{store}-"))
    # A cluster prints its nodes' logs as it closes.
    with redirect_stdout(io.StringIO()):
        readings, figures, bad_logs = run_soak(store, folder, minutes * 60)
    growing, lines = gauges.still_growing(readings), [f"{store}: {figures}"]
    for name, *medians in zip(gauges.Reading._fields, *gauges.thirds(readings), strict=True):
        verdict = "still growing" if name in growing else "level"
        lines.append(f"  {name:12}{''.join(f'{each:9.2f}' for each in medians)}  {verdict}")
    lines += [f"  There is a traceback in {log}" for log in bad_logs]
    print("\n".join(lines), flush=True)
    if not bad_logs:
        shutil.rmtree(folder)
    return not growing and not bad_logs


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.promises.soak", description=__doc__)
    parser.add_argument("--store", choices=SERVERS, action="append")
    parser.add_argument("--minutes", type=float, default=30)
    arguments = parser.parse_args()
    stores = arguments.store or list(SERVERS)
    print(f"The median of each third of {arguments.minutes:g} minutes will follow", flush=True)
    # One store for each core. With more, calls miss their deadlines and backlogs grow.
    with ProcessPoolExecutor() as pool:
        return not all(list(pool.map(try_store, stores, repeat(arguments.minutes))))


if __name__ == "__main__":
    sys.exit(main())

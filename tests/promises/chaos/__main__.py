"""Bring real faults on each store that is a server. The exit status is 1 if a promise broke."""

import argparse
import io
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from random import Random

from tests.promises.chaos.arena import SERVERS
from tests.promises.chaos.trial import random_rounds, run_chaos
from tests.promises.evidence import Allowances, Figures

ALLOWANCES = Allowances(noticing=2, recovery=5, starvation=True)
SHOWN = 10


def try_store(store, count, seed):
    folder = Path(tempfile.mkdtemp(prefix=f"onbeat-chaos-{store}-"))
    rounds = random_rounds(Random(f"{store} {seed}"), count)
    # A cluster prints its nodes' logs as it closes.
    with redirect_stdout(io.StringIO()):
        found, figures = run_chaos(store, folder, rounds, seed, ALLOWANCES)
    print(f"{store}: {len(found)} violations: {figures}", flush=True)
    if found:
        print(*found[:SHOWN], f"The ledger and the logs are in {folder}", sep="\n", flush=True)
    else:
        shutil.rmtree(folder)
    return len(found), figures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.promises.chaos", description=__doc__)
    parser.add_argument("--store", choices=SERVERS, action="append")
    parser.add_argument("--faults", type=int, default=60, help="on each store")
    parser.add_argument("--seed", type=int, default=0, help="for the jobs and the order of faults")
    arguments = parser.parse_args()
    stores = arguments.store or list(SERVERS)
    print(f"{arguments.faults} faults on each of {', '.join(stores)}", flush=True)
    # One store for each core. With more, calls miss their deadlines and backlogs grow.
    with ProcessPoolExecutor() as pool:
        trials = [pool.submit(try_store, each, arguments.faults, arguments.seed) for each in stores]
        counts, figures = zip(*(trial.result() for trial in trials), strict=True)
    print(f"In all: {sum(counts)} violations: {sum(figures, Figures())}")
    return any(counts)


if __name__ == "__main__":
    sys.exit(main())

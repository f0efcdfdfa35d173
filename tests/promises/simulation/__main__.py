"""Simulate many seeds, or replay one. The exit status is 1 if a promise was broken."""

import argparse
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from tests.promises.checker import Violation
from tests.promises.evidence import Figures
from tests.promises.simulation.trial import Verdict, simulate
from tests.support.garbage import collect_rarely

SHOWN_PER_SEED = 3


def _naming_its_seed(seed):
    try:
        return simulate(seed)
    except Exception as error:
        return Verdict(seed, [Violation("the trial ends", repr(error))], "", Figures())


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.promises.simulation", description=__doc__
    )
    parser.add_argument("--seeds", type=int, default=10_000, help="how many")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--replay", type=int, metavar="SEED", help="print all that happens in it")
    arguments = parser.parse_args()
    if arguments.replay is not None:
        verdict = simulate(arguments.replay, narrate=print)
        print(*verdict.violations, f"digest {verdict.digest}", sep="\n")
        return bool(verdict.violations)
    began, figures, failed = time.monotonic(), Figures(), 0
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    with ProcessPoolExecutor(arguments.workers, initializer=collect_rarely) as pool:
        for done, verdict in enumerate(pool.map(_naming_its_seed, seeds, chunksize=10), 1):
            figures += verdict.figures
            failed += bool(verdict.violations)
            for promise, detail in verdict.violations[:SHOWN_PER_SEED]:
                print(f"seed {verdict.seed}: {promise}: {detail}", flush=True)
            if done % 500 == 0:
                print(f"{done:,} seeds, {failed} failed", file=sys.stderr)
    print(f"{len(seeds):,} seeds in {time.monotonic() - began:.0f} s, {failed} failed: {figures}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

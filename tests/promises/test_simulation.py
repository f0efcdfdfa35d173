"""The real engine keeps its promises through seeded faults, and a broken store does not."""

import os
import subprocess
import sys

import pytest

from tests.processes.cluster import ROOT
from tests.promises import checker
from tests.promises.evidence import Figures
from tests.promises.simulation import broken_stores as broken
from tests.promises.simulation.trial import simulate

pytestmark = pytest.mark.slow

SEEDS = 300
BATCH = 50


@pytest.mark.parametrize(
    "first",
    [0, *(pytest.param(first, marks=pytest.mark.matrix) for first in range(BATCH, SEEDS, BATCH))],
)
def test_no_seed_breaks_a_promise(first):
    verdicts = [simulate(seed) for seed in range(first, first + BATCH)]

    assert {each.seed: each.violations[:3] for each in verdicts if each.violations} == {}
    figures = sum((each.figures for each in verdicts), Figures())
    assert figures["crashes_by_runs"] >= BATCH / 2
    for name in ("nodes_reaped", "further_attempts", "enqueues_that_raised", "transactions"):
        assert figures[name] >= BATCH
    assert min(figures["blocked_loops"], figures["refused_writes"]) >= BATCH / 2
    assert figures["backups"] >= BATCH / 5


@pytest.mark.matrix
def test_a_seed_replays_exactly_in_another_process():
    def replay(hash_seed):
        command = [sys.executable, "-m", "tests.promises.simulation", "--replay", "0"]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output(command, cwd=ROOT, env=environment, text=True).split()[-1]

    assert replay("1") == replay("2") == simulate(0).digest != simulate(1).digest


@pytest.mark.parametrize(
    ("store_class", "seed", "promise", "words"),
    [
        (broken.WithoutTokenCheck, 19, checker.STALE_CHANGES_NOTHING, "ended under token"),
        (broken.WithoutCursorCheck, 5, checker.ONCE, "for its window"),
        (broken.WithoutDeadMark, 9, checker.STALE_CHANGES_NOTHING, "by a node that had ended"),
        (broken.CommitsRefusedEffects, 102, checker.EFFECTS_ONCE, "had its effect 2 times"),
        (broken.ForgetsEnqueues, 0, checker.NONE_VANISHES, "the store has no such run"),
        (broken.DropsReplacements, 2, checker.NONE_VANISHES, "cancelled: replaced) was given up"),
        (broken.NeverRetries, 0, checker.NONE_VANISHES, "was given up without cause"),
        (broken.SkipsWindows, 0, checker.NONE_VANISHES, "was given up without cause"),
        (broken.RepeatsSuccesses, 0, checker.ONCE, "started again"),
        (broken.IgnoresDelays, 0, checker.NOT_EARLY, "was early"),
        (broken.NeverReaps, 0, checker.CRASH_REAPED, "was not reaped"),
        (broken.AltersArguments, 0, checker.DATA_ONLY, "is stored as"),
        (broken.LosesInterruptedRuns, 2, checker.CRASH_REAPED, "a retry left"),
        (broken.LosesSuccesses, 0, checker.CRASH_REAPED, "though its node saw"),
        (broken.BlamesBystanders, 4, checker.INNOCENT_FINISH, "crashes of another run"),
        (broken.IgnoresRates, 2, checker.WITHIN_LIMITS, "(None) passed its rate"),
        (broken.IgnoresPartitionRates, 1, checker.WITHIN_LIMITS, "import (a) passed its rate"),
        (broken.IgnoresPartitionConcurrency, 1, checker.STALE_CHANGES_NOTHING, "'partition'"),
        (broken.DropsHolds, 0, checker.WITHIN_LIMITS, "during the hold"),
        (broken.LetsPartitionsKeepTheirTurn, 24, checker.IN_TURN, "of another partition"),
        (broken.SendsRetriesToTheBack, 17, checker.IN_TURN, "went before an attempt"),
        (broken.IgnoresExpiry, 1, checker.EXPIRY, "started after it had expired"),
        (broken.ListsNothingAsExpired, 2, checker.EXPIRY, "has not expired"),
        (broken.ReplacesDebouncedRuns, 2, checker.ONE_RUN_FOR_A_KEY, "was left as replaced"),
        (broken.KeepsTheFirstArguments, 2, checker.ONE_RUN_FOR_A_KEY, "has the arguments of"),
        (broken.IgnoresTheLongestWait, 32, checker.ONE_RUN_FOR_A_KEY, "beyond its max_delay"),
        (broken.IgnoresUniqueKeys, 1, checker.ONE_RUN_FOR_A_KEY, "the unique key"),
        (broken.DropsFailureCalls, 0, checker.FAILURE_TOLD, "has 0 on_failure calls"),
        (broken.DelaysWindows, 4, checker.JITTER, "past its next window"),
        (broken.EnqueuesThenTwice, 0, checker.THEN_ONCE, "has 2 runs of its then"),
        (broken.OverlooksRunningMembers, 12, checker.THEN_ONCE, "before a member had ended"),
        (broken.OverwritesResults, 1, checker.THEN_ONCE, "has the results"),
        (broken.DropsUpstreamFailures, 2, checker.JOINS, "has no record"),
        (broken.TakesOneUpstreamForAll, 81, checker.JOINS, "whose upstreams are"),
        (broken.StoresStaleSteps, 106, checker.STEP_ONCE, "under the stale token"),
        (broken.ForgetsSteps, 0, checker.STEP_ONCE, "ran again"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.matrix
def test_a_missing_safeguard_is_caught(store_class, seed, promise, words):
    def is_caught_by(seed):
        return any(
            violation.promise == promise and words in violation.detail
            for violation in simulate(seed, store_class, patient=False).violations
        )

    # A change to the engine changes what a seed does. The search runs only if the pin has failed.
    assert is_caught_by(seed), f"pin seed {next(filter(is_caught_by, range(SEEDS)), None)} instead"

"""Random sequences of operations give the same answers on each store as on the memory store."""

import inspect
import os
from collections import Counter
from random import Random

import pytest
from hypothesis import Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from onbeat.stores.protocols import Store
from tests.stores.model import steps
from tests.stores.model.twins import Twins
from tests.stores.model.world import World

# Read on import, because tests run with every ONBEAT_ variable cleared.
SEQUENCES = int(os.environ.get("ONBEAT_TEST_MODEL_SEQUENCES", "5"))
# Batches of sequences follow until even the rare operations and situations have been met.
MOST_BATCHES = 10
STEPS = 150
COMPARE_EVERY = 8
# Hypothesis also draws the constants of whichever modules are loaded, and none is this large.
DICE = st.builds(Random, st.integers(2**100, 2**120))
# These concern the server or the connection, and have no answer that stores share.
NOT_MODELLED = {"migrate", "migration_script", "server_info", "namespaces", "listen", "close"}
OPERATIONS = {name for name, _ in inspect.getmembers(Store) if not name.startswith("_")}
# These have their own test beside this one.
FLOW_CONTROL = {"expire", "expired", "fronts", "limit_entries", "prune_limit_entries"}
# The contract covers each case of these.
BATCHES = {"count_live", "enqueue_if", "live_ids", "write_kv_for"}
TRANSFERS = {"scan", "load", "unload", "last_token", "raise_tokens"}
# A transaction is compared with `complete`.
MODELLED = OPERATIONS - NOT_MODELLED - FLOW_CONTROL - BATCHES - TRANSFERS - {"transaction"}


def compare(url, sequences=SEQUENCES):
    """Return how often each operation was called, and each situation met."""
    called, met = Counter(), Counter()

    class Sequence(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.world = World(Twins(url))
            self.taken = 0

        @initialize()
        def begin(self):
            steps.begin(self.world)

        # One rule, as Hypothesis leaves out rules at random, and deep states need most of them.
        @rule(dice=DICE)
        def step(self, dice):
            self.world.dice = dice
            dice.choice(steps.STEPS)(self.world)
            self.taken += 1
            if self.taken % COMPARE_EVERY == 0:
                steps.compare_everything(self.world)

        def teardown(self):
            twins = self.world.twins
            try:
                note("\n".join(twins.log))
                steps.compare_everything(self.world)
            finally:
                twins.close()
            called.update(twins.called)
            met.update(self.world.met)

    # Shrinking on a real server would outlast the timeout, which then hides the difference.
    limits = settings(max_examples=sequences, stateful_step_count=STEPS, phases=[Phase.generate])
    for batch in range(MOST_BATCHES):
        run_state_machine_as_test(seed(batch)(Sequence), settings=limits)
        if all(met.values()) and called.keys() >= MODELLED:
            break
    return called, met


@pytest.mark.slow
@pytest.mark.timeout(180 + 10 * SEQUENCES)
def test_a_store_answers_as_the_memory_store_does(store_url):
    called, met = compare(store_url)
    print(sum(called.values()), dict(met))

    assert MODELLED - set(called) == set()
    assert [situation for situation, count in met.items() if not count] == []

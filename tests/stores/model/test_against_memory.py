"""Random sequences of operations give the same answers on each store as on the memory store."""

import inspect
import os
from collections import Counter

import pytest
from hypothesis import Phase, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from onbeat.stores.protocols import Store
from tests.stores.model import steps
from tests.stores.model.twins import Twins
from tests.stores.model.world import World

# Read on import, because tests run with every ONBEAT_ variable cleared.
SEQUENCES = int(os.environ.get("ONBEAT_TEST_MODEL_SEQUENCES", "5"))
STEPS = 150
COMPARE_EVERY = 8
# These concern the server or the connection, and have no answer that stores share.
NOT_MODELLED = {"migrate", "migration_script", "facts", "namespaces", "listen", "close"}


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
        @rule(dice=st.randoms(use_true_random=True))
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
    run_state_machine_as_test(Sequence, settings=limits)
    return called, met


@pytest.mark.slow
@pytest.mark.timeout(180 + 10 * SEQUENCES)
def test_a_store_answers_as_the_memory_store_does(store_url):
    called, met = compare(store_url)
    print(sum(called.values()), dict(met))

    operations = {name for name, _ in inspect.getmembers(Store) if not name.startswith("_")}
    # A transaction is compared with `settle`.
    assert operations - NOT_MODELLED - set(called) == {"transaction"}
    assert [situation for situation, count in met.items() if not count] == []

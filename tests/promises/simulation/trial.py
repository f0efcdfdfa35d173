"""One seed from start to verdict: a storm, a calm, and the checker."""

from typing import NamedTuple

from tests.promises.checker import INNOCENT_FINISH, Violation, violations
from tests.promises.evidence import Figures
from tests.promises.simulation.store import SimulatedStore
from tests.promises.simulation.storm import NODES_OF_A_LARGE_CLUSTER, Storm
from tests.promises.simulation.world import World

STORM_SECONDS = 20
# Seconds between verdicts. A job with missed="all" may have a long way to catch up.
CALMS = (4, 3, 5, 10, 20, 40, 80, 160)
# A suspect waits for its task's other suspects, with a pause of up to three minutes before each.
CALMS_FOR_SUSPECTS = (180,) * 10


class Verdict(NamedTuple):
    seed: int
    violations: list[Violation]
    digest: str
    figures: Figures


def simulate(seed, store_class=SimulatedStore, narrate=None, *, patient=True):
    """An impatient verdict may also name work that is only unfinished."""
    with World(seed, store_class, narrate) as world:
        storm = _run_storm(world)
        for seconds in CALMS if patient else CALMS[:1]:
            world.run_for(seconds * 1000)
            if not (found := violations(world.gather())):
                break
        for seconds in CALMS_FOR_SUSPECTS if patient else ():
            if {each.promise for each in found} == {INNOCENT_FINISH}:
                world.run_for(seconds * 1000)
                found = violations(world.gather())
        found += [Violation("the engine expects every error", each) for each in world.crashes]
        figures = world.evidence.figures() + Figures(faults=storm.count, calls=world.calls)
        blocks = sum(each.kind == "block" for each in world.evidence.faults)
        figures += Figures(blocked_loops=blocks, refused_writes=world.refusals.count)
        figures += Figures(backups=len(world.backups))
        return Verdict(seed, found, world.digest.hexdigest(), figures)


def _run_storm(world):
    storm, random, timeline, evidence = Storm(world), world.random, world.timeline, world.evidence
    for _ in range(NODES_OF_A_LARGE_CLUSTER if world.is_large else random.randint(2, 4)):
        storm.add_node()
    world.run_for(1000)
    evidence.since, end = world.now(), timeline.elapsed + STORM_SECONDS * 1000
    rate = random.choice([0.3, 0.6, 1])
    world.repeat(storm.strike, lambda: random.expovariate(rate), lambda: timeline.elapsed > end)
    world.repeat(world.clients.act, lambda: random.expovariate(3), lambda: timeline.elapsed > end)
    # The clients' last call may have to wait out its deadline.
    world.run_for(STORM_SECONDS * 1000 + 1000)
    while timeline.elapsed <= storm.calm_at:
        world.run_for(storm.calm_at + 1 - timeline.elapsed)
    evidence.until = evidence.store_clock(world.now())
    world.later(0, world.clients.resume)
    return storm

"""Moves nodes and their handlers through fake time, from each event to the next."""

from collections.abc import Callable

from onbeat.model.errors import OnbeatError
from onbeat.testing.simulation.loop import SteppedLoop
from onbeat.testing.simulation.node import SteppedNode
from onbeat.testing.simulation.timeline import MOST_ROUNDS, Timeline, never


class Simulation:
    """It takes every heartbeat and every poll, and so works on any store."""

    def __init__(self, epoch: int, timeline: Timeline | None = None) -> None:
        self.epoch = epoch
        self.timeline = timeline or Timeline()
        self.nodes: list[SteppedNode] = []
        self.loop = SteppedLoop(self.timeline, self._has_coroutine_handlers)

    def run_for(self, millis: float, done: Callable[[], bool] = never) -> None:
        """Do all that is due up to and including the end, unless `done` comes true first."""
        timeline = self.timeline
        if timeline.running:
            raise OnbeatError("a handler cannot move the clock; use current_run().sleep()")
        end = timeline.elapsed + millis
        self._settle()
        while timeline.elapsed < end and not done():
            self._move_on(end)
            self._settle()

    def active_nodes(self) -> list[SteppedNode]:
        return [node for node in self.nodes if node.active]

    def close(self) -> None:
        if self.timeline.closed:
            return
        for node in self.nodes:
            node.close()
        self.loop.call_soon(self.loop.stop)
        self.timeline.close()

    def _move_on(self, limit: float) -> None:
        turns = (node.next_event() for node in self.active_nodes())
        self.timeline.elapsed = int(min(limit, self.timeline.next_event(), *turns))

    def _settle(self) -> None:
        for _ in range(MOST_ROUNDS):
            moved = self.timeline.run_ready()
            for node in self.nodes:
                moved |= node.active and node.turn()
            if not moved:
                return
        raise OnbeatError(
            "the nodes keep finding work without the clock moving; "
            "does a task enqueue itself with no delay?"
        )

    def _has_coroutine_handlers(self) -> bool:
        executions = (
            each for node in self.active_nodes() for each in node.engine.executor.active()
        )
        return any(each.stop.interrupt for each in executions)

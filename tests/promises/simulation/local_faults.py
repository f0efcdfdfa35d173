"""Faults from within: a node's loop that is blocked, and outcomes that the store cannot hold."""

from contextvars import Context
from zlib import crc32

from onbeat._core.errors import Unstorable
from onbeat.testing.simulation.timeline import current_process


class NodeLoop:
    """One node's share of the simulation's loop, which can be blocked apart from the others."""

    def __init__(self, loop, node):
        self._loop, self._node = loop, node
        self.blocked = False
        self._context = Context()
        self._context.run(current_process.set, self)

    @property
    def frozen(self):
        return self.blocked or self._node.frozen

    def call_soon(self, callback, *arguments, context):
        self._loop.call_soon(callback, *arguments, context=self._context)

    call_soon_threadsafe = call_soon

    def create_task(self, coroutine):
        return self._loop.create_task(coroutine)


class Refusals:
    """Which outcomes the store refuses, however often they are sent."""

    def __init__(self):
        # The share of the runs whose tracebacks it cannot hold. It never comes to hold them.
        self.tracebacks = 0
        self.count = 0

    def screen(self, outcomes):
        for run in outcomes:
            if run.error and crc32(run.id.encode()) / 2**32 < self.tracebacks:
                self.count += 1
                raise Unstorable(f"the store cannot hold run {run.id}")

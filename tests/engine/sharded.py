"""A sharded job on a stepped cluster, and what its handlers saw."""

from collections import Counter
from typing import NamedTuple

from onbeat import current_run


class Call(NamedTuple):
    due: float
    at: float
    node: str
    shard: int
    shards: int
    parameter: object


class Sharded:
    def __init__(self, cluster):
        self.cluster = cluster
        self.calls = []

    def app(self, name, **settings):
        return self.cluster.app(node_name=name, **{"node_timeout": "4s"} | settings)

    def handler(self, takes=0, fails=()):
        """`takes` is seconds, or seconds by shard."""

        def handle():
            run, cluster = current_run(), self.cluster
            times = cluster.seconds(run.due), cluster.seconds(cluster.now)
            self.calls.append(Call(*times, run.node, run.shard, run.shards, run.parameter))
            if seconds := takes.get(run.shard, 0) if isinstance(takes, dict) else takes:
                run.sleep(seconds)
            if run.shard in fails and run.attempt == 1:
                raise OSError("down")

        return handle

    def start(self, name, *, every="10s", takes=0, fails=(), settings=None, **options):
        app = self.app(name, **settings or {})
        app.every(every, name="sync", **options)(self.handler(takes, fails))
        return self.cluster.start(app)

    def until(self, second):
        self.cluster.advance(second - self.cluster.seconds(self.cluster.now))

    def of(self, due):
        return sorted((call for call in self.calls if call.due == due), key=lambda c: c.shard)

    def owners(self, due):
        """Each shard's node, as one letter."""
        return "".join(call.node for call in self.of(due))

    def shares(self, due):
        return Counter(call.node for call in self.of(due))

    def records(self, due, job="sync"):
        runs = self.cluster.admin.runs(job=job, limit=10_000)
        due_then = [run for run in runs if self.cluster.seconds(run.due) == due]
        return sorted(due_then, key=lambda run: run.shard)

    def states(self, due):
        return [run.state for run in self.records(due)]

"""Random arguments. The world is small, so that calls keep meeting each other's records."""

import secrets
from collections import Counter
from random import Random

from msgspec.structs import replace

from onbeat._core.operations import Effects, Envelope, When
from onbeat._core.records import FINISHED_STATES, KvEntry, Node, Run, new_run_id
from onbeat.testing.store_contract.rig import AWKWARD_TEXT

# Collations that fold case, pad with spaces or sort by language confuse these.
JOBS = ["a", "A", "a {报}%"]
KEYS = ["k", "K", "k "]
QUEUES = ["queue", "Queue é"]
BUCKETS = ["bucket", "Bucket:a"]
TEXTS = ["one", "two", AWKWARD_TEXT]
MANIFESTS = {
    "all": dict.fromkeys(JOBS, "definition"),
    "some": dict.fromkeys(JOBS[:2], AWKWARD_TEXT),
}
EVERY = 10_000


class World:
    def __init__(self, twins):
        self.twins = twins
        self.model = twins.model
        self.call = twins.call
        # Replaced for each step, so that dropping one step leaves the others much as they were.
        self.dice = Random(0)
        # Everything that was ever so, for the calls that come too late.
        self.nodes, self.claims, self.firings = [], [], []
        # The ids of the runs that an SQL store has put in blocks, and not retried since.
        self.in_blocks = set()
        # The situations that the calls have met.
        self.met = Counter()
        self._ids, self._salt = Random(0), secrets.token_hex(6)

    def count_if(self, situation, happened=True):
        self.met[situation] += bool(happened)

    def chance(self, share):
        return self.dice.random() < share

    def one(self, *choices):
        return self.dice.choice(choices)

    def some(self, choices, most=3):
        """At least one, if there is any."""
        return self.dice.sample(choices, min(self.dice.randint(1, most), len(choices)))

    def limit(self):
        return self.one(1, 2, 3, EVERY)

    def instant(self):
        return self.twins.now + self.one(-1000, -1, 0, 0, 0, 1, 1000)

    def when(self):
        return self.one(When(0), When(0), When(1), When(1000), When(self.instant(), False))

    def new_node(self):
        manifest = self.one("all", "all", "all", "some")
        self.nodes.append(Node(f"{self.one(*JOBS)}/{len(self.nodes)}", manifest, 10_000))
        return self.nodes[-1]

    def living(self):
        alive = {node.id for node in self.model.members().nodes if node.state == "alive"}
        return [node for node in self.nodes if node.id in alive]

    def node(self):
        living = self.living()
        return self.one(*(living if living and self.chance(0.8) else self.nodes))

    def runs(self, state=None):
        return self.model.runs(None, state, None, EVERY)

    def history(self):
        return [run for run in self.runs() if run.state in FINISHED_STATES]

    def run_id(self):
        return self.one("unknown", *(run.id for run in self.runs(self.one(None, "running"))))

    def position(self):
        return self.one(None, *((run.due, run.id) for run in self.runs()))

    def records(self):
        """Of jobs, and of dynamic schedules."""
        return [each for job in JOBS for each in self.model.schedules(job, "", EVERY)]

    def job_and_key(self):
        keyed = [(run.job, run.key) for run in self.runs(self.one("pending", "running")) if run.key]
        return self.one((self.one(*JOBS), self.one(*KEYS)), *keyed)

    def new_run(self, job, key):
        # Ids sort alike in every replay, yet differ from those of a shared server's other tests.
        run_id = new_run_id(self.twins.now, self._ids)[:17] + self._salt
        return Run(
            run_id,
            job,
            self.instant(),
            self.one(*QUEUES),
            self.instant(),
            shard=0 if key else self.one(0, 0, 1),
            shards=self.one(1, 2),
            key=key,
            failover=self.chance(0.5),
            payload=self.one(None, "{}", '{"a": ",\\"due\\":1"}'),
            meta=self.one(None, *TEXTS),
        )

    def ended(self, run):
        state = self.one("succeeded", "failed", *FINISHED_STATES)
        return replace(
            run,
            state=state,
            finished=self.twins.now,
            reason=self.one(None, *TEXTS),
            error=self.one(None, *TEXTS),
            result=self.one(None, '"done"'),
            output=self.one(None, "", *TEXTS),
            dead_letter=state == "failed" and self.chance(0.5),
        )

    def returned(self, run):
        return replace(
            run,
            state="pending",
            node=None,
            started=None,
            finished=None,
            dead_letter=False,
            queue=self.one(*QUEUES),
            ready_at=self.instant(),
            failures=run.failures + self.one(0, 1),
            deaths=run.deaths + self.one(0, 1),
            reason=self.one(None, *TEXTS),
        )

    def held(self):
        """Runs as their claims gave them, some of which have since ended or passed on."""
        current = {(run.id, run.token) for run in self.runs("running")}
        live = {run.id for run in self.runs("running")}
        fresh = [run for run in self.claims if (run.id, run.token) in current]
        stale = [run for run in self.claims if run.id in live and run not in fresh]
        chosen = self.some(fresh, 2) + self.some(self.one([], self.claims, stale, stale), 1)
        runs = list({run.id: run for run in chosen}.values())
        self.count_if("a stale token of a run that is running again", set(runs) & set(stale))
        return runs

    def new_entry(self):
        return KvEntry(self.one(*BUCKETS), self.one("", *KEYS), self.one(None, "", *TEXTS))

    def new_entries(self):
        return [self.new_entry() for _ in range(self.one(0, 1, 2, 4))]

    def messages(self):
        return [
            Envelope(self.one(*JOBS), self.one(*TEXTS), self.one("", "", *KEYS))
            for _ in range(self.one(0, 1, 2, 4))
        ]

    def effects(self):
        runs = tuple(self.new_run(self.one(*JOBS), None) for _ in range(self.one(0, 0, 1)))
        return Effects(tuple(self.messages()), tuple(self.new_entries()), runs)

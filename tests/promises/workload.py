"""An application in two releases, drawn from a seed. Its handlers write the ledger."""

import asyncio
from dataclasses import dataclass, field
from random import Random

from onbeat import Cancelled, LeaseLost, RetryLater, Scheduler, current_run
from onbeat._runner.context import attempt_of

BOTH = (1, 2)
# It comes in bursts, so that nodes prefetch it.
QUICK_TASK = "ping"
# In seconds.
EXPIRES, HOLD, MAX_DELAY, UNIQUE_FOR = 1, 1.5, 0.5, 8
JOINED_EVERY = 3
# The tasks of a batch's members, and of its `then`.
MEMBER, THEN = "thumbnail", "album"
# The partition that has most of the runs.
NOISY = "noisy"


@dataclass(frozen=True)
class Shape:
    """A job, or if nothing schedules it, a task."""

    name: str
    options: dict = field(default_factory=dict)
    # Options that only the second release has.
    changes: dict = field(default_factory=dict)
    releases: tuple[int, ...] = BOTH
    # A method of `Handlers`, and the most seconds that it takes.
    handler: str = "cooperative"
    takes: float = 0
    # How clients call a task, as `Clients` describes. Nobody calls one with None.
    calls: str | None = "plain"

    @property
    def is_task(self):
        return not {"every", "after"} & self.options.keys()

    @property
    def fails_over(self):
        return self.options.get("failover", self.is_task)

    @property
    def names(self):
        return {self.name, self.name_in(2)}

    @property
    def intervals(self):
        """The seconds between its windows in each release, if those lie on a grid."""
        if isinstance(self.options.get("after"), list):
            return JOINED_EVERY, JOINED_EVERY
        if "every" not in self.options or "mode" in self.options:
            return ()
        return tuple(self.options_in(release)["every"] for release in BOTH)

    def name_in(self, release):
        return self.options_in(release)["name"]

    def options_in(self, release):
        return {"name": self.name} | self.options | (self.changes if release == 2 else {})


@dataclass(frozen=True)
class Workload:
    shapes: list[Shape]
    node_timeout: float
    workers: int

    @classmethod
    def draw(cls, seed, *, share=0.5, transactions=True):
        """Leaving some jobs out lets the faults of each seed meet the others more often."""
        random = Random(f"workload {seed}")
        paying = "transacting" if transactions else "cooperative"
        groups = [group for group in _groups(random, paying) if random.random() < share]
        shapes = [shape for group in [_always(random, paying), *groups] for shape in group]
        return cls(shapes, node_timeout=3, workers=random.choice([2, 4, 16]))

    def shape_of(self, job):
        return next(shape for shape in self.shapes if job in shape.names)

    def declared_by(self, release):
        shapes = [each for each in self.shapes if release in each.releases]
        return {name for each in shapes for name in (each.name, each.name_in(release))}

    def application(self, release, handlers, store, **options):
        drawn = {"node_timeout": self.node_timeout, "workers": self.workers}
        app = Scheduler(store, shutdown_grace="1s", retire_after="4s", **drawn | options)
        for shape in self.shapes:
            if release in shape.releases:
                declare(app, shape, release, handlers)
        return app


def declare(app, shape, release, handlers):
    options, work = shape.options_in(release), getattr(handlers, shape.handler)

    def plain(number: int = 0):
        return work(shape.takes)

    async def coroutine(number: int = 0):
        await work(shape.takes)

    def notified(run_id: str):
        work(shape.takes)

    def paying(number: int = 0):
        work(shape.takes)

    kinds = {"awaiting": coroutine, "notified": notified, "transacting": paying}
    handler = kinds.get(shape.handler, plain)
    if options.pop("hooks", False):
        options |= {"before_window": plain, "after_window": plain}
    if shape.is_task:
        return app.task(**options)(handler)
    if "every" in options:
        return app.every(options.pop("every"), **options)(handler)
    return app.job(**options)(handler)


def _always(random, paying):
    return [
        Shape("tick", {"every": 1, **_policies(random)}, takes=random.choice([0, 0, 0.5])),
        Shape("pay", {"retries": 2, "backoff": "300ms"}, handler=paying, takes=1.5),
        # No release has a handler for it.
        Shape("stranger", releases=()),
    ]


def _groups(random, paying):
    def job(name, every, takes, handler="cooperative", changes=None, releases=BOTH, **options):
        options = _policies(random) | ({"every": every} if every else {}) | options
        if "mode" in options and options["missed"] == "all":
            options["missed"] = "latest"  # It has no windows to catch up on.
        return Shape(name, options, changes or {}, releases, handler, takes)

    strategy = random.choice(["balanced", "average", "rotate"])
    return [
        [job("report", 3, 2.5)],
        [job("export", 5, 4, "stubborn")],
        [job("probe", 2, 1.5, "awaiting", timeout="1s")],
        [
            job("billing", 4, 1.5, paying, {"shards": 4}, shards=3, strategy=strategy),
            job("digest", None, 0.2, after="billing"),
        ],
        [job("closing", 5, 0.6, shards=2, hooks=True, overlap=random.choice(["skip", "queue"]))],
        [job("poll", 1, 1, mode="after-finish", overlap="skip")],
        [job("sweep", 2, 1, changes={"name": "tidy", "aliases": ["sweep"]})],
        [job("sync", 2, 0.5, changes={"every": 3})],
        [job("legacy", 2, 0.5, releases=(1,))],
        [Shape("mail", _without_failover(random), handler="awaiting", takes=1)],
        [Shape("resize", {"concurrency": 2}, takes=1)],
        [Shape("refund", releases=(2,), handler=paying, takes=0.5)],
        [Shape(QUICK_TASK, handler="stalling", takes=0.01)],
        *_flow_control_groups(random, job("stagger", 2, 0.3, jitter="5s")),
        [
            job("orders", JOINED_EVERY, 1),
            job("returns", JOINED_EVERY, 4),
            job("reconcile", None, 0.2, after=["orders", "returns"]),
        ],
        [
            Shape(MEMBER, _without_failover(random), handler="answering", takes=1, calls=None),
            Shape(THEN, takes=0.2, calls=None),
            Shape("onboard", {"retries": 2, "backoff": "300ms"}, handler="stepping", takes=1),
        ],
    ]


def _flow_control_groups(random, with_jitter):
    retried = {"retries": 2, "backoff": "300ms"}
    per_tenant = {"partition_concurrency": 2, "partition_rate": "3/s"}
    renamed = {"name": "posting", "aliases": ["entry"]}
    told = {"on_failure": "notify", **_without_failover(random)}
    return [
        [
            Shape("call", {"rate": "3/s", **retried}, handler="throttled", takes=0.2),
            Shape("import", per_tenant, takes=1, calls="partitioned"),
        ],
        [
            Shape("entry", {"ordered": True, **retried}, renamed, takes=0.4, calls="ordered"),
            Shape("render", {"concurrency": 1}, takes=0.5, calls="tenants"),
        ],
        [
            Shape("push", {"concurrency": 1, **retried}, takes=1.5, calls="expiring"),
            Shape("lapse", releases=(), calls="expiring"),
            Shape("index", takes=0.2, calls="debounced"),
            Shape("welcome", takes=0.5, calls="unique"),
        ],
        [
            Shape("charge", told, takes=1),
            Shape("notify", handler="notified", calls=None),
            with_jitter,
        ],
    ]


def _without_failover(random):
    return {"failover": False, "retries": random.choice([0, 0, 1]), "backoff": "300ms"}


def _policies(random):
    return {
        "failover": random.random() < 0.6,
        "missed": random.choice(["skip", "latest", "latest", "all"]),
        "overlap": random.choice(["skip", "queue", "allow"]),
        "retries": random.choice([0, 0, 1]),
        "backoff": "300ms",
    }


class Declined(Exception):
    pass


class Handlers:
    """Each takes a time, and now and then fails, as the attempt's id and token decide."""

    def __init__(self, record, apply_effect):
        self._record = record
        self._apply_effect = apply_effect

    def cooperative(self, takes):
        with _Attempt(self._record, takes) as seconds:
            current_run().sleep(seconds)

    def stalling(self, takes):
        """One run in ten takes a hundred times as long."""
        self.cooperative(takes * (100 if Random(current_run().id).random() < 0.1 else 1))

    notified = cooperative

    def answering(self, takes):
        self.cooperative(takes)
        return current_run().token

    def stepping(self, takes):
        """Returns the token of the attempt that did its first step."""

        def first():
            # It does not look for a stop, so its result may come from a stale node.
            attempt_of(run).clock.sleep(seconds)
            return run.token

        with _Attempt(self._record, takes) as seconds:
            run = current_run()
            token = run.step("first", first)
            run.step("second", run.sleep, seconds)
            return token

    def throttled(self, takes):
        """One attempt in eight is told to come back later."""
        with _Attempt(self._record, takes) as seconds:
            run = current_run()
            run.sleep(seconds)
            if Random(f"{run.token} {run.id}").random() < 1 / 8:
                raise RetryLater(HOLD, hold="task")

    def stubborn(self, takes):
        """Never asks whether it should stop."""
        with _Attempt(self._record, takes) as seconds:
            attempt_of(current_run()).clock.sleep(seconds)

    async def awaiting(self, takes):
        with _Attempt(self._record, takes) as seconds:
            await asyncio.sleep(seconds)

    def transacting(self, takes):
        self.cooperative(takes)
        with current_run().transaction() as connection:
            self._apply_effect(connection, current_run().id)


class _Attempt:
    def __init__(self, record, takes):
        self._record, self._takes, self._run = record, takes, current_run()
        self._random = Random(f"{self._run.id} {self._run.token}")

    def __enter__(self):
        self._record("started", self._run)
        return round(self._takes * self._random.random() ** 2, 3)

    def __exit__(self, kind, error, trace):
        if isinstance(error, Cancelled | LeaseLost | asyncio.CancelledError):
            self._record("stopped", self._run)
        elif isinstance(error, RetryLater):
            self._record("postponed", self._run)
        elif error is None and self._random.random() < 0.1:
            self._record("failed", self._run)
            raise Declined
        elif error is None:
            self._record("finished", self._run)

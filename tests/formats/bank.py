"""A second application in the saved stores, with what format 2 has added to them.

Those stores stay as they are, so a change here must leave the present declarations alone.
"""

import logging
from contextvars import Context, ContextVar
from types import SimpleNamespace

import msgspec

from onbeat import RetryLater, current_run
from onbeat.triggers import Cron, Every

NAMESPACE = "bank"
FIRST_FORMAT = 2
SAVED_AT = 65

tenant = ContextVar("tenant")
log = logging.getLogger("bank")


def declare(cluster, calls, *, stuck=False, **settings):
    """Each call is noted in `calls`. With `stuck`, some handlers fail or never end."""
    app = cluster.app(node_timeout="30s", carry=[tenant], **settings)
    app._producer.clock.wall = cluster._store_now

    def note(*details):
        calls.append([current_run().job, int(cluster.seconds(cluster.now)), *details])

    @app.task(rate="2/100s", partition="{account}")
    def sync(account: str):
        note(account)

    @app.task(partition="{account}", ordered=True, retries=1, backoff="90s")
    def post(account: str, cents: int):
        if stuck and cents == 1:
            raise ConnectionError("the books are away")
        note(cents)

    @app.task
    def fetch():
        if stuck:
            raise RetryLater("100s", hold="task")
        note()

    @app.task
    def tell(run_id: str):
        note(tenant.get())

    @app.task(on_failure=tell, failover=False, keep_logs=True)
    def wire():
        log.warning("sending")
        current_run().sleep("1h")

    @app.task(keep_logs=True)
    def onboard():
        run = current_run()
        run.step("account", note, "account")
        if stuck:
            run.sleep("1h")
        run.step("mail", note, tenant.get(), run.meta)

    @app.task
    def square(number: int) -> int:
        return number * number

    @app.task
    def total():
        note(list(current_run().batch.results()))

    @app.task
    def plain(label: str):
        note(label)

    app.cron("0 0 1-7 * mon", name="orders", dialect="celery")(note)
    app.every("1m", name="early", jitter="2s")(lambda: None)
    app.every("1m", name="late", retries=1, backoff="40s")(lambda: 1 / (not stuck))
    app.job(name="reconcile", after=["early", "late"])(note)
    tasks = sync, post, fetch, wire, onboard, square, total, plain
    return SimpleNamespace(app=app, **{task.name: task for task in tasks})


def fill(cluster):
    """Leave each feature half done, with a node that dies in mid-run. Returns the calls."""
    calls, admin = [], cluster.admin.acting_as("operator")
    bank = declare(cluster, calls, stuck=True, node_name="killed")
    node = cluster.start(bank.app)
    admin.override("square", concurrency=3)
    admin.pause("sync", partition="closed")
    # So that the node has heard of the pause, which on a polled store takes a beat.
    node.engine.heartbeat.wakeup.set()
    cluster.advance(0)
    for account in ("a", "a", "a", "closed"):
        bank.sync.enqueue(account)
    for cents in (1, 2, 3):
        bank.post.enqueue("a", cents)
    bank.fetch.enqueue()

    def for_acme():
        tenant.set("acme")
        bank.wire.enqueue()
        bank.onboard.using(meta={"user": "ada"}).enqueue()

    Context().run(for_acme)
    members = (bank.square.using(delay=40 * n).prepare(n) for n in range(4))
    bank.app.batch(members, then=bank.total.prepare(), key="squares")
    bank.plain.using(key="welcome", unique_for="1d").enqueue("unique")
    bank.plain.using(delay="70s", expires="5s").enqueue("expired")
    bank.plain.schedule(Every("50s"), key="paused", args=["paused"])
    bank.plain.schedule(Cron("cron(2 0 * * ? *)"), key="aws", args=["aws"])
    bank.plain.pause_schedule("paused")
    cluster.advance(SAVED_AT - 5)
    bank.plain.using(key="doc", delay="30s", max_delay="45s").enqueue("first edit")
    cluster.advance(5)
    node.kill()
    return calls


def read_everything(cluster):
    """As plain data."""
    admin = cluster.admin
    (onboarding,) = admin.runs(job="onboard")
    records = {
        "jobs": admin.jobs(),
        "runs": admin.runs(limit=1000),
        "queues": admin.queues(),
        "schedules": admin.schedules("plain"),
        "batches": admin.find_batches().items,
        "steps": admin.steps(onboarding.id),
        "changes": admin.changes(),
    }
    return msgspec.json.decode(msgspec.json.encode(records))

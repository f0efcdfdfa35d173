"""The application whose stores are kept in tests/data/stores, and all that can be read of them.

Those stores stay as they are, so a change here must leave the present declarations alone.
"""

from datetime import timedelta
from types import SimpleNamespace

import msgspec

from onbeat import current_run, metrics
from onbeat.triggers import At, CalendarEvery, Cron, DailyEvery, Dates, Every, Weekdays
from tests.support.cluster import START

NAMESPACE = "shop"
LOCK = "year end"
# Seconds from the start until the store was saved.
SAVED_AT = 65


def declare(cluster, calls, *, stuck=False, **settings):
    """Each call is noted in `calls`. With `stuck`, the slow handlers never end."""
    app = cluster.app(node_timeout="30s", labels={"zone": "a"}, capacity=2, **settings)

    def note(*details):
        run = current_run()
        calls.append([run.job, cluster.seconds(run.due), run.shard, *details])

    def slow():
        current_run().progress(3, 10)
        if stuck:
            current_run().sleep("1h")
        note()

    def count():
        state = current_run().state
        state["count"] = state.get("count", 0) + 1
        note(state["count"], current_run().parameter)

    holidays = Dates("2030-12-25") | Weekdays("SUN")
    app.every("20s", name="tick", missed="all", group="clock", description="é🕗")(count)
    app.cron("0/30 * * ? * MON", name="quartz", timezone="Asia/Tokyo", exclude=holidays)(note)
    app.every("25s", name="paced", mode="after-finish", times=4)(note)
    app.job(At(START + timedelta(seconds=5)), At(START + timedelta(seconds=95)), name="twice")(note)
    app.job(CalendarEvery(months=1, start=START), name="monthly", aliases=["old name"])(note)
    lock = app.lock("till", at_most="30s")
    app.job(DailyEvery("1m", between=("00:00", "12:00")), name="mornings", lock=lock)(note)
    regions = [{"region": "eu"}, {"region": "us"}]
    app.every("30s", name="sharded", shards=regions, prefer={"zone": "a"}, after_window=note)(count)
    app.job(name="downstream", after="sharded")(note)
    app.every("1m", name="everywhere", shards="per-node")(note)
    app.every("1m", name="resumable", failover=True)(slow)
    app.every("1m", name="fragile")(slow)
    for name in ("paused", "overridden", "grouped"):
        app.every("1m", name=name, group=name)(note)
    app.job(Cron("0 3 * * *"), name="nightly")(note)

    @app.task(retries=1, backoff="40s")
    def charge(order: int, card: str = "good") -> dict[str, int]:
        note(order)
        if card != "good" and stuck:
            raise ValueError(f"the card is {card}")
        return {"charged": order}

    @app.task
    def remind(customer: str):
        count()

    @app.task
    def double(number: int) -> int:
        return 2 * number

    export = app.task(slow, name="export")
    return SimpleNamespace(app=app, charge=charge, remind=remind, double=double, export=export)


def fill(cluster):
    """Leave every kind of record, with a node that dies in mid-run. Returns the calls."""
    calls, admin = [], cluster.admin.acting_as("operator")
    leaver = cluster.start(declare(cluster, calls, node_name="left").app)
    leaver.begin_stop()
    shop = declare(cluster, calls, stuck=True, node_name="killed")
    node = cluster.start(shop.app)
    admin.pause("paused")
    admin.pause(group="grouped")
    admin.override("overridden", "every 45s", require={"zone": "a"})
    admin.drain("left")
    admin.put_job("backup", {"every": "1m", "command": "true", "env": {"MODE": "full"}})
    shop.remind.schedule(Every("30s"), key="customer 7", args=["Ann"], missed="all")
    shop.charge.enqueue(1)
    shop.charge.using(key=2).enqueue(2, "stolen")
    shop.charge.using(key=3, delay="80s").enqueue(0)
    shop.charge.using(key=3, delay="80s", priority=5).enqueue(3)
    shop.charge.using(delay="50s").enqueue(4, "expired")
    shop.export.using(key="all").enqueue()
    # The lost call makes these outcomes wait for each other, so they share a block of the history.
    shop.app.enqueue_many(shop.double.using(delay="7s").prepare(number) for number in range(8))
    node.link.lose("request", "complete", when=lambda runs, *_: runs[0].job == "double")
    cluster.advance(SAVED_AT - 1)
    shop.export.using(key="all").enqueue()
    cluster.advance(1)
    node.kill()
    admin.run_now("resumable")
    admin.backfill("nightly", START - timedelta(days=2), START)
    return calls


def read_everything(cluster, locks):
    """As plain data."""
    admin = cluster.admin
    records = {
        "jobs": admin.jobs(),
        "shards": admin.shards("sharded"),
        "runs": admin.runs(limit=1000),
        "queues": admin.queues(),
        "nodes": admin.nodes(ended=True),
        "schedules": admin.schedules("remind"),
        "changes": admin.changes(),
        "stored jobs": [admin.stored_jobs()],
        "activity": admin.activity().periods[-2:],
        "totals": [
            {
                f"{sample.name}{sorted(sample.labels.items())}": sample.value
                for family in metrics.collector(admin).collect()
                for sample in family.samples
                if sample.name.endswith(("_total", "_count", "_sum")) and sample.value
            }
        ],
        "locks": locks.records(),
    }
    return msgspec.json.decode(msgspec.json.encode(records))

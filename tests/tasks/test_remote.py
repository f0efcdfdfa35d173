"""`app.remote(name)`: a producer that has none of the task's code."""

import asyncio
from contextlib import closing
from datetime import date
from decimal import Decimal

import pytest
from sqlalchemy import NullPool
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from onbeat import ConfigError, RunFailed, Scheduler, current_run
from onbeat.testing import Harness
from onbeat.triggers import Every
from tests.support.cluster import Cluster
from tests.tasks.shop import on, open_shop


@pytest.fixture
def cluster(namespace):
    with closing(Cluster("memory://", namespace)) as cluster:
        yield cluster


def worker(cluster, name="billing.charge", **options):
    app = cluster.app()

    @app.task(name=name, **options)
    def charge(invoice: int, amount: Decimal = Decimal(1), day: date | None = None) -> Decimal:
        cluster.labels.append((invoice, amount, day, current_run().partition))
        return amount

    app.cron("0 8 * * *", name="report")(lambda: None)
    return cluster.start(app)


def test_it_is_enqueued_scheduled_and_cancelled_as_any_task(cluster):
    worker(cluster, priority=3, partition="{invoice}")
    producer = cluster.app()
    charge = producer.remote("billing.charge")
    handle = charge.using(delay="1s").enqueue(
        invoice=1, amount=Decimal("9.90"), day=date(2030, 1, 7)
    )
    producer.enqueue_many([charge.using(delay="2s").prepare(2, "5")])
    charge.schedule(Every("3s", times=1), key="k", args={"invoice": 3})
    charge.using(key=4, delay="1s").enqueue(4)
    assert charge.cancel(4)
    cluster.advance("5s")
    assert cluster.labels == [
        (1, Decimal("9.90"), date(2030, 1, 7), "1"),
        (2, 5, None, "2"),
        (3, 1, None, "3"),
    ]
    assert charge.handle(handle.id).result() == "9.90"


def test_mistakes_are_refused_before_anything_is_stored(cluster):
    worker(cluster, partition="{invoice}", ordered=True)
    app = cluster.app()
    charge = app.remote("billing.charge")
    for call, message in [
        (lambda: app.remote("billing.chrage").enqueue(1), "did you mean 'billing.charge'"),
        (lambda: app.remote("report").enqueue(), "is a scheduled job"),
        (lambda: charge.enqueue(invoce=1), "'invoce' is unknown"),
        (lambda: charge.schedule(Every("1h"), key=1), "'invoice' is missing"),
        (lambda: charge.enqueue(1, amount=2), "all by name, or all by position"),
        (lambda: charge.enqueue(object()), "do not fit"),
        (lambda: charge.enqueue(1, [float("inf")]), "Out of range float"),
        (lambda: charge.enqueue(1), "give the partition"),
        (lambda: charge(1), "has no code in this program"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()
    assert cluster.admin.runs() == []


def test_a_value_of_the_wrong_type_fails_its_run_without_retries(cluster):
    worker(cluster, retries=3)
    handle = cluster.app().remote("billing.charge").enqueue(invoice="seven")
    cluster.advance("3s")
    with pytest.raises(RunFailed, match="invoice"):
        handle.result()
    assert cluster.admin.run(handle.id).attempt == 1


def test_it_may_come_before_the_first_node_and_outlast_a_rename(cluster):
    old = cluster.app().remote("charge")
    old.using(key=1, delay="10s").enqueue(1)
    old.enqueue(2)
    worker(cluster, aliases=["charge"])
    old.enqueue(3)
    cluster.app().remote("billing.charge").using(key=1, delay="10s").enqueue(4)
    cluster.advance("20s")
    assert [each[0] for each in cluster.labels] == [2, 3, 4]


def test_a_producer_of_another_application_needs_no_namespace(tmp_path):
    url = f"sqlite:///{tmp_path / 'shop.db'}"
    billing, site = Scheduler(url), Scheduler(url)
    billing._application.name, site._application.name = "billing", "site"
    billing.task(lambda: 7, name="charge")
    with billing, site.admin:
        assert site.remote("charge").enqueue().result("30s") == 7


def test_a_harness_records_the_call():
    app = Scheduler("memory://")
    app.task(lambda: None, name="own")
    with Harness(app) as cluster:
        app.remote("billing.charge").enqueue(invoice=7)
        assert [run.arguments for run in cluster.runs("billing.charge")] == ['{"invoice":7}']


@on("postgresql", "sqlite")
def test_it_joins_an_async_session(store_url, namespace):
    with open_shop(store_url, namespace) as shop, closing(Cluster(store_url, namespace)) as cluster:
        worker(cluster)
        driver = {"postgresql": "asyncpg", "sqlite": "aiosqlite"}[shop.kind]
        address = shop.address.set(drivername=f"{shop.kind}+{driver}")
        charge = cluster.app().remote("billing.charge")

        async def main():
            async with AsyncSession(create_async_engine(address, poolclass=NullPool)) as session:
                for invoice, end in ((1, session.rollback), (2, session.commit)):
                    await charge.using(connection=session).aenqueue(invoice)
                    await end()

        asyncio.run(main())
        cluster.advance("3s")
        assert [each[0] for each in cluster.labels] == [2]

"""A large backlog goes round every kind of store and through a backup, and nothing changes."""

from contextlib import ExitStack

import pytest

from onbeat import Admin, Scheduler
from onbeat._shared import catalog
from tests.transfer.listings import listed


def fill(url, namespace, count):
    app = Scheduler(url, namespace=namespace)

    @app.task(name="mail")
    def mail(number: int): ...

    @app.task(name="post", partition="{account}", ordered=True)
    def post(account: int, number: int): ...

    def call(number):
        if number % 10 == 0:
            return post.prepare(number % 70, number)
        if number % 10 == 1:
            return mail.using(key=number, priority=3, delay="1h", expires="1h").prepare(number)
        return mail.prepare(number)

    jobs = app._registry.local_jobs()
    catalog.declare(app.admin._context.store, jobs.id, jobs.manifest)
    app.enqueue_many(map(call, range(count)))
    return app.admin


@pytest.mark.parametrize("count", [2500, pytest.param(100_000, marks=pytest.mark.matrix)])
@pytest.mark.timeout(300)
def test_round_all_five_kinds(
    count, postgres, mariadb, redis_server, zookeeper, tmp_path, namespace
):
    urls = [postgres.url, redis_server.url, mariadb.url, f"{zookeeper.url}?max_pending=100000"]
    with ExitStack() as stack:
        source = stack.enter_context(fill(f"sqlite:///{tmp_path}/first.db", namespace, count))
        before = listed(source._context.store)
        assert len(before["runs"]) == count
        for url in urls:
            target = stack.enter_context(Admin(url, namespace=namespace))
            assert source.copy_to(target).pending == count
            source = target
        source.backup(tmp_path / "backup.jsonl")
        last = stack.enter_context(Admin(f"sqlite:///{tmp_path}/last.db", namespace=namespace))
        last.restore(tmp_path / "backup.jsonl")
        assert listed(last._context.store) == before

"""`carry` and `meta`: what reaches a run beside its arguments, and reaches no other."""

import asyncio
import json
from contextvars import Context, ContextVar
from datetime import date
from uuid import uuid4

import pytest

from onbeat import ConfigError, Scheduler, current_run
from onbeat.testing import Harness, fake_run
from onbeat.triggers import Every
from tests.support.waiting import wait_for

tenant = ContextVar("tenant", default="nobody")


def as_tenant(value, call, *args):
    def inside():
        tenant.set(value)
        return call(*args)

    return Context().run(inside)


@pytest.fixture
def app(namespace):
    return Scheduler("memory://", namespace=namespace, carry=[tenant], workers=1, async_workers=1)


def test_a_value_reaches_retries_and_all_that_the_run_leads_to(any_store_url, namespace):
    app, seen, value = Scheduler(any_store_url, namespace=namespace, carry=[tenant]), [], uuid4()

    def note():
        seen.append((current_run().job, tenant.get(), current_run().meta))

    @app.task
    async def follow(run_id: str = ""):
        note()

    @app.task(retries=1, backoff=0, on_failure=app.task(note_failure(note), name="tell"))
    def charge():
        note()
        if current_run().attempt == 2:
            app.batch([follow.prepare()], then=follow.prepare()).wait("30s")
        raise OSError

    with app:
        handle = as_tenant(value, charge.using(meta={"via": ["api"]}).enqueue)
        wait_for(lambda: len(seen) == 5, "the five attempts")
        record = app.admin.run(handle.id)
    assert sorted(seen, key=lambda each: each[0]) == [
        *[("charge", value, {"via": ["api"]})] * 2,
        *[("follow", value, {})] * 2,
        ("tell", value, {}),
    ]
    assert (record.meta, json.loads(record.carried)) == ('{"via":["api"]}', {"tenant": str(value)})


def note_failure(note):
    def tell(run_id: str):
        note()

    return tell


@pytest.mark.parametrize("kind", ["plain", "coroutine", "isolated"])
def test_no_value_reaches_the_next_run_in_the_same_slot(app, kind):
    def plain() -> str:
        seen = tenant.get()
        tenant.set("left behind")
        return seen

    async def coroutine() -> str:
        return plain()

    task = app.task(coroutine if kind == "coroutine" else plain, isolate=kind == "isolated")
    count = 2 if kind == "isolated" else 50
    handles = [
        each for _ in range(count) for each in (as_tenant("a", task.enqueue), task.enqueue())
    ]

    async def main():
        tenant.set("the starter's")
        async with app:
            return [await handle.aresult("30s") for handle in handles]

    assert asyncio.run(main()) == ["a", "nobody"] * count


def test_each_call_has_the_value_of_its_own_moment_and_a_schedule_has_none(app):
    seen = []

    @app.middleware
    def note(run):
        seen.append((run.key, tenant.get()))
        yield

    task = app.task(lambda: None, name="work")
    with Harness(app) as cluster:
        app.enqueue_many([as_tenant(each, task.using(key=each).prepare) for each in "ab"])
        for each in "cd":
            as_tenant(each, task.using(key="debounced", delay="1s", max_delay="5s").enqueue)
        as_tenant("e", lambda: task.schedule(Every("10s", times=1), key="window"))
        cluster.advance("10s")
    assert sorted(seen) == [("a", "a"), ("b", "b"), ("debounced", "d"), ("window", "nobody")]


def test_an_operators_retry_keeps_both_and_a_handler_cannot_change_them(app):
    seen = []

    @app.task
    def work():
        seen.append((tenant.get().copy(), current_run().meta))
        tenant.get()["id"] = current_run().meta["n"] = 2
        raise OSError

    with Harness(app) as cluster:
        handle = as_tenant({"id": 1}, work.using(meta={"n": 1}).enqueue)
        cluster.advance(0)
        cluster.admin.retry(handle.id)
        cluster.advance("1s")
    assert seen == [({"id": 1}, {"n": 1})] * 2


def test_what_would_not_arrive_the_same_is_refused_at_the_enqueue(app):
    task = app.task(lambda: None, name="work")
    for value in (date(2030, 1, 7), (1, 2), object()):
        with pytest.raises(ConfigError, match="variable 'tenant' cannot be kept as JSON"):
            as_tenant(value, task.enqueue)
        with pytest.raises(ConfigError, match="meta cannot be kept as JSON"):
            task.using(meta={"a": value})
    with pytest.raises(ConfigError, match="give a dict"):
        task.using(meta="api")
    with pytest.raises(ConfigError, match="are named 'tenant'"):
        Scheduler("memory://", carry=[tenant, ContextVar("tenant")])
    assert app.admin.runs() == []


def test_a_fake_run_has_them_too():
    with fake_run(arguments={"a": 1}, meta={"b": 2}, resources={"c": 3}) as run:
        assert (run.arguments, run.meta, run.resources) == ({"a": 1}, {"b": 2}, {"c": 3})

"""A step that has finished is not run again by a later attempt."""

from dataclasses import dataclass
from datetime import date

import pytest
from msgspec.structs import replace

from onbeat import Cancelled, ConfigError, LeaseLost, RetryLater, Scheduler, current_run
from onbeat._core.batches import VALUES_BUCKET
from onbeat.testing import Harness, fake_run


@dataclass
class Account:
    token: int
    opened: date


class Onboarding:
    """Its task has two steps, and calls `between` between them."""

    def __init__(self, cluster, between=lambda run: None, app_options=None, **options):
        self.calls, self.accounts = [], []
        self.app = cluster.app(**app_options or {})

        def create_account(user: int) -> Account:
            self.calls.append("account")
            return Account(current_run().token, date(2030, 1, user))

        @self.app.task(**options)
        def onboard(user: int = 1) -> None:
            run = current_run()
            self.accounts.append(run.step("account", create_account, user=user))
            between(run)
            run.step("mail", self.calls.append, "mail")

        self.task = onboard

    def assert_each_step_ran_once(self, attempts):
        assert self.calls == ["account", "mail"]
        assert self.accounts == [Account(self.accounts[0].token, date(2030, 1, 1))] * attempts


def first_raises(error):
    def between(run):
        if run.attempt == 1:
            raise error

    return between


def first_is_slow(run):
    run.sleep(60 if run.attempt == 1 else 0)


@pytest.mark.parametrize("error", [ValueError("no mail"), RetryLater("1s")], ids=repr)
def test_a_step_survives_a_retry(cluster, error):
    onboarding = Onboarding(cluster, first_raises(error), retries=1, backoff="1s")
    handle = onboarding.task.enqueue()
    cluster.start(onboarding.app)
    cluster.advance("2s")
    onboarding.assert_each_step_ran_once(attempts=2)
    steps = [(step.name, step.attempt) for step in cluster.admin.steps(handle.id)]
    assert steps == [("account", 1), ("mail", 2)]


def test_a_step_survives_an_operators_retry_and_is_deleted_with_its_run(cluster):
    onboarding = Onboarding(cluster, first_raises(ValueError("no mail")))
    handle = onboarding.task.enqueue()
    cluster.start(onboarding.app)
    cluster.admin.retry(handle.id)
    cluster.advance("1s")
    onboarding.assert_each_step_ran_once(attempts=2)
    cluster.admin.discard(handle.id)
    assert cluster.store.kv_entries(VALUES_BUCKET, "", 1) == []


def test_a_step_survives_its_node(cluster):
    onboarding = Onboarding(cluster, first_is_slow, {"node_timeout": "2s"})
    onboarding.task.enqueue()
    cluster.start(onboarding.app).kill()
    cluster.start(onboarding.app)
    cluster.advance("6s")
    onboarding.assert_each_step_ran_once(attempts=2)


def test_a_stale_node_cannot_store_a_step(memory_cluster):
    app, errors = memory_cluster.app(), []

    def overtaken() -> int:
        run = memory_cluster.store.run(current_run().id)
        memory_cluster.store.complete([replace(run, state="lost", finished=run.started)])
        return 1

    @app.task
    def work():
        with pytest.raises(LeaseLost) as error:
            current_run().step("step", overtaken)
        errors.append(error)

    handle = work.enqueue()
    memory_cluster.start(app)
    assert (len(errors), memory_cluster.admin.steps(handle.id)) == (1, [])


@pytest.mark.parametrize("what", ["request", "reply"])
def test_an_outage_does_not_repeat_a_step(memory_cluster, what):
    onboarding = Onboarding(memory_cluster)
    lost = memory_cluster.start(onboarding.app).link.lose(what, "write_kv_for")
    onboarding.task.enqueue()
    memory_cluster.advance("1s")
    onboarding.assert_each_step_ran_once(attempts=len(lost))


def test_steps_go_when_the_history_loses_their_runs(memory_cluster):
    def between(run):
        if run.key:
            raise ValueError("no mail")

    onboarding = Onboarding(memory_cluster, between, {"history": "1m", "node_timeout": "1m"})
    dead_letter = onboarding.task.using(key="broken").enqueue()
    onboarding.app.enqueue_many(onboarding.task.prepare() for _ in range(120))
    memory_cluster.start(onboarding.app)
    memory_cluster.advance("3m")
    left = memory_cluster.store.kv_entries(VALUES_BUCKET, "", 9)
    assert [entry.key for entry in left] == [f"{dead_letter.id}/account"]


def test_a_debounced_call_does_not_inherit_the_steps_of_the_one_before(memory_cluster):
    onboarding = Onboarding(memory_cluster, first_raises(RetryLater("1h")))
    debounced = onboarding.task.using(key=1, max_delay="1m")
    first = debounced.enqueue(1)
    memory_cluster.start(onboarding.app)
    assert debounced.enqueue(1).id == first.id
    memory_cluster.advance("1s")
    assert onboarding.calls == ["account", "account", "mail"]


def test_a_result_that_would_come_back_different_fails_the_run_for_good(memory_cluster):
    app = memory_cluster.app()
    work = app.task(name="work", retries=3)(lambda: current_run().step("day", lambda: date.min))
    handle = work.enqueue()
    memory_cluster.start(app)
    run = memory_cluster.admin.run(handle.id)
    assert (run.state, run.attempt) == ("failed", 1)
    assert "step 'day' has run, but its result was not kept" in run.reason


def test_a_coroutine_has_steps_of_both_kinds_under_the_harness():
    app, calls = Scheduler("memory://"), []

    async def fetch(number: int) -> tuple[int, int]:
        calls.append("fetch")
        return number, number

    def add(pair: tuple[int, int]) -> int:
        calls.append("add")
        return sum(pair)

    @app.task(retries=1)
    async def work() -> int:
        run = current_run()
        with pytest.raises(ConfigError, match="astep"):
            run.step("blocking", int)
        pair = await run.astep("fetch", fetch, 2)
        total = await run.astep("add", add, pair)
        assert (pair, run.attempt) == ((2, 2), 2)
        return total

    with Harness(app):
        assert (work.enqueue().result(timeout="1m"), calls) == (4, ["fetch", "add"])


def test_a_name_is_used_once_unless_its_step_raised():
    with fake_run() as run:
        with pytest.raises(ValueError, match="invalid literal"):
            run.step("parse", int, "one")
        assert run.step("parse", int, "1") == 1
        with pytest.raises(ConfigError, match="two steps of this attempt are named 'parse'"):
            run.step("parse", int, "1")


def test_a_run_that_is_told_to_stop_begins_no_step():
    with fake_run(cancelled=True) as run, pytest.raises(Cancelled):
        run.step("mail", pytest.fail)

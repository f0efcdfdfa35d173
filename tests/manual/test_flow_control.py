"""The program that the guide to flow control builds does what the guide says."""

import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest

from onbeat import current_run
from onbeat.testing import Harness
from tests.manual.pages import DOCS, run_page

GUIDE = DOCS / "flow-control.md"


class World:
    """Stands for the modules `bank`, `books` and `mail`, and notes when they are called."""

    def __init__(self):
        self.calls, self.refusals, self.cluster = [], set(), None

    def note(self, *call):
        self.calls.append(((self.cluster.now - self.began).total_seconds(), *call))

    def fetch(self, tenant_id, statement):
        self.note(tenant_id, statement)
        status = 429 if self.is_refused((tenant_id, statement)) else 200
        return SimpleNamespace(status=status, headers={"Retry-After": "90"}, body="")

    def post(self, account, cents):
        if self.is_refused(cents):
            raise ConnectionError("the books are away")
        self.note(current_run().partition, cents)

    def is_refused(self, call):
        was_listed = call in self.refusals
        self.refusals.discard(call)
        return was_listed

    def save(self, tenant_id, body):
        pass

    send = reindex = note


@pytest.fixture
def world():
    return World()


@pytest.fixture
def service(world, monkeypatch):
    for name in ("bank", "books", "mail"):
        monkeypatch.setitem(sys.modules, name, world)
    return run_page("flow-control.md", monkeypatch)


@pytest.fixture
def cluster(service, world):
    with Harness(service.app) as world.cluster:
        world.began = world.cluster.now
        yield world.cluster


def test_the_guides_own_test_passes(service, world):
    world.note = lambda *call: None
    service.test_a_quiet_tenant_does_not_wait_for_a_noisy_one()


def test_ten_statements_go_out_in_a_second(service, cluster, world):
    for user_id in range(25):
        service.send_statement.enqueue(user_id)
    cluster.advance("5s")
    assert [int(time) for time, _, _ in world.calls] == [0] * 10 + [1] * 10 + [2] * 5


def test_the_bank_sees_neither_rate_passed(service, cluster, world):
    service.app.enqueue_many(service.sync.prepare(n % 2, n) for n in range(260))
    cluster.advance("5m")
    times = [time for time, _, _ in world.calls]
    assert len(times) == 260
    assert min(b - a for a, b in zip(times, times[5:], strict=False)) >= 1
    times = [time for time, tenant, _ in world.calls if tenant == 1]
    assert min(b - a for a, b in zip(times, times[60:], strict=False)) >= 60


def test_a_429_holds_one_tenant(service, cluster, world):
    world.refusals.add((1, 0))
    service.sync.enqueue(1, 0)
    cluster.advance("1s")
    held, _ = service.sync.enqueue(1, 1), service.sync.enqueue(2, 0)
    cluster.advance("1s")
    assert "its partition is held" in cluster.admin.run(held.id).reason
    cluster.advance("2m")
    calls = sorted((round(time), tenant, statement) for time, tenant, statement in world.calls)
    assert calls == [(0, 1, 0), (1, 2, 0), (90, 1, 0), (90, 1, 1)]


def test_entries_keep_their_order_through_a_retry(service, cluster, world):
    world.refusals.add(100)
    for account, cents in [("cash", 100), ("cash", -30), ("rent", 5)]:
        service.post_entry.enqueue(account, cents)
    cluster.advance("1m")
    assert [call[1:] for call in world.calls] == [("rent", 5), ("cash", 100), ("cash", -30)]


def test_a_late_code_is_not_sent(service, cluster, world):
    cluster.admin.pause("send_login_code")
    code = service.send_login_code.enqueue(7)
    cluster.advance("2m")
    run = cluster.admin.run(code.id)
    assert (run.state, world.calls) == ("skipped", [])
    assert f'"{run.reason}"' in GUIDE.read_text()
    assert run.finished - run.due < timedelta(seconds=61)


def test_many_calls_have_one_effect(service, cluster, world):
    for revision in range(20):
        service.after_edit(1, revision)
        service.after_sign_up(7)
        cluster.advance("19s")
    cluster.advance("1m")
    calls = [(round(time), *rest) for time, *rest in world.calls]
    assert calls == [(0, 7, "welcome"), (300, 1, 15), (391, 1, 19)]
    assert len(cluster.admin.runs()) == 3

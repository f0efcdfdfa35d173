import pytest

from onbeat import Cancelled, ConfigError, OnbeatError, current_run
from onbeat.testing import fake_run


def test_the_run_has_the_given_details(start):
    state, connection = {"seen": 1}, object()
    details = {"job": "sync", "due": start, "attempt": 2, "key": "k", "shard": 2, "shards": 8}
    with fake_run(**details, parameter="north", state=state, connection=connection) as run:
        assert current_run() is run
        assert {name: getattr(run, name) for name in details} == details
        assert (run.parameter, run.cancelled) == ("north", False)
        run.sleep("365d")
        run.progress(1, 2)
        run.state["seen"] += 1
        with run.transaction() as given:
            assert given is connection
    assert state == {"seen": 2}
    with pytest.raises(OnbeatError, match="outside a run"):
        current_run()


def test_the_defaults():
    with fake_run() as run:
        assert (run.shard, run.shards, run.parameter, run.state, run.key) == (0, 1, None, {}, None)
        with pytest.raises(ConfigError, match="connection="):
            run.transaction()


def test_a_cancelled_run():
    with fake_run(cancelled=True) as run, pytest.raises(Cancelled):
        run.sleep(1)


@pytest.mark.parametrize(
    "options", [{"shard": 8, "shards": 8}, {"attempt": 0}, {"state": []}, {"due": "today"}]
)
def test_impossible_details_are_refused(options):
    with pytest.raises(ConfigError, match=f"{next(iter(options))}="), fake_run(**options):
        pass

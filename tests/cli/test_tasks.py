"""`onbeat enqueue`, `retry` and `discard`, and tasks in the other commands."""

import io
import json
import sqlite3
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from onbeat import Admin, Scheduler, StoreError
from onbeat._core.values import DEFAULT_MAX_PAYLOAD
from tests.support.waiting import wait_for

SHOP = """\
from onbeat import Scheduler
app = Scheduler("sqlite:///shop.db")
@app.task
def double(number: int) -> int: return 2 * number
"""
in_memory = pytest.mark.parametrize("store_url", ["memory"], indirect=True)


@pytest.fixture
def app(store_url, namespace, monkeypatch, declare):
    """Its tasks are declared in the store, but its node is stopped."""
    monkeypatch.setenv("ONBEAT_STORE", store_url)
    monkeypatch.setenv("ONBEAT_NAMESPACE", namespace)
    app = Scheduler()
    app.cron("0 8 1 1 *", name="new_year")(lambda: None)

    @app.task
    def echo(value: object = None) -> object:
        return value

    @app.task
    def charge() -> None:
        raise ValueError("declined")

    with app.admin:
        declare(app)
        yield app


@pytest.fixture
def enqueue(onbeat, app):
    def call(*arguments):
        result = onbeat("enqueue", *arguments)
        assert (result.status, result.err) == (0, "")
        return result.out.removesuffix("\n")

    return call


@pytest.fixture
def pipe(monkeypatch):
    def feed(data):
        stream = io.BytesIO(data)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
        return stream

    return feed


def states(app):
    return {run.id: run.state for run in app.admin.runs()}


def work_off(app):
    with app:
        wait_for(lambda: not {"pending", "running"} & set(states(app).values()), "the runs to end")


@pytest.mark.slow
def test_an_enqueued_task_runs_and_is_listed(onbeat, app, enqueue):
    value = {"text": "日報 \x9b\x7f 🎉", "list": [1, None]}
    run_id = enqueue("echo", "--args", json.dumps({"value": value}, ensure_ascii=False))
    work_off(app)
    listing = onbeat("runs", "--json")
    (run,) = listing.json()
    assert (run["id"], run["arguments"], run["result"]) == (run_id, {"value": value}, value)
    assert listing.out.isascii()
    assert "KEY" not in onbeat("runs").out
    enqueue("echo", "--key", "order-42")
    table = onbeat("runs").out
    assert "KEY" in table
    assert "order-42" in table


@pytest.mark.slow
def test_times_and_keys(onbeat, app, enqueue):
    first = enqueue("echo", "--key", "a", "--delay", "30m")
    (run,) = app.admin.runs()
    assert abs(run.due - datetime.now(UTC) - timedelta(minutes=30)) < timedelta(minutes=1)
    kept = onbeat("enqueue", "echo", "--key", "a", "--on-conflict", "keep", "--json").json()
    assert kept == {"id": first, "job": "echo", "key": "a"}
    second = enqueue("echo", "--key", "a", "--at", "2100-01-31T08:00+01:00")
    assert states(app) == {first: "cancelled", second: "pending"}
    assert app.admin.runs(state="pending")[0].due == datetime(2100, 1, 31, 7, tzinfo=UTC)


@in_memory
def test_priority(app, enqueue):
    usual, low = enqueue("echo"), enqueue("echo", "--priority", "-5")
    assert app.admin._context.get_run(usual).queue != app.admin._context.get_run(low).queue


@in_memory
def test_bad_usage_enqueues_nothing(onbeat, app):
    for arguments, expected in {
        "ecoh": "did you mean 'echo'?",
        "new_year": "only a task",
        "echo --args {": "cannot be read",
        "echo --args 42": "cannot be read",
        'echo --args {"valu":1}': "'valu' is unknown",
        "echo --delay 30": "--delay",
        "echo --at 2100-01-31T08:00": "has no offset",
        "echo --at tomorrow": "--at 'tomorrow' is not an instant",
        "echo --delay 1m --at 2100-01-31T08:00Z": "--delay and --at",
        "echo --key=": "key",
        "echo --priority 5000": "priority",
        "echo --on-conflict merge": "--on-conflict",
    }.items():
        assert expected in onbeat("enqueue", *arguments.split()).refusal()
    assert states(app) == {}


@in_memory
def test_the_way_that_input_was_saved_changes_nothing(app, enqueue, pipe):
    text = '{\n"value": [\n"é\\r\\n"\n]\n}\n'
    for encoding in ["utf-8", "utf-8-sig", "utf-16"]:
        for newline in ["\n", "\r\n"]:
            pipe(text.replace("\n", newline).encode(encoding))
            enqueue("echo", "--args", "-")
    enqueue("echo", "--args", "\ufeff" + text.replace("\n", "\r\n"))
    (stored,) = {run.arguments for run in app.admin.runs()}
    assert json.loads(stored) == {"value": ["é\r\n"]}


@in_memory
def test_input_is_read_only_up_to_the_limit(onbeat, enqueue, pipe):
    def saved(size):
        return f'["{"x" * (size - 4)}"]\r\n'.encode("utf-8-sig")

    pipe(saved(DEFAULT_MAX_PAYLOAD))
    enqueue("echo", "--args", "-")
    for size in [DEFAULT_MAX_PAYLOAD + 1, 3 * DEFAULT_MAX_PAYLOAD]:
        stream = pipe(saved(size))
        assert "over the limit" in onbeat("enqueue", "echo", "--args", "-").refusal()
        assert stream.tell() <= DEFAULT_MAX_PAYLOAD + 8192


@in_memory
def test_unreadable_input_is_refused(onbeat, app, pipe):
    for data, expected in [(b"", "cannot be read"), ('["é"]'.encode("latin-1"), "not UTF-8")]:
        pipe(data)
        assert expected in onbeat("enqueue", "echo", "--args", "-").refusal()


@pytest.mark.slow
@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
def test_listed_arguments_keep_every_digit_or_stay_text(onbeat, enqueue, store_url):
    number = "0.12345678901234567890123"
    enqueue("echo", "--args", f"[{number}]")
    (run,) = json.loads(onbeat("runs", "--json").out, parse_float=Decimal)
    assert (run["arguments"], run["result"]) == ([Decimal(number)], None)
    for broken in ["{oops", "[NaN]", "[1] 2"]:
        with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as database, database:
            database.execute("UPDATE onbeat_runs SET payload = ?", [broken])
        assert onbeat("runs", "--json").json()[0]["arguments"] == broken


@pytest.mark.slow
def test_retry_and_discard_by_id(onbeat, app, enqueue):
    plain, keyed, fine = enqueue("charge"), enqueue("charge", "--key", "a"), enqueue("echo")
    work_off(app)
    newer = enqueue("charge", "--key", "a")

    result = onbeat("retry", "nonesuch", keyed, fine, plain, plain)
    assert (result.status, result.out) == (1, f"Retried run {plain} of 'charge'.\n")
    unknown, blocked, succeeded = result.err.splitlines()
    assert "there is no run 'nonesuch'" in unknown
    assert f"{keyed} was not retried: its key 'a' already has a pending run" in blocked
    assert f"{fine} was not retried: its state is succeeded" in succeeded

    assert "it is still pending" in onbeat("discard", plain).refusal(status=1)
    assert onbeat("discard", f"{keyed}\r") == (0, f"Discarded run {keyed} of 'charge'.\n", "")
    assert states(app) == {plain: "pending", fine: "succeeded", newer: "pending"}


@pytest.mark.slow
def test_retry_and_discard_by_job(onbeat, app, enqueue):
    enqueue("charge")
    enqueue("charge", "--key", "a")
    work_off(app)
    everything = onbeat("retry", "--job", "charge")
    assert everything == (0, "Retried 2 failed or lost runs of 'charge'.\n", "")
    work_off(app)
    enqueue("charge", "--key", "a")

    some = onbeat("retry", "--job", "charge")
    assert (some.status, some.out) == (1, "Retried 1 failed or lost run of 'charge'.\n")
    assert "1 of 2 not retried" in some.err
    assert onbeat("discard", "--job", "charge").out.startswith("Discarded 1 ")
    assert list(states(app).values()) == ["pending", "pending"]
    for command in ["retry", "discard"]:
        nothing = onbeat(command, "--job", "charge")
        assert (nothing.status, "nothing changed" in nothing.out) == (0, True)
        assert "did you mean 'charge'?" in onbeat(command, "--job", "charg").refusal()


@in_memory
@pytest.mark.slow
def test_a_store_that_fails_half_way_leaves_an_account(onbeat, app, enqueue, monkeypatch):
    first, second = enqueue("charge"), enqueue("charge")
    work_off(app)
    retry = Admin.retry

    def failing(admin, run_id, **options):
        if run_id == second:
            raise StoreError("the store is away")
        return retry(admin, run_id, **options)

    monkeypatch.setattr(Admin, "retry", failing)
    result = onbeat("retry", first, second)
    assert (result.status, result.out) == (1, f"Retried run {first} of 'charge'.\n")
    assert f"stopped at run {second}" in result.err


@pytest.mark.parametrize("command", ["retry", "discard"])
@pytest.mark.parametrize("arguments", [[], ["abc", "--job", "charge"]])
def test_ids_or_a_job_are_needed_but_not_both(onbeat, command, arguments):
    assert "--job NAME" in onbeat(command, *arguments).refusal()


@in_memory
def test_listings_give_a_task_no_times(onbeat, app):
    assert ["echo", "active", "task", "-", "-"] in [
        line.split()[:5] for line in onbeat("jobs").out.splitlines()
    ]
    assert "onbeat enqueue" in onbeat("runs", "--job", "echo").err


def test_check_shows_a_task(onbeat, write):
    write("shop.py", SHOP)
    (task,) = onbeat("check", "shop.py", "--json").json()
    assert task == {
        "name": "double",
        "schedule": "task",
        "timezone": "UTC",
        "next": None,
        "in_words": "when it is enqueued",
        "after": None,
        "aliases": [],
    }
    line = onbeat("check", "shop.py").out.splitlines()[1]
    assert line.split(maxsplit=4) == ["double", "task", "-", "-", "when it is enqueued"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", [[], ["--processes", "2"]], ids=["1", "N"])
def test_run_serves_an_application_of_tasks_alone(onbeat, spawn, write, monkeypatch, mode):
    write("shop.py", SHOP)
    monkeypatch.setenv("ONBEAT_STORE", "sqlite:///shop.db")
    process = spawn("run", "shop.py", *mode)
    wait_for(lambda: onbeat("jobs", "--json").json(), "the declaration")
    assert onbeat("enqueue", "double", "--args", "[21]").status == 0
    wait_for(lambda: onbeat("runs", "--json").json()[0]["result"] == 42, "the result")
    process.terminate()
    result = process.result()
    assert result.status == 0
    assert "no jobs" not in result.err


@in_memory
def test_retry_keeps_the_due_time_unless_it_is_for_now(onbeat, app, enqueue):
    run_id = enqueue("charge", "--key", "order-7", "--delay", "1h")
    onbeat("cancel", run_id)
    assert "is pending again, and is due at" in onbeat("retry", run_id).out
    onbeat("cancel", run_id)
    assert onbeat("retry", "--now", run_id).out.startswith("Retried run")
    assert app.admin.run(run_id).ready <= app.admin.now()
    (change,) = onbeat("changes", "--search", "order-7 early", "--json").json()
    assert (change["run"], change["key"]) == (run_id, "order-7")

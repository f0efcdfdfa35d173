"""What must not be seen is looked for in every page and listing."""

import os
import re
import socket

import pytest

from onbeat import Locks, Scheduler, current_run
from onbeat._core.secrets import listed_command
from onbeat.triggers import Every
from tests.support.waiting import wait_for
from tests.web.support import API, TOKEN, VIEWER_TOKEN, refused, routes_of

SECRET = "4111-1111-1111"


def paths_that_show(secret, console, client, jobs, runs=()):
    """Each read is tried with each job and run, in its path or in its query."""
    found = set()
    for method, path in routes_of(console):
        if method != "GET":
            continue
        values = [*jobs, *runs] if "{" in path else [""]
        queries = (
            [{}]
            if "/api/" in path
            else [{}, *({"name": j} for j in jobs), *({"id": r} for r in runs)]
        )
        for value in values:
            for query in queries:
                response = client.get(re.sub(r"{\w+}", value, path), params=query)
                assert response.status_code < 500, path
                if secret in response.text:
                    found.add(path.removeprefix("/api/v1/"))
    return found


@pytest.fixture
def runs_with_a_card(shop):
    """One failed, one with a wrong type, one succeeded, one pending; and a run-time schedule."""
    ids = [shop.charge.enqueue(1, SECRET).id, shop.admin.enqueue("charge", f'["{SECRET}"]')]
    shop.advance("2s")
    shop.is_declining = False
    ids += [shop.charge.enqueue(2, SECRET).id, shop.charge.using(delay="1h").enqueue(3, SECRET).id]
    shop.charge.schedule(Every("1d"), key="plan", args=[4, SECRET])
    shop.advance("10s")
    return ids


@pytest.mark.matrix
@pytest.mark.slow
def test_arguments_are_shown_unless_they_are_hidden(web, shop, runs_with_a_card):
    def showing(**options):
        console = web.console(shop.admin, **options)
        return paths_that_show(SECRET, console, web.client(TOKEN), ["charge"], runs_with_a_card)

    assert showing() >= {
        *("runs", "runs/{run_id}", "queue", "dead-letters", "/run"),
        *("jobs/{name}/windows", "jobs/{name}/schedules"),
    }
    assert showing(hide_arguments=True) == set()


@pytest.fixture
def runs_with_a_card_in_all_else(web, url, cluster):
    """It is in keys, shards' parameters, state, locks' names and so in the audit log."""
    app = cluster.app(locks=url)

    @app.every("1m", name="sync", shards=[SECRET, "other"])
    def sync():
        current_run().state["card"] = SECRET

    @app.every("1m", name="settle")
    def settle():
        raise KeyError(SECRET)

    @app.task(name="bill", lock=app.lock("bill-{card}"))
    def bill(card: str) -> None: ...

    cluster.start(app)
    admin, locks = cluster.admin, Locks(url)
    # More than the doctor lists one by one.
    for number in range(12):
        assert locks.lock(f"bill-{SECRET}{number}", at_most="3d").try_acquire()
    bill.using(key=SECRET).enqueue(f"{SECRET}0")
    bill.using(key=f"{SECRET}/2", delay="1h").enqueue("")
    for number in range(2):
        bill.schedule(Every("1m"), key=f"{SECRET}/plan-{number}", args=[""])
    cluster.advance("70s")
    admin.cancel_key("bill", f"{SECRET}/2")
    admin.force_open(f"bill-{SECRET}1")
    admin.override("sync", shards=[SECRET])
    with locks:
        yield [run.id for run in admin.runs()]


@pytest.mark.matrix
@pytest.mark.slow
def test_a_viewer_sees_no_arguments_unless_they_are_shown(web, shop, runs_with_a_card):
    def showing(**options):
        console, viewer = web.console(shop.admin, **options), web.client(VIEWER_TOKEN)
        return paths_that_show(SECRET, console, viewer, ["charge"], runs_with_a_card)

    assert showing() == set()
    assert showing(hide_arguments=False) >= {"runs", "/run", "jobs/{name}/schedules"}


@pytest.mark.matrix
@pytest.mark.slow
def test_a_viewer_sees_no_output_of_a_command(web, url):
    app = Scheduler(url)
    app.command("dump", f"echo {SECRET}; exit 3", Every("1d"))
    with app:
        run_id = app.admin.run_now("dump")
        wait_for(lambda: app.admin.runs(state="failed"), "the failure")
    console, viewer = web.console(app), web.client(VIEWER_TOKEN)
    assert SECRET in web.client(TOKEN).read(f"runs/{run_id}")["output"]
    assert viewer.read(f"runs/{run_id}")["reason"] == "exited with status 3"
    assert paths_that_show(SECRET, console, viewer, ["dump"], [run_id]) == set()


@pytest.mark.matrix
@pytest.mark.slow
def test_a_viewer_sees_nothing_that_is_made_from_arguments(
    console, operator, viewer, runs_with_a_card_in_all_else
):
    def showing(client):
        wait_for(lambda: "seems stuck" in client.get("/").text, "the doctor's findings")
        jobs = ["sync", "settle", "bill"]
        return paths_that_show(SECRET, console, client, jobs, runs_with_a_card_in_all_else)

    assert showing(operator) >= {
        *("runs", "queue", "dead-letters", "locks", "changes", "doctor"),
        *("jobs/{name}/shards", "jobs/{name}/schedules", "jobs/{name}/windows"),
        *("/", "/job", "/run", "/queue", "/locks", "/audit"),
    }
    assert showing(viewer) == set()
    assert viewer.audit() == [
        ("cancel key", "bill", None),
        ("force open", "bill-{card}", f"held by {socket.gethostname()}:{os.getpid()}"),
        ("override", "sync", "shards (hidden)"),
    ]


@pytest.mark.slow
def test_no_search_confirms_a_viewers_guess(operator, viewer, runs_with_a_card_in_all_else):
    def locks(client, prefix):
        page = client.read("locks", prefix=prefix, limit=2)
        return [each["name"] for each in page["items"]], page["capped"]

    assert len(operator.items("queue", key=SECRET)) == 1
    for guess in (SECRET, "wrong"):
        assert "no keys" in refused(viewer.get(f"{API}/queue", params={"key": guess}), 403)
        refused(viewer.get(f"{API}/jobs/bill/schedules", params={"after": guess}), 403)
        assert viewer.get("/queue", params={"key": guess}).status_code == 403
        assert viewer.get("/schedules", params={"name": "bill", "after": guess}).status_code == 403
        assert locks(viewer, f"bill-{guess}") == ([], False)
        assert viewer.items("jobs", search=guess) == []
    assert locks(operator, f"bill-{SECRET}")[1] is True
    assert locks(viewer, "bill-") == locks(viewer, "bill-{card}") == (["bill-{card}"] * 2, True)
    page = viewer.read("jobs/bill/schedules", limit=1)
    assert (len(page["items"]), page["next"], page["capped"]) == (1, None, True)


@pytest.mark.slow
def test_a_viewer_sees_no_address_in_a_lock_that_no_node_has_counted(url, viewer):
    with Locks(url) as locks, locks.lock("welcome-ann@example.com"), locks.lock("nightly"):
        assert [each["name"] for each in viewer.items("locks")] == ["nightly", "welcome-*"]


@pytest.mark.slow
def test_an_operator_still_steers_by_keys_when_arguments_are_hidden(web, shop):
    shop.charge.using(key="order-7", delay="1h").enqueue(7)
    web.console(shop.admin, hide_arguments=True)
    (run,) = web.client(TOKEN).items("queue", key="order-7")
    assert (run["key"], run["arguments"]) == ("order-7", None)


@pytest.mark.slow
def test_a_hidden_failure_keeps_its_type_and_its_frames(web, shop, runs_with_a_card):
    web.console(shop.admin, hide_arguments=True)
    run = web.client(TOKEN).read(f"runs/{runs_with_a_card[0]}")
    assert (run["arguments"], run["reason"]) == (None, "ValueError: (hidden)")
    assert re.search(r'support.py", line \d+, in charge\nValueError: \(hidden\)', run["error"])


@pytest.mark.slow
def test_earlier_attempts_are_hidden_too_and_a_run_can_still_be_retried(web, cluster):
    app, cards = cluster.app(), []

    @app.task(retries=1, backoff="1s")
    def refund(card: str) -> None:
        cards.append(card)
        raise KeyError(card)

    cluster.start(app)
    run_id = refund.enqueue(SECRET).id
    console, operator = web.console(cluster.admin, hide_arguments=True), web.client(TOKEN)
    cluster.advance("5s")
    assert operator.read(f"runs/{run_id}")["attempts"][0]["reason"] == "KeyError: (hidden)"
    operator.write(f"runs/{run_id}/retry")
    cluster.advance("900ms")
    assert cards == [SECRET] * 3
    assert paths_that_show(SECRET, console, operator, ["refund"], [run_id]) == set()


@pytest.mark.matrix
@pytest.mark.slow
def test_a_viewer_cannot_read_the_secrets_of_stored_jobs(web, shop, console, operator):
    tables = {
        "env": {"command": "backup", "env": {"PGPASSWORD": SECRET}, "stdin": SECRET},
        "flag": {"command": f"mysqldump --password={SECRET} shop"},
        "dsn": {"command": ["pg_dump", f"postgresql://shop:{SECRET}@127.0.0.1/shop"]},
        "call": {
            "http": {
                "url": f"http://127.0.0.1/warm?key={SECRET}",
                "method": "POST",
                "headers": {"Authorization": f"Bearer {SECRET}"},
                "body": SECRET,
            }
        },
    }
    for name, table in tables.items():
        operator.write(f"stored-jobs/{name}", {"table": {"command": "true"}}, "PUT")
        saved = operator.write(f"stored-jobs/{name}", {"table": {"every": "1m", **table}}, "PUT")
        assert "looks like a secret" in saved["warnings"][0]
        assert SECRET not in str(saved)
    shop.advance("10m")
    assert paths_that_show(SECRET, console, web.client(VIEWER_TOKEN), tables) == set()
    assert paths_that_show(SECRET, console, operator, tables) == {
        "stored-jobs",
        "stored-jobs/{name}",
        "/editor",
    }


@pytest.mark.slow
def test_a_viewer_sees_no_arguments_of_a_command_and_no_path_of_a_url(shop, console, viewer):
    tables = {
        "dump": {"command": f"mysqldump -p{SECRET}"},
        "hook": {"http": f"http://127.0.0.1/services/{SECRET}"},
    }
    for name, table in tables.items():
        shop.admin.put_job(name, {"every": "1m", **table})
    assert paths_that_show(SECRET, console, viewer, tables) == set()
    listed = [viewer.read(f"jobs/{name}")["command"] for name in tables]
    assert listed == ["mysqldump ...", "GET http://127.0.0.1 ..."]


@pytest.mark.parametrize(
    ("command", "listed"),
    [
        ("mysqldump --password='two words' shop", "mysqldump --password=***"),
        ("API_TOKEN=abc sync", "API_TOKEN=***"),
        ("curl -H 'Authorization: Bearer abcdefgh1' x", "curl -H 'Authorization: Bearer ***"),
        ("mysqldump --password=${PASSWORD} shop", "mysqldump --password=${PASSWORD} shop"),
        ("sync --token-file=/run/token", "sync --token-file=/run/token"),
    ],
)
def test_a_listed_command_ends_where_a_likely_secret_begins(command, listed):
    assert listed_command(command) == listed

"""What must not be seen is looked for in every page and listing."""

import re

import pytest

from onbeat.policies.secrets import cut_at_secret
from onbeat.triggers import Every
from tests.web.support import TOKEN, VIEWER_TOKEN, routes_of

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
    assert cut_at_secret(command) == listed

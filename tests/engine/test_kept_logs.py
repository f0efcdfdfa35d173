"""`keep_logs=True`: a run's own log records, as its output."""

import asyncio
import io
import logging
import re

import pytest

from onbeat import ConfigError, Scheduler, current_run
from tests.support.waiting import wait_for

log = logging.getLogger("shop")


@pytest.fixture(autouse=True)
def _at_info(caplog):
    caplog.set_level(logging.INFO)


@pytest.fixture(autouse=True)
def _plain_formatters(monkeypatch, request):
    plugin = request.config.pluginmanager.get_plugin("logging-plugin")
    for name in ("caplog_handler", "report_handler", "log_cli_handler", "log_file_handler"):
        monkeypatch.setattr(getattr(plugin, name), "formatter", logging.Formatter())


def lines(admin, handle):
    return re.sub(r"(?m)^\d{4}-\S+Z ", "", admin.run(handle.id).output or "").splitlines()


def test_they_show_while_it_runs_and_stay_through_a_retry_with_the_result(cluster):
    app = cluster.app()

    @app.task(keep_logs=True, retries=1, backoff=0)
    def export() -> int:
        run = current_run()
        log.info("attempt %d\0é", run.attempt)
        run.sleep("3s")
        log.debug("not let through")
        if run.attempt == 1:
            raise OSError
        return 7

    handle = export.enqueue()
    cluster.start(app)
    cluster.advance("2s")
    assert handle.status() == "running"
    assert lines(cluster.admin, handle) == ["INFO shop: attempt 1\\x00é"]
    cluster.advance("8s")
    assert lines(cluster.admin, handle) == [f"INFO shop: attempt {n}\\x00é" for n in (1, 2)]
    assert handle.result() == 7


def test_a_dead_nodes_last_lines_are_kept(cluster):
    app = cluster.app(node_timeout="1s")

    @app.task(keep_logs=True, failover=False)
    def export():
        log.warning("loading it all")
        current_run().sleep("1m")

    handle, node = export.enqueue(), cluster.start(app)
    cluster.advance("2s")
    node.kill()
    cluster.start(app)
    cluster.advance("5s")
    assert (handle.status(), lines(cluster.admin, handle)) == (
        "lost",
        ["WARNING shop: loading it all"],
    )


def test_each_run_has_only_its_own_and_only_if_it_asks(memory_cluster):
    app, apart = memory_cluster.app(), logging.getLogger("apart")

    async def work(name: str):
        log.info("%s begins", name)
        await asyncio.sleep(1)
        await asyncio.to_thread(apart.warning, "%s ends", name)

    kept, other = app.task(work, keep_logs=True), app.task(work, name="other")
    handles = [kept.enqueue("a"), kept.enqueue("b"), other.enqueue("c")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(apart, "propagate", False)
        memory_cluster.start(app)
        memory_cluster.advance("2s")
    assert [lines(memory_cluster.admin, each) for each in handles] == [
        *([f"INFO shop: {name} begins", f"WARNING apart: {name} ends"] for name in "ab"),
        [],
    ]


def test_only_the_tail_is_kept_and_secrets_are_not(memory_cluster, caplog):
    app = memory_cluster.app()

    def redact(record):
        record.msg = record.msg.replace("4111", "****")
        return True

    @app.task(keep_logs=True)
    def work():
        for number in range(500):
            log.info("line %d", number)
        log.info("card 4111 at postgresql://shop:hunter2@db with token=abc")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(caplog.handler, "filters", [redact])
        handle = work.enqueue()
        memory_cluster.start(app)
    kept = lines(memory_cluster.admin, handle)
    assert 8000 < len(memory_cluster.admin.run(handle.id).output) <= 8192
    assert (kept[0], kept[1][:15]) == ("[earlier lines left out]", "INFO shop: line")
    assert kept[-2:] == [
        "INFO shop: line 499",
        "INFO shop: card **** at postgresql://shop:***@db with token=***",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "GET https://api.example/v1?api_key=SEKRET",
        "{'Authorization': 'Bearer SEKRET', 'password': 'my SEKRET'}",
        "https://ghp_SEKRET@example.com/repo",
        "https://hooks.example.com/services/T01/B02/x9SEKRET7Kq2LmP4vW8zR3tY",
    ],
)
def test_what_looks_like_a_secret_is_masked(memory_cluster, text):
    app = memory_cluster.app()
    handle = app.task(lambda: log.info(text), name="call", keep_logs=True).enqueue()
    memory_cluster.start(app)
    (line,) = lines(memory_cluster.admin, handle)
    assert ("***" in line, "SEKRET" in line) == (True, False)


def test_the_applications_formatter_and_filter_hold(memory_cluster, monkeypatch):
    class Redacting(logging.Formatter):
        def format(self, record):
            return f"\x1b[31m{super().format(record).replace('4111', 'XXXX')}\x1b[0m"

    app, handler = memory_cluster.app(), logging.StreamHandler(io.StringIO())
    handler.setFormatter(Redacting())
    handler.addFilter(lambda record: "private" not in record.msg)
    monkeypatch.setattr(log, "handlers", [handler])
    monkeypatch.setattr(log, "propagate", False)

    @app.task(keep_logs=True)
    def work():
        log.info("private matters")
        log.info("card 4111")

    handle = work.enqueue()
    memory_cluster.start(app)
    assert lines(memory_cluster.admin, handle) == ["card XXXX"]


def test_a_child_process_and_a_transaction_keep_them_too(tmp_path):
    app, go_on = Scheduler(f"sqlite:///{tmp_path / 'shop.db'}"), tmp_path / "go"

    @app.task(keep_logs=True, isolate=True)
    def apart():
        log.info("begun")
        wait_for(go_on.exists, "the test")
        log.info("done")

    @app.task(keep_logs=True)
    def pay():
        with current_run().transaction():
            log.info("paid")

    with app:
        handles = apart.enqueue(), pay.enqueue()
        wait_for(lambda: lines(app.admin, handles[0]), "the first line")
        go_on.touch()
        for handle in handles:
            handle.result("30s")
        assert [lines(app.admin, each) for each in handles] == [
            ["INFO shop: begun", "INFO shop: done"],
            ["INFO shop: paid"],
        ]


def test_a_command_refuses_the_option():
    with pytest.raises(ConfigError, match="always kept"):
        Scheduler("memory://").command("backup", "true", keep_logs=True)

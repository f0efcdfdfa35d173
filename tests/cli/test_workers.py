"""`onbeat run` with node flags, limits, `--reload`, `--health` and a lifespan."""

import os
import re
import signal
from collections import Counter
from pathlib import Path

import pytest

from onbeat import Admin
from tests.cli.processes import children_of
from tests.support.pids import running
from tests.support.waiting import wait_for
from tests.web.support import Client, token_file

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

STORE = "sqlite:///shop.db"
# Files in the folder steer it, and it notes what happens in another.
APP = f"""\
import asyncio, os, time
from pathlib import Path
from onbeat import Scheduler, current_run

def note(event):
    with open("events.log", "a") as file:
        print(event, os.getpid(), file=file)

def create():
    app = Scheduler({STORE!r}, labels={{"zone": "a", "disk": "ssd"}}, node_timeout="1m")
    leaked = []

    @app.lifespan
    async def resources():
        note("opening")
        while Path("slow").exists():
            await asyncio.sleep(0.02)
        if Path("broken").exists():
            raise OSError("no postgresql://shop:hunter2@db/shop")
        yield
        note("closed")

    @app.task(name="quick")
    def quick():
        note("quick")

    @app.task(name="leak")
    def leak():
        leaked.append(b"x" * 300 * 2**20)

    @app.task(name="hold")
    def hold():
        note("holding")
        while not Path("release").exists():
            current_run().sleep("20ms")
        note("held")

    # More jobs.
    return app
"""
TICK = "@app.every('1h', name='tick')\n    def tick(): ..."

alone_and_supervised = pytest.mark.parametrize("mode", [[], ["--processes=1"]], ids=["1", "N"])


def events():
    lines = Path("events.log").read_text().splitlines() if Path("events.log").exists() else []
    return [(event, int(pid)) for event, pid in map(str.split, lines)]


def pids(event):
    return [pid for each, pid in events() if each == event]


@pytest.fixture
def admin():
    with Admin(STORE) as admin:
        yield admin


@pytest.fixture
def run(spawn, write):
    def start(*flags, text=APP, joins=1, **variables):
        write("shop.py", text)
        process = spawn("run", "--factory", "shop:create", *flags, **variables)
        process.wait_for_log("joined", times=joins)
        return process

    return start


def probes_of(process, token=None):
    found = wait_for(lambda: re.search(r"metrics are at (http://\S+)", process.err()), "a URL")
    return Client(found[1], token)


def schedules(admin):
    return {job.name: job.schedule for job in admin.jobs() if job.state != "retired"}


@pytest.mark.parametrize("count", [None, 2])
def test_flags_win_over_the_factory_and_only_nodes_open_the_lifespan(run, admin, count):
    mode = [f"--processes={count}"] if count else []
    flags = "--label=zone=b", "--workers=3", "--async-workers=4", "--exclusive"
    process = run(*flags, *mode, joins=count or 1)
    for node in admin.nodes():
        assert node.labels == {"zone": "b", "disk": "ssd"}
        assert (node.workers, node.async_workers, node.exclusive) == (3, 4, True)
    process.terminate()
    assert process.result().status == 0
    nodes = sorted(children_of(process) or [process.pid])
    assert sorted(pids("opening")) == sorted(pids("closed")) == nodes


@alone_and_supervised
def test_a_lifespan_that_fails_ends_the_command(run, write, mode):
    write("broken")
    result = run("--log-level=error", *mode, joins=0).result()
    message = result.refusal(status=1)
    assert "lifespan raised OSError: no postgresql://shop:***@db/shop" in message
    assert "shop.py, line" in message


@alone_and_supervised
def test_sigterm_ends_a_lifespan_that_is_opening(run, write, mode):
    write("slow")
    process = run(*mode, joins=0)
    wait_for(events, "the lifespan to begin")
    process.terminate()
    result = process.result()
    assert (result.status, "Traceback" in result.err) == (0, False)


def test_a_slow_opening_is_healthy_but_not_ready(run, write):
    write("slow")
    process = run("--processes=1", "--node-timeout=1s", "--health=0", joins=0)
    wait_for(events, "the lifespan to begin")
    began = os.times().elapsed
    with probes_of(process) as client:

        def outlasts_a_stall():
            assert [client.get(each).status_code for each in ("/healthz", "/readyz")] == [200, 503]
            return os.times().elapsed > began + 6

        wait_for(outlasts_a_stall, "more time than a stall takes", every=0.5)
        Path("slow").unlink()
        wait_for(lambda: client.get("/readyz").status_code == 200, "readiness")
    assert len(children_of(process)) == 1


def test_health_serves_nothing_else_and_metrics_need_a_token(run):
    process = run("--health=0")
    file = token_file(process.out())
    token = file.read_text().strip()
    with probes_of(process) as anyone, probes_of(process, token) as scraper:
        assert anyone.base_url.host == "127.0.0.1"
        paths = "/healthz", "/readyz", "/metrics"
        assert [anyone.get(path).status_code for path in paths] == [200, 200, 401]
        assert "onbeat_nodes" in scraper.get("/metrics").text
        for path in ("/", "/login", "/api/v1/jobs", "/static/console.css"):
            assert scraper.get(path).status_code == 404
    assert token not in process.out() + process.err()
    process.terminate()
    assert (process.result().status, file.exists()) == (0, False)
    assert "log in" not in process.err() + process.out()


def test_max_runs_replaces_a_child_and_lets_its_run_outlast_the_grace(run, admin, write):
    process = run("--max-runs=3", "--shutdown-grace=0s")
    admin.enqueue("hold")
    (first,) = wait_for(lambda: pids("holding"), "the long run")
    for _ in range(7):
        admin.enqueue("quick")
    wait_for(lambda: len(pids("quick")) == 7, "the quick runs")
    assert list(Counter(pids("quick")).values()) == [2, 3, 2]
    assert running(first)
    write("release")
    wait_for(lambda: not running(first), "the first child to exit")
    assert [event for event, pid in events() if pid == first][-2:] == ["held", "closed"]
    process.terminate()
    result = process.result()
    assert (result.status, "WARNING" in result.err) == (0, False)
    assert [(each.state, each.attempt) for each in admin.runs()] == [("succeeded", 1)] * 8


def test_a_child_over_its_memory_works_until_a_successor_has_joined(run, admin, write):
    process = run("--max-memory=250MB")
    write("broken")
    admin.enqueue("leak")
    process.wait_for_log("lifespan raised OSError")
    admin.enqueue("quick")
    first = children_of(process)[0]
    assert wait_for(lambda: pids("quick"), "a run") == [first]
    Path("broken").unlink()
    wait_for(lambda: not running(first), "the first child to exit")
    admin.enqueue("quick")
    wait_for(lambda: pids("quick") == [first, children_of(process)[-1]], "the successor's run")
    assert "hunter2" not in process.err()


def test_long_runs_neither_multiply_processes_nor_hold_up_tasks(run, admin, write):
    process = run("--max-runs=1", "--workers=1")
    admin.enqueue("hold")
    process.wait_for_log("joined", times=2)
    for _ in range(4):
        admin.enqueue("quick")
    wait_for(lambda: len(pids("quick")) == 4, "the quick runs")
    assert len(children_of(process)) == 2
    write("release")
    process.wait_for_log("joined", times=3)


def test_a_child_that_is_always_full_is_replaced_too(run, admin):
    process = run("--max-memory=1MB", "--workers=1")
    admin.enqueue("hold")
    process.wait_for_log("joined", times=2)
    assert "raise --max-memory" in process.err()


def test_sigterm_limits_a_replaced_child_to_the_grace(run, admin):
    process = run("--max-runs=1", "--shutdown-grace=0s")
    admin.enqueue("hold")
    process.wait_for_log("joined", times=2)
    process.terminate()
    assert process.result().status == 0
    assert sorted(pids("closed")) == sorted(children_of(process))


def test_limits_refuse_a_store_in_memory(run):
    assert "would lose" in run("--max-runs=9", "--store=memory://", joins=0).result().refusal()


def test_an_edit_takes_effect_at_once(run, admin, write):
    hourly = APP.replace("# More jobs.", TICK)
    process = run("--reload", "--shutdown-grace=1h", text=hourly)
    first = schedules(admin)
    admin.enqueue("hold")
    wait_for(lambda: pids("holding"), "a long run")

    # The same size and time, which is all that Python's cache of bytecode looks at.
    before = Path("shop.py").stat()
    write("shop.py", hourly.replace("'1h'", "'2h'"))
    os.utime("shop.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    process.wait_for_log("joined", times=2)
    assert schedules(admin)["tick"] != first["tick"]
    assert pids("closed") == children_of(process)[:1]

    write("release")
    wait_for(lambda: admin.runs(job="hold", state="succeeded"), "the long run's second start")

    # A frozen child cannot leave, and its lease would last a minute.
    os.kill(children_of(process)[-1], signal.SIGSTOP)
    write("shop.py", hourly)
    process.wait_for_log("joined", times=3)
    assert schedules(admin) == first

    write("shop.py", "def (")
    process.wait_for_log("SyntaxError")
    write("shop.py", APP)
    process.wait_for_log("joined", times=4)
    assert "tick" not in schedules(admin)
    assert set(re.findall(r"(\S+) has changed", process.err())) == {str(Path("shop.py").resolve())}
    process.press_ctrl_c()
    assert process.result().status == 0
    assert process.pid not in pids("opening")


def test_an_edit_supersedes_a_child_that_died_as_it_joined(run, admin, write):
    dies = "import onbeat.events\n    app.on(onbeat.events.NodeJoined)(lambda _: os._exit(2))"
    process = run("--reload", text=APP.replace("# More jobs.", f"{TICK}\n    {dies}"))
    process.wait_for_log("waiting for an edit")
    write("shop.py", APP)
    process.wait_for_log("joined", times=2)
    assert "tick" not in schedules(admin)


def test_reload_waits_for_a_target_that_is_broken_from_the_start(run, write):
    process = run("--reload", text="def (", joins=0)
    process.wait_for_log("waiting for an edit")
    write("shop.py", APP)
    process.wait_for_log("joined")


def test_reload_follows_a_jobs_file(spawn, write, admin):
    hourly = '[jobs.tick]\nevery = "1h"\ncommand = "true"\n'
    write("jobs.toml", hourly)
    process = spawn("run", "jobs.toml", "--reload", "--store", STORE)
    process.wait_for_log("joined")
    first = schedules(admin)
    write("jobs.toml", "[jobs")
    process.wait_for_log("not reloaded")
    write("saved", "[node]\nexclusive = true\n" + hourly.replace("1h", "2h"))
    Path("saved").replace("jobs.toml")
    process.wait_for_log("joined", times=2)
    assert schedules(admin) != first
    assert [node.exclusive for node in admin.nodes() if node.state == "alive"] == [True]
    write("jobs.toml", hourly)
    process.wait_for_log("joined", times=3)
    assert schedules(admin) == first

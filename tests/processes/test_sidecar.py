"""The sidecar does no harm to a program that it cannot help, or need not."""

import os
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from itertools import count
from textwrap import dedent

import psycopg
import pytest

from onbeat import Locks, StoreError
from onbeat.stores import open_store
from onbeat.stores.protocols import StoreOptions
from onbeat.stores.sidecar import link, route
from onbeat.stores.sql.sessions import on_driver
from onbeat.stores.sql.sqlite import database as sqlite_database
from tests.support.servers import PostgresServer

pytestmark = pytest.mark.slow

PRELUDE = """
import os, sys
from pathlib import Path
from onbeat import Locks, Scheduler

def children():
    return Path("/proc/thread-self/children").read_text().split()

def run_in_a_child(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

url = sys.argv[1]
"""
AS_PID_1 = ("unshare", "--user", "--map-current-user", "--pid", "--kill-child", "--mount-proc")


@pytest.fixture
def python(tmp_path):
    def run(code, *, first="", within=()):
        program = first + PRELUDE + dedent(code)
        command = [*within, sys.executable, "-c", program, f"sqlite:///{tmp_path}/store.db"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run


@pytest.fixture
def container():
    """Its first process inherits each orphan."""
    if subprocess.run([*AS_PID_1, "true"], capture_output=True).returncode:
        pytest.skip("the kernel forbids user namespaces")
    return AS_PID_1


def test_a_lock_with_the_default_terms_leaves_no_process_behind(python, container):
    code = """
        def work():
            with Locks(url).lock("report"):
                pass

        for _ in range(3):
            run_in_a_child(work)
        print(children())
    """
    assert python(code, within=container) == "[]"


def test_leases_that_are_renewed_on_time_are_not_overdue(python):
    code = """
        import time
        from onbeat.stores.sidecar.link import _link

        app = Scheduler(url, node_timeout="3s")
        app.start()
        with app.lock("report", at_most="3s"):
            began = time.monotonic()
            while len(_link.due) < 2 or min(_link.due.copy().values()) < began + 2:
                time.sleep(0.05)
        print(len(_link.due))
        app.stop()
        print(len(_link.due))
    """
    assert python(code).split() == ["1", "0"]


def test_a_long_lease_gets_its_sidecar_when_it_is_shortened(python, container):
    code = """
        with Locks(url).lock("report") as lease:
            print(bool(children()), lease.extend("10s"), bool(children()))
    """
    assert python(code, within=container) == "False True True"


@pytest.mark.matrix
def test_a_long_lease_gets_its_sidecar_at_its_first_renewal(python, container):
    code = """
        from onbeat.locks import lease
        from tests.support.waiting import wait_for

        lease._LONG_LEASE = 6000
        with Locks(url).lock("report", at_most="6s"):
            print(children())
            wait_for(children, "the sidecar")
    """
    assert python(code, within=container) == "[]"


def test_a_node_that_is_pid_1_reaps_the_sidecars_of_its_children_and_nothing_else(
    python, container
):
    code = """
        from tests.support.waiting import wait_for

        def work():
            with Locks(url).lock("report", at_most="1m"):
                pass

        if not (own := os.fork()):
            os._exit(7)
        for _ in range(3):
            run_in_a_child(work)
        with Scheduler(url):
            wait_for(lambda: len(children()) == 2, "only its own child and sidecar to be left")
        print(os.waitstatus_to_exitcode(os.waitpid(own, 0)[1]))
    """
    assert python(code, within=container) == "7"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")
def test_a_sidecar_ends_when_its_owner_drops_privileges(python):
    code = """
        import ctypes, logging
        from tests.support.waiting import wait_for

        PR_SET_CHILD_SUBREAPER = 36
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
        # The other user may be unable to start this Python, which is worth a warning.
        logging.disable(logging.WARNING)
        with Locks(url).lock("report", at_most="1m"):
            forked = wait_for(
                lambda: [pid for pid in map(int, children()) if os.getpgid(pid) != pid],
                "the sidecar",
            )
        os.setuid(65534)
        print(os.waitpid(forked[0], 0)[1])
    """
    assert python(code) == "0"


def test_a_forked_child_cannot_write_to_its_parents_sidecar(python):
    code = """
        import warnings

        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)

        def report():
            maps = Path("/proc/self/maps").read_text().splitlines()
            print(any(" rw-s " in each and "(deleted)" in each for each in maps), flush=True)

        with Locks(url).lock("report", at_most="1m"):
            report()
            run_in_a_child(report)
    """
    assert python(code).split() == ["True", "False"]


def test_its_socket_is_closed_at_the_exit(python):
    code = """
        import gc, socket

        def print_open_sockets():
            sockets = [each for each in gc.get_objects() if type(each) is socket.socket]
            print(sum(each.fileno() > 0 for each in sockets))

        with Locks(url).lock("report", at_most="1m"):
            print_open_sockets()
    """
    last_hook = "import atexit; atexit.register(lambda: print_open_sockets())"
    assert python(code, first=last_hook).split() == ["1", "0"]


def test_under_gevent_any_thread_can_hold_a_lock(python):
    code = """
        import gevent

        def work():
            with Locks(url).lock("report", at_most="1m") as lease:
                return lease.lost

        print(gevent.get_hub().threadpool.apply(work))
    """
    assert python(code, first="from gevent import monkey; monkey.patch_all()") == "False"


@pytest.mark.matrix
def test_a_starved_process_uses_its_own_connection_if_the_server_has_no_more(monkeypatch):
    with PostgresServer(settings={"max_connections": 10}) as server, ExitStack() as stack:
        locks = stack.enter_context(Locks(server.url))
        lease = stack.enter_context(locks.lock("report", at_most="5m"))
        with suppress(psycopg.OperationalError):
            while True:
                stack.enter_context(closing(server.connect()))
        monkeypatch.setattr(route, "gil_wait", lambda: 1.0)
        assert lease.extend("5m")
        assert lease.release()


@pytest.mark.parametrize(
    ("waits", "cores_used", "is_starved"),
    [
        pytest.param([216, 51, 19, 132, 915], 1, True, id="never three late in a row"),
        pytest.param([70] * 8, 1, True, id="always a little late"),
        pytest.param([1100], 1, True, id="one long call"),
        pytest.param([5, 900, 5, 900, 5], 1, False, id="two garbage collections"),
        pytest.param([20] * 50, 1, False, id="merely busy"),
        pytest.param([300] * 8, 0.05, False, id="a crowded host"),
        pytest.param([300] * 3 + [0] * 21, 1, False, id="calm again"),
    ],
)
def test_starvation_is_told_by_the_recent_waits(waits, cores_used, is_starved):
    now = 0
    gauge = link._Gauge(lambda: now, lambda: now * cores_used)
    for milliseconds in waits:
        now += link.TICK + milliseconds / 1000
        gauge.tick()
    assert bool(gauge.wait()) == is_starved


@pytest.mark.parametrize(
    ("wait", "due", "is_starved"), [(0.02, 0, True), (0.02, 4.5, False), (0.005, 0, False)]
)
def test_shorter_waits_count_once_a_renewal_is_overdue(wait, due, is_starved):
    now = 0
    gauge = link._Gauge(lambda: now, lambda: now)
    while now < 5:
        now += link.TICK + wait
        gauge.tick(due)
    assert bool(gauge.wait()) == is_starved


@pytest.fixture
def sqlite(tmp_path):
    with closing(open_store(f"sqlite:///{tmp_path}/jobs.db", StoreOptions(deadline=1))) as store:
        store.context.database.call(lambda own: on_driver(own, "CREATE TABLE payments (id)"))
        yield store.context.database


def test_a_write_on_sqlite_starts_over_when_starvation_sets_in(sqlite, monkeypatch):
    tries = count(1)

    def pay(connection):
        on_driver(connection, "INSERT INTO payments VALUES (?)", [next(tries)])
        monkeypatch.setattr(sqlite_database, "gil_wait", lambda: 1.0)
        return on_driver(connection, "SELECT id FROM payments").rows

    assert sqlite.call(pay, atomic=True) == [(2,)]


def test_a_thread_that_waits_long_for_the_gil_takes_no_write_lock(sqlite, monkeypatch):
    monkeypatch.setattr(sqlite_database, "measure_gil_wait", lambda: 1.0)
    with pytest.raises(StoreError, match="other threads kept the GIL"):
        sqlite.call(lambda _: pytest.fail("it took the lock"), atomic=True)

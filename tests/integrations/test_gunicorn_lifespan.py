"""A lifespan in real gunicorn workers."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

SITE = """\
import os, time
from onbeat import Scheduler
app = Scheduler("sqlite:///shop.db")

@app.lifespan
def resources():
    print("opening in", os.getpid())
    time.sleep(float(os.environ.get("TAKES", 0)))
    if "URL" in os.environ:
        raise OSError("no " + os.environ["URL"])
    yield
    print("closed in", os.getpid())

def site(environ, start_response): ...
"""


@pytest.fixture
def gunicorn(launch, tmp_path):
    (tmp_path / "shop.py").write_text(SITE)
    hook = "from onbeat.integrations.gunicorn import post_worker_init"
    (tmp_path / "gunicorn.conf.py").write_text(hook)
    flags = "--bind=127.0.0.1:0", "--no-control-socket", "--preload", "--log-level=info"
    return lambda *more, **variables: launch(
        "-m", "gunicorn", *flags, *more, "shop:site", **variables
    )


def test_it_opens_in_each_worker_even_for_longer_than_gunicorns_timeout(gunicorn, tmp_path):
    (tmp_path / "shop.py").write_text(SITE + "import logging; logging.basicConfig(level='INFO')")
    master = gunicorn("--workers=2", "--timeout=2", TAKES="4")
    master.wait_for_log("joined", times=2)
    master.terminate()
    log = master.finished()
    assert (log.count("opening in"), log.count("closed in")) == (2, 2)
    assert f"opening in {master.pid}" not in log


def test_a_failure_ends_the_master_and_shows_no_password(gunicorn):
    log = gunicorn(URL="redis://:hunter2@db").finished(status=3)
    assert "its lifespan raised" in log
    assert "OSError: no redis://:***@db" in log
    assert "hunter2" not in log


def test_sigterm_ends_a_worker_whose_lifespan_is_opening(gunicorn):
    master = gunicorn("--graceful-timeout=600", TAKES="600")
    master.wait_for_log("opening in")
    master.terminate()
    assert "Traceback" not in master.finished()

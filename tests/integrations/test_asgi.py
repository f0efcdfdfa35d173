"""Real Uvicorn processes, with FastAPI."""

import signal
from pathlib import Path

import pytest

from onbeat import Admin
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def uvicorn(launch, postgres, namespace):
    def start():
        return launch(
            *("-m", "uvicorn", "--port=0", f"--app-dir={Path(__file__).parent}", "asgi_site:site"),
            ONBEAT_STORE=postgres.url,
            ONBEAT_NAMESPACE=namespace,
        )

    return start


@pytest.fixture
def admin(postgres, namespace):
    with Admin(postgres.url, namespace=namespace) as admin:
        yield admin


def test_handlers_share_the_loop_and_no_store_call_is_made_on_it(uvicorn, admin):
    server = uvicorn()
    with server.client() as client:
        assert [client.post("/count").json() for _ in range(3)] == [1, 2, 3]
    server.send_signal(signal.SIGINT)
    assert "calls on the loop: []" in server.finished()
    assert [node.state for node in admin.nodes(ended=True)] == ["left"]


@pytest.mark.matrix
def test_a_loop_that_is_blocked_for_three_leases_loses_none(uvicorn, admin, tmp_path):
    blocked = uvicorn()
    with blocked.client() as client:
        run_id = admin.enqueue("wait")
        wait_for((tmp_path / "waiting").exists, "the run to start")
        # It would reap the first, were that to fall silent.
        uvicorn().wait_for_log("startup complete")
        before = {node.id for node in admin.nodes()}
        client.post("/block?seconds=6").raise_for_status()
    wait_for(lambda: admin.run(run_id).finished, "the run to end")
    assert (admin.run(run_id).state, admin.run(run_id).result) == ("succeeded", "1")
    assert {node.id for node in admin.nodes()} == before

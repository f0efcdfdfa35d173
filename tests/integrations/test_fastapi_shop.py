"""examples/fastapi_shop, run as its README says."""

import json
import re
import shutil
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest

from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

TYPED_CALLS = """\
from typing import assert_type
from shop.orders import cancel_unpaid

async def calls() -> None:
    handle = await cancel_unpaid.using(delay="1m").aenqueue(1)
    assert_type(await handle.aresult(), None)
    await cancel_unpaid.aenqueue("1")
    cancel_unpaid.enqueue()
"""


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parents[2] / "examples/fastapi_shop", tmp_path / "shop")


@pytest.fixture
def database_url(postgres):
    return postgres.create_database().replace("postgresql://", "postgresql+asyncpg://")


@pytest.fixture
def mail_service():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            mail = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.received.append((mail["text"], self.headers["x-request-id"]))
            self.send_response(202)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received = []
        Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


def test_its_own_tests_pass(launch, folder, database_url):
    output = launch("-m", "pytest", folder=folder, TEST_DATABASE_URL=database_url).finished()
    assert "6 passed" in output


def test_it_serves_under_uvicorn(launch, folder, database_url, mail_service):
    variables = {
        "DATABASE_URL": database_url,
        "MAIL_URL": f"http://127.0.0.1:{mail_service.server_port}/send",
        "TIME_TO_PAY": "1s",
        "NO_PROXY": "127.0.0.1",
    }
    launch("-m", "shop.models", folder=folder, **variables).finished()
    command = "-m", "uvicorn", "--factory", "shop.main:create_site", "--port=0", "--workers=2"
    server = launch(*command, folder=folder, **variables)
    server.wait_for_log("startup complete", times=2)
    with server.client() as client:
        order = {"tenant": "acme", "cents": 500, "email": "buyer@example.com"}
        client.post("/orders", json=order, headers={"x-request-id": "first"})
        wait_for(lambda: mail_service.received, "the mail")
        assert mail_service.received == [("Order 1 was cancelled.", "first")]
        assert client.get("/orders/1").json()["status"] == "cancelled"

        digest = {"email": "owner@example.com", "cron": "* * * * * *"}
        client.put("/tenants/acme/digest", json=digest)
        wait_for(lambda: ("Paid orders: 0", "none") in mail_service.received, "a digest")
        assert client.post("/tenants/acme/digest/pause").json()["paused"]
        assert client.get("/onbeat/healthz").status_code == 200
    server.terminate()
    server.wait_for_log("shutdown complete", times=2)
    assert "Traceback" not in server.log()


def test_it_passes_strict_mypy_and_its_tasks_keep_their_types(launch, folder):
    (folder / "calls.py").write_text(TYPED_CALLS)
    output = launch("-m", "mypy", "--strict", ".", folder=folder).finished(status=1)
    errors = re.findall(r"^(.+?):(\d+): error: .*\[([\w-]+)\]$", output, re.MULTILINE)
    assert errors == [("calls.py", "7", "arg-type"), ("calls.py", "8", "call-arg")], output

"""The command lines in deploy/, with their probes and graces."""

import re
import secrets
import signal
import subprocess
import sys

import pytest
import yaml

from onbeat import Scheduler
from onbeat._runner.processes import TERM_GRACE
from onbeat.cli.supervisor.children import _TIME_TO_EXIT
from tests.deploy.files import HEALTH_CHECK, LAUNCHES, resources, text_of
from tests.integrations.conftest import launch  # noqa: F401
from tests.support.waiting import wait_for

APPLICATION = """
from onbeat import Scheduler

app = Scheduler()

@app.task(require={"gpu": "yes"})
def transcode(): ...
"""
NODES = [name for name, each in LAUNCHES.items() if each.words[0] == "run"]


def address_of(given):
    return given.flag("--health") or given.flag("--bind")


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.parametrize("name", LAUNCHES)
def test_each_command_starts_answers_and_stops(name, launch, tmp_path):  # noqa: F811
    given = LAUNCHES[name]
    (tmp_path / "shop.py").write_text(APPLICATION)
    variables = {each: secrets.token_hex(24) for each in given.variables}
    variables["ONBEAT_STORE"] = f"sqlite:///{tmp_path}/shop.db"
    words = ["127.0.0.1:0" if each == address_of(given) else each for each in given.words]
    program = launch("-m", "onbeat", *words, ONBEAT_LOG_FORMAT="json", **variables)
    with program.client() as client:
        wait_for(lambda: client.get("/readyz").status_code == 200, "readiness", timeout=60)
        for _, path in given.probes:
            assert client.get(path).status_code == 200
        token = {"Authorization": f"Bearer {variables['ONBEAT_METRICS_TOKEN']}"}
        assert "onbeat_startable_runs{" in client.get("/metrics", headers=token).text
        check = HEALTH_CHECK[-1].replace("8643", str(client.base_url.port))
    if name == "docker":
        subprocess.run([sys.executable, "-c", check], check=True)
    program.send_signal(signal.SIGTERM)
    # With no token missing, none is generated and printed.
    assert "is not set" not in program.finished()


@pytest.mark.parametrize("name", [name for name, each in LAUNCHES.items() if each.probes])
def test_probes_go_to_the_port_that_the_command_opens(name):
    given = LAUNCHES[name]
    assert {f"0.0.0.0:{port}" for port, _ in given.probes} == {address_of(given)}


@pytest.mark.parametrize("name", NODES)
def test_each_grace_covers_the_longest_stop(name):
    given = LAUNCHES[name]
    app = Scheduler("memory://", shutdown_grace=given.flag("--shutdown-grace"))

    @app.lifespan
    def resources():
        yield {}

    app.start()
    try:
        # A command job that is running adds the time between its SIGTERM and its SIGKILL.
        longest = app._threads.longest_stop() + TERM_GRACE + _TIME_TO_EXIT
    finally:
        app.stop()
    assert longest < given.grace
    # The margin that the files and the guide state.
    assert longest == app._settings.shutdown_grace / 1000 + 15


def test_a_deployment_with_gpus_rolls_without_a_spare_one():
    spec = resources("kubernetes.yaml", "Deployment")["onbeat-gpu"]["spec"]
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    pod = spec["template"]["spec"]
    (toleration,) = pod["tolerations"]
    assert toleration["key"] in pod["containers"][0]["resources"]["limits"]


def test_variables_come_from_outside_the_files():
    for service in yaml.safe_load(text_of("compose.yaml"))["services"].values():
        for name, value in service["environment"].items():
            assert re.fullmatch(rf"\${{{name}:\?.*}}", value)
    for deployment in resources("kubernetes.yaml", "Deployment").values():
        for variable in deployment["spec"]["template"]["spec"]["containers"][0]["env"]:
            assert variable.keys() == {"name", "valueFrom"}

"""What the files in deploy/ say, read in one form."""

import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import yaml

FOLDER = Path(__file__).parents[2] / "deploy"


class Launch(NamedTuple):
    """One way in which a file starts onbeat."""

    words: list[str]
    # The names of the variables that it is given.
    variables: list[str]
    # Seconds from SIGTERM to SIGKILL.
    grace: int
    # The port and path of each probe.
    probes: list[tuple[int, str]]

    def flag(self, name):
        return self.words[self.words.index(name) + 1] if name in self.words else None


def text_of(name):
    return (FOLDER / name).read_text()


def resources(name, kind):
    documents = yaml.safe_load_all(text_of(name))
    return {each["metadata"]["name"]: each for each in documents if each["kind"] == kind}


def _find(pattern, name):
    return re.search(pattern, text_of(name), re.MULTILINE)[1]


HEALTH_CHECK = json.loads(_find(r"^ +CMD (.*)", "Dockerfile"))


def _launches():
    needed = ["ONBEAT_STORE", "ONBEAT_METRICS_TOKEN"]
    port, path = re.search(r", (\d+)\).*'GET', '(.*?)'", HEALTH_CHECK[-1]).groups()
    of_image = [(int(port), path)]
    words = json.loads(_find(r"^CMD (.*)", "Dockerfile"))
    grace = int(_find(r"--stop-timeout (\d+)", "Dockerfile"))
    yield "docker", Launch(words, needed, grace, of_image)

    for name, service in yaml.safe_load(text_of("compose.yaml"))["services"].items():
        grace = int(service.get("stop_grace_period", "10s").removesuffix("s"))
        yield (
            f"compose-{name}",
            Launch(service["command"], [*service["environment"]], grace, of_image),
        )

    for name, deployment in resources("kubernetes.yaml", "Deployment").items():
        pod = deployment["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        ports = {each["name"]: each["containerPort"] for each in container["ports"]}
        calls = [
            container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")
        ]
        launch = Launch(
            [part for word in container["args"] for part in word.split("=", 1)],
            [each["name"] for each in container["env"]],
            pod.get("terminationGracePeriodSeconds", 30),
            [(ports[each["port"]], each["path"]) for each in calls],
        )
        yield name, launch

    words = shlex.split(_find(r"^ExecStart=\S+/onbeat (.*)", "onbeat.service"))
    grace = int(_find(r"^TimeoutStopSec=(\d+)s", "onbeat.service"))
    yield "systemd", Launch(words, needed, grace, [])


LAUNCHES = dict(_launches())

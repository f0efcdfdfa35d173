"""Real uWSGI processes, which fork from C."""

from pathlib import Path

import pytest

from tests.integrations.recycling import check_that_all_runs_once

pytestmark = pytest.mark.slow


@pytest.fixture
def uwsgi(launch, store_url, namespace):
    def start(*flags, **variables):
        return launch(
            *("-c", "import pyuwsgi; pyuwsgi.run()", "--http-socket=127.0.0.1:0", "--master"),
            *("--enable-threads", "--die-on-term", "--need-app", "--module=uwsgi_site:site"),
            *(f"--pythonpath={Path(__file__).parent}", *flags),
            **{"ONBEAT_STORE": store_url, "ONBEAT_NAMESPACE": namespace} | variables,
        )

    return start


@pytest.mark.parametrize(
    ("store_url", "flag"),
    [("postgresql", "--py-call-uwsgi-fork-hooks"), ("sqlite", "--lazy-apps")],
    indirect=["store_url"],
)
def test_each_window_and_task_runs_once_while_workers_are_recycled(
    uwsgi, noted, store_url, namespace, flag
):
    busy = {} if flag == "--lazy-apps" else {"BUSY": "1"}
    master = uwsgi("--workers=3", "--max-requests=8", "--min-worker-lifetime=0", flag, **busy)
    check_that_all_runs_once(master, noted, store_url, namespace)

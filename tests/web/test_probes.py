"""/healthz, /readyz and /metrics, with real nodes and real outages."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from onbeat import Scheduler
from onbeat.web.http import MOST_THREADS
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for
from tests.web.support import API, BROWSER, TOKEN, done, refused

pytestmark = pytest.mark.slow


def answer(client, path, status):
    def ask():
        response = client.get(path)
        return response.status_code == status and response.json()

    return wait_for(ask, f"{status} from {path}")


def test_a_node_that_is_alive_but_not_working_is_unhealthy_until_it_works(web, url):
    app, freed = Scheduler(url, node_timeout="1s"), threading.Event()
    app.every("100ms", name="tick")(lambda: None)
    web.console(app)
    prober, operator = web.client(), web.client(TOKEN)
    with app:
        assert done(prober.get("/healthz")) == {"status": "ok"}
        planner = app._threads._node.planner
        step = planner.step
        planner.step = lambda: freed.wait() and step()
        try:
            assert answer(prober, "/healthz", 503) == {"status": "stalled", "stalled": ["planner"]}
            assert prober.head("/healthz").status_code == 503
            assert done(prober.get("/readyz")) == {"status": "ok"}
            wait_for(lambda: operator.items("nodes")[0]["stalled"], "the node to say so")
        finally:
            freed.set()
        assert answer(prober, "/healthz", 200) == {"status": "ok"}


def test_while_the_store_is_away_it_is_healthy_but_not_ready(web, postgres, namespace, monkeypatch):
    monkeypatch.setenv("ONBEAT_NAMESPACE", namespace)
    with Proxy(postgres.url) as proxy:
        console = web.console(proxy.url)
        prober, operator = web.client(), web.client(TOKEN)
        assert answer(prober, "/readyz", 200) == {"status": "ok"}
        proxy.cut()
        assert answer(prober, "/readyz", 503) == {"status": "the store is away"}
        assert done(prober.get("/healthz")) == {"status": "ok"}
        assert refused(operator.get(f"{API}/jobs"), 503)
        assert refused(operator.post(f"{API}/pause"), 503)
        page = operator.get("/jobs", headers=BROWSER)
        assert (page.status_code, page.headers["Content-Type"][:9]) == (503, "text/html")
        assert (
            f'onbeat_store_up{{onbeat_namespace="{namespace}"}} 0' in operator.get("/metrics").text
        )
        assert web.client().log_in(TOKEN)["role"] == "operator"
        proxy.restore()
        assert answer(prober, "/readyz", 200) == {"status": "ok"}
        assert answer(operator, f"{API}/summary", 200)["paused"] is None
        console.close()


def test_probes_answer_while_every_thread_waits_for_a_silent_store(web, redis_server, namespace):
    crowd = 2 * MOST_THREADS
    with Proxy(redis_server.url) as proxy, ThreadPoolExecutor(crowd) as pool:
        console = web.console(proxy.url, namespaces=[namespace])
        prober, operator = web.client(), web.client(TOKEN)
        assert operator.items("jobs") == []
        proxy.go_silent()
        waiting = [pool.submit(operator.get, f"{API}/jobs") for _ in range(crowd)]
        assert answer(prober, "/readyz", 503) == {"status": "the store is away"}
        assert done(prober.get("/healthz")) == {"status": "ok"}
        assert not all(each.done() for each in waiting)
        proxy.cut()
        assert {each.result().status_code for each in waiting} == {503}
        console.close()


def test_while_the_store_is_away_a_browser_reads_nothing_and_can_sign_out(
    web, postgres, namespace, monkeypatch, caplog
):
    monkeypatch.setenv("ONBEAT_NAMESPACE", namespace)
    with Proxy(postgres.url) as proxy:
        console, browser = web.console(proxy.url), web.client()
        browser.log_in(TOKEN)
        assert browser.items("jobs") == []
        proxy.cut()
        page = browser.get("/jobs", headers=BROWSER)
        assert (page.status_code, "Sign out" in page.text) == (503, True)
        done(browser.post("/logout"))
        assert not browser.cookies
        assert "a logout holds in this process only" in caplog.text
        console.close()


def test_a_viewer_scrapes_metrics_in_which_no_key_is_a_label(shop, viewer):
    shop.charge.using(key="order-42").enqueue(42)
    shop.charge.using(key="order-43", delay="1h").enqueue(43)
    shop.advance("70s")
    response = viewer.get("/metrics")
    assert response.headers["Content-Type"].startswith("text/plain")
    runs = {
        (sample.labels["job_name"], sample.labels["outcome"]): sample.value
        for family in text_string_to_metric_families(response.text)
        for sample in family.samples
        if sample.name == "onbeat_runs_total" and sample.value
    }
    assert runs == {("charge", "failed"): 1, ("report", "succeeded"): 1, ("sync", "succeeded"): 2}
    assert "order-4" not in response.text
    newer = viewer.get("/metrics", headers={"Accept": "application/openmetrics-text"})
    assert newer.text.endswith("# EOF\n")


def test_without_the_extra_metrics_say_how_to_install_it(viewer, monkeypatch):
    monkeypatch.setattr("onbeat.metrics.exposition.find_spec", lambda _: None)
    assert "pip install 'onbeat[metrics] @ git" in refused(viewer.get("/metrics"), 501)

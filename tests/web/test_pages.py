"""What the pages say, without a browser."""

import html
import re
from html.parser import HTMLParser
from urllib.parse import urljoin

import pytest

from onbeat import current_run
from tests.engine.conftest import _cluster
from tests.web.support import BROWSER, TOKEN, Shop

pytestmark = pytest.mark.slow

HOSTILE = "\"'><x-bad onx=1>{{7*7}}"


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links = [], set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "a":
            self.links.add(dict(attributes)["href"].partition("#")[0])


def crawl(client, start="/", most=80):
    """Each page that links lead to, with its text."""
    pages, waiting = {}, [start]
    while waiting and len(pages) < most:
        if (path := waiting.pop(0)) not in pages:
            response = client.get(path, headers=BROWSER)
            assert response.status_code == 200, path
            pages[path] = response.text
            waiting += sorted(urljoin(path, link) for link in Parsed(response.text).links)
    return pages


def verdict(client, job):
    text = client.get("/job", params={"name": job}).text
    section = re.search(r'id="verdict".*?>(.*?)</section>', text, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", section)).split())


def test_every_link_leads_to_a_page_on_every_store(any_store_url, namespace, web, caplog):
    for cluster in _cluster(any_store_url, namespace, caplog):
        with cluster.admin:
            shop = Shop(cluster)
            shop.failures(1)
            shop.admin.run_now("sync")
            shop.app.batch([shop.charge.prepare(1)], then=shop.charge.prepare(2))
            shop.advance("2s")
            web.console(cluster.admin, namespaces=[namespace])
            pages = crawl(web.client(TOKEN))
    assert {path.partition("?")[0] for path in pages} == {
        *("/", "/jobs", "/job", "/editor", "/runs", "/run", "/queue", "/dead-letters"),
        *("/batches", "/batch", "/nodes", "/locks", "/audit"),
    }


def test_an_empty_store_says_what_to_do(operator):
    pages = crawl(operator)
    assert "Jobs appear when a node declares them" in pages["/jobs"]
    for path in (
        "/jobs",
        "/runs",
        "/queue",
        "/batches",
        "/dead-letters",
        "/nodes",
        "/locks",
        "/audit",
    ):
        assert 'class="empty"' in pages[path], path


def test_users_text_stays_text_and_nothing_is_inline(cluster, operator):
    def fail(text: str = ""):
        current_run().step(HOSTILE, lambda: HOSTILE)
        raise ValueError(HOSTILE)

    app = cluster.app(node_name=HOSTILE, labels={HOSTILE: HOSTILE, "zone": HOSTILE})
    options = {"group": HOSTILE, "description": HOSTILE}
    app.every("10s", name=HOSTILE, shards=[HOSTILE], **options)(fail)
    app.job(after=HOSTILE, name=f"{HOSTILE}2")(fail)
    task = app.task(name=f"{HOSTILE}3")(fail)
    cluster.start(app)
    task.using(key=HOSTILE).enqueue(HOSTILE)
    task.using(key=f"{HOSTILE}2", delay="1h").enqueue(HOSTILE)
    app.batch([task.prepare(HOSTILE)], then=task.prepare(), key=HOSTILE)
    table = {"every": "1h", "command": HOSTILE, "env": {"A": HOSTILE}, **options}
    cluster.admin.acting_as(HOSTILE).put_job(f"{HOSTILE}4", table)
    cluster.advance("15s")
    with cluster.admin._context.locks.lock("<x-bad onx=1>"):
        pages = crawl(operator)
    showing = {path.partition("?")[0] for path, text in pages.items() if "&lt;x-bad" in text}
    assert showing == {path.partition("?")[0] for path in pages}
    for path, text in pages.items():
        for tag, attributes in Parsed(text).tags:
            assert tag not in ("x-bad", "style"), path
            assert tag != "script" or attributes["src"].startswith("/static/"), path
            assert not [name for name in attributes if name.startswith(("on", "style"))], path


def test_hidden_arguments_are_on_no_page(web, shop):
    shop.charge.enqueue(1, "4111-1111")
    shop.charge.using(delay="1h").enqueue(2, "4111-1111")
    shop.advance("2s")
    web.console(shop.admin)
    assert "4111-1111" in "".join(crawl(web.client(TOKEN)).values())
    web.console(shop.admin, hide_arguments=True)
    assert "4111-1111" not in "".join(crawl(web.client(TOKEN)).values())


def test_one_page_says_whether_the_report_went_out_where_and_why_not(cluster, operator):
    mood = ["fine"]

    def report():
        if mood == ["broken"]:
            raise ValueError("no paper")
        current_run().sleep("90s" if mood == ["slow"] else "2s")

    app = cluster.app(node_name="web-1", node_timeout="1m")
    app.every("1m", name="report")(report)
    app.job(after="report", name="archive")(lambda: None)
    node = cluster.start(app)
    assert "Its first window is at 00:01:00 UTC" in verdict(operator, "report")
    cluster.advance("70s")
    assert "00:01:00 UTC succeeded on web-1 in 2 s" in verdict(operator, "report")
    mood[:] = ["broken"]
    cluster.advance("1m")
    assert "00:02:00 UTC failed on web-1. ValueError: no paper" in verdict(operator, "report")
    assert "it waits for report. That window of report failed" in verdict(operator, "archive")
    mood[:] = ["slow"]
    cluster.advance("2m")
    assert re.search("00:04:00 UTC was skipped. .*run", verdict(operator, "report"))
    node.kill()
    cluster.advance("3m")
    assert "00:05:00 UTC has not run, and is 2 min 10 s overdue" in verdict(operator, "report")


def test_the_runs_page_leaves_delayed_tasks_to_the_queue(shop, operator):
    later = shop.admin.enqueue("charge", "[1]", delay="1h")
    (past,) = shop.failures(1)
    runs, queue = (operator.get(path).text for path in ("/runs", "/queue"))
    assert (past in runs, later in runs, later in queue) == (True, False, True)

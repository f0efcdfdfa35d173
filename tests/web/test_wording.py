"""No message in the console names a route or a command, or prints a raw timestamp."""

import ast
import html
import re
from pathlib import Path

import pytest

import onbeat
from onbeat import RetryLater
from onbeat.web.wording import reword, reword_reason
from tests.support.cluster import START
from tests.web.support import API, BROWSER, refused, routes_of
from tests.web.test_pages import crawl

SOURCE = Path(onbeat.__file__).parent
FROM_A_PAGE = {"X-Onbeat-Console": "1"}
COMMANDS = "run|jobs|runs|nodes|locks?|batches|export|import|migrate|pause|resume|retry|cancel"
FOREIGN = re.compile(
    rf"`onbeat |onbeat ({COMMANDS})\b|\b(run-now|reset-cursor|force-open)\b|/api/v1"
    r"|\b(GET|POST|PUT) /?[a-z]|\d{4}-\d\d-\d\dT\d\d:\d\d"
)


def clock(instant):
    return f"{instant:%H.%M}"


def text_of(page):
    return html.unescape(re.sub(r"<[^>]+>", " ", page))


def messages_in(path):
    """The strings of a module, but for its docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if is_text and node not in docstrings and " " in node.value:
            yield node.value


def test_each_command_that_a_message_names_has_words_for_the_console():
    packages = ("admin", "_policy", "_shared", "_jobfiles", "locks", "stores", "web")
    modules = [path for each in packages for path in (SOURCE / each).rglob("*.py")]
    found = {
        text
        for path in modules
        if path.name != "wording.py"
        for text in messages_in(path)
        # A time in the source is an example of what to type.
        if FOREIGN.search(re.sub(r"\d", "", text))
    }
    assert len(found) > 20
    assert [text for text in found if FOREIGN.search(reword(text, clock))] == []


def test_no_template_or_script_names_a_command():
    for path in [*(SOURCE / "web").rglob("*.html"), *(SOURCE / "web").rglob("*.js")]:
        assert not re.search(rf"onbeat ({COMMANDS}|command)\b", path.read_text()), path


def test_the_users_own_text_is_not_reworded():
    at = "2030-01-07T08:00:00+01:00"
    assert reword(f"it's held until {at}; it's late", clock) == "it's held until 08.00; it's late"
    for message in (f"its key '{at}' is taken", "there is no job '`onbeat retry`'"):
        assert reword(message, clock) == message
    assert reword_reason(f"missed (3 windows, the last at {at})", clock).endswith("at 08.00)")
    assert reword_reason(f"app.Expired: valid until {at}", clock).endswith(at)


@pytest.mark.slow
def test_no_page_of_a_troubled_cluster_has_one(shop, cluster, operator, viewer):
    def throttled():
        raise RetryLater("1h", hold="task")

    app = cluster.app(node_name="b", node_timeout="1m")
    held = app.task(name="throttled")(throttled)
    app.every("1m", name="broken")(lambda: 1 / 0)
    node = cluster.start(app)
    held.enqueue()
    shop.failures(1)
    held.enqueue()
    shop.admin.pause("report")
    shop.advance("3m")
    shop.admin.resume("report")
    shop.admin.backfill("report", START)
    shop.advance("5s")
    assert "RetryLater until 2030" in str(operator.items("queue"))
    assert not FOREIGN.search(text_of(operator.get("/queue").text))
    node.kill()
    shop.admin.pause(everything=True)
    raw = str(operator.items("runs") + operator.items("changes") + operator.items("doctor"))
    for phrase in ("the last at 2030", "from 2030", "`onbeat resume"):
        assert phrase in raw
    for client in (operator, viewer):
        pages = crawl(client, most=100)
        for path in ("/job?name=zz", "/run?id=zz", "/batch?id=zz", "/runs?since=zz", "/zz"):
            pages[path] = client.get(path, headers=BROWSER).text
        assert "Resume everything, on the overview, lifts" in pages["/"]
        assert {
            path: m[0] for path, page in pages.items() if (m := FOREIGN.search(text_of(page)))
        } == {}


def test_a_refusal_names_a_command_only_to_a_program(shop, console, operator):
    for method, route in routes_of(console):
        if route.startswith(API) and "{" in route:
            path = re.sub(r"{\w+}", "0", route)
            reply = operator.request(method, path, headers=FROM_A_PAGE)
            assert not FOREIGN.search(reply.text), (method, route)
    assert "`onbeat jobs` lists them" in refused(operator.get(f"{API}/jobs/0"), 404)
    assert "the Jobs page" in refused(operator.get(f"{API}/jobs/0", headers=FROM_A_PAGE), 404)

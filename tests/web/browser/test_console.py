"""An operator's main flows, in a browser."""

import re

import pytest
from playwright.sync_api import expect

from onbeat import Admin
from tests.support.servers import RedisServer
from tests.support.waiting import wait_for
from tests.web.browser.conftest import Shop
from tests.web.support import VIEWER_TOKEN

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="alert(1)">'


def press(scope, name):
    button = scope.get_by_role("button", name=name, exact=True)
    # First, so that it is the page with the button whose scripts have loaded.
    button.wait_for()
    button.page.wait_for_load_state()
    button.click()


def confirm(page, verb):
    press(page.locator("#confirm"), verb)


def test_did_the_report_go_out_and_where(shop, visit):
    page = visit(shop)
    expect(page.locator("#health")).to_contain_text("The cluster is healthy")
    page.keyboard.press("/")
    page.keyboard.type("rep\n")
    page.wait_for_url(re.compile("search=rep"))
    page.get_by_role("link", name="report", exact=True).click()
    expect(page.locator("#verdict")).to_contain_text("08:00:00 CET")
    press(page, "Run now")
    expect(page.locator("#verdict")).to_contain_text(re.compile(r"succeeded on web-\d"))
    press(page, "Pause")
    expect(page.locator("#verdict")).to_contain_text("on-call (console) paused it")
    press(page, "Resume")
    expect(page.locator("#verdict")).not_to_contain_text("paused")
    page.get_by_role("link", name="Audit log").click()
    expect(page.locator("tbody tr")).to_contain_text(["Resume", "Pause", "Run now"])
    expect(page.locator("tbody tr").first).to_contain_text("JST")


def test_changing_the_zone_keeps_the_dialect(shop, visit):
    shop.admin.override("sync", "0 8 1-7 * mon", dialect="celery")
    words = shop.admin.job("sync").in_words
    page = visit(shop, "/job?name=sync")
    press(page, "Change schedule")
    dialog = page.locator("#change-schedule")
    dialog.get_by_label("Time zone").fill("Asia/Tokyo")
    expect(dialog.locator(".preview li").nth(1)).to_contain_text("08:00:00 Asia/Tokyo")
    expect(dialog.locator(".preview li", has_text="Mon")).to_have_count(5)
    press(dialog, "Save schedule")
    expect(dialog).to_be_hidden()
    assert shop.admin.job("sync").in_words == words.replace("UTC", "Asia/Tokyo")


def test_changing_a_schedule_with_a_preview_and_the_shards(shop, visit):
    page = visit(shop, "/job?name=sync")
    expect(page.locator("#shards")).to_contain_text("web-1 has 1 · web-2 has 1")
    press(page, "Change schedule")
    dialog = page.locator("#change-schedule")
    dialog.get_by_label("Schedule").fill("0 25 * * *")
    expect(dialog.locator(".preview.bad")).to_contain_text("25")
    dialog.get_by_label("Schedule").fill("30 9 1 2 *")
    dialog.get_by_label("Time zone").fill("Asia/Tokyo")
    expect(dialog.locator(".preview li").first).to_contain_text("09:30:00 Asia/Tokyo")
    press(dialog, "Save schedule")
    expect(dialog).to_be_hidden()
    expect(page.locator("#panels")).to_contain_text("30 9 1 2 *")
    expect(page.locator("#panels")).to_contain_text("0 8 1 1 *")
    press(page, "Change shards")
    page.locator("#new-shards").fill("4")
    press(page, "Save shards")
    expect(page.locator(".shards li")).to_have_count(4)
    job = shop.admin.job("sync")
    assert (job.schedule, job.timezone, job.shards) == ("30 9 1 2 *", "Asia/Tokyo", 4)


def test_cancelling_asks_first(shop, visit):
    run_id = shop.admin.run_now("export")
    wait_for(lambda: shop.admin.runs(state="running"), "the run")
    page = visit(shop, f"/run?id={run_id}")
    expect(page.locator("#main")).to_contain_text("3 of 10")
    press(page, "Cancel")
    page.keyboard.press("Escape")
    expect(page.locator("#confirm")).to_be_hidden()
    assert [each.action for each in shop.admin.changes()] == ["run now"]
    press(page, "Cancel")
    confirm(page, "Cancel run")
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    assert shop.admin.run(run_id).state == "cancelled"


def test_dead_letters_are_read_as_text_and_retried_in_bulk(shop, visit):
    for number in range(3):
        shop.charge.using(key=f"{MARKUP}{number}").enqueue(MARKUP)
    wait_for(lambda: len(shop.admin.runs(state="failed")) == 3, "the failures")
    page = visit(shop, "/dead-letters")
    page.get_by_role("link", name="Failed").first.click()
    page.wait_for_url(re.compile("/run"))
    expect(page.locator("pre").first).to_contain_text(f"ValueError: declined {MARKUP}")
    expect(page.locator("#main img")).to_have_count(0)
    page.go_back()
    shop.accepting.set()
    page.locator("[data-tick]").first.wait_for()
    page.wait_for_load_state()
    page.locator("[data-tick-all]").check()
    press(page, "Retry 3 selected")
    confirm(page, "Retry")
    expect(page.locator("#list")).to_contain_text("No dead letters")
    wait_for(lambda: len(shop.admin.runs(state="succeeded")) == 3, "the retries")


@pytest.mark.matrix
def test_live_updates_keep_scroll_focus_and_typed_text(shop, visit):
    for number in range(40):
        shop.charge.using(key=f"order-{number}", delay=3600 + number).enqueue("")
    page = visit(shop, "/queue")
    button = page.locator("#list tbody tr").nth(30).get_by_role("button")
    button.focus()
    scrolled = page.evaluate("scrollY")
    shop.charge.using(delay="2h").enqueue("")
    expect(page.locator("#list .pager")).to_contain_text("41")
    expect(button).to_be_focused()
    assert page.evaluate("scrollY") == scrolled > 0
    search = page.get_by_label("Exact key")
    search.press_sequentially("order-17")
    expect(page.locator("#list tbody tr")).to_have_count(1)
    expect(search).to_be_focused()
    expect(search).to_have_value("order-17")
    expect(page).to_have_url(re.compile("key=order-17"))


def test_draining_a_node_and_forcing_a_lock_open(shop, visit):
    lease = shop.apps[0].lock("export/eu").try_acquire()
    page = visit(shop, "/nodes")
    press(page, "Drain web-2")
    confirm(page, "Drain")
    expect(page.locator("tr", has_text="web-2")).to_contain_text("Standby")
    page.get_by_role("link", name="Locks").click()
    press(page, "Force open export/eu")
    confirm(page, "Force open")
    expect(page.locator("#list")).to_contain_text("No lock is held")
    assert not lease.release()


def test_creating_running_and_editing_a_stored_job(shop, visit):
    page = visit(shop, "/jobs")
    page.get_by_role("link", name="New job").click()
    page.get_by_label("Name", exact=True).fill("greet")
    page.wait_for_load_state()
    page.get_by_label("Command", exact=True).fill('echo "hello $WHO"')
    page.get_by_label("Environment").fill("WHO=world")
    page.get_by_label("Schedule").fill("sometimes")
    press(page, "Create job")
    expect(page.locator("#mistake-schedule")).to_contain_text("sometimes")
    page.get_by_label("Schedule").fill("0 8 1 1 *")
    for option in page.get_by_label("If windows were missed").locator("option").all()[1:]:
        shop.admin.put_job(
            "probe", {"every": "1h", "command": "true", "missed": option.inner_text()}
        )
    press(page, "Create job")
    press(page, "Run now")
    expect(page.locator("#verdict")).to_contain_text("succeeded")
    page.get_by_role("link", name="See the run").click()
    expect(page.locator("pre")).to_contain_text("hello world")
    page.goto("/editor?name=greet")
    page.get_by_text("Call a URL").click()
    page.get_by_label("URL", exact=True).fill("http://127.0.0.1/warm")
    press(page, "Save changes")
    expect(page.locator("#toasts")).to_contain_text("Saved greet")
    expected = {"cron": "0 8 1 1 *", "http": {"url": "http://127.0.0.1/warm"}}
    assert expected.items() <= shop.admin.stored_jobs()["greet"].items()
    assert "command" not in shop.admin.stored_jobs()["greet"]


@pytest.mark.matrix
def test_a_viewer_switches_namespace_and_theme_and_signs_out(shop, visit, tmp_path):
    with Admin(f"sqlite:///{tmp_path}/shop.db", namespace="staging") as other:
        other.put_job("elsewhere", {"every": "1h", "command": "true"})
    page = visit(shop, "/jobs", VIEWER_TOKEN)
    expect(page.locator("[data-call]")).to_have_count(0)
    page.get_by_label("Namespace: default").click()
    page.get_by_role("link", name="staging").click()
    page.wait_for_url(re.compile("namespace=staging"))
    page.get_by_role("link", name="elsewhere").click()
    page.wait_for_url(re.compile("name=elsewhere"))
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.get_by_label("Account and appearance").click()
    page.get_by_text("Dark", exact=True).click()
    page.reload()
    assert page.evaluate(background) != light
    page.get_by_label("Account and appearance").click()
    press(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    page.goto("/jobs")
    page.get_by_label("Token").fill("a-wrong-token-0123456789")
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_contain_text("wrong")


@pytest.mark.matrix
def test_every_page_fits_a_phone_even_with_long_names(shop, visit):
    long = "x" * 120
    shop.admin.put_job(long, {"every": "1h", "command": long, "group": long})
    failed = shop.charge.using(key=long).enqueue(long)
    shop.charge.using(key=f"{long}2", delay="1h").enqueue(long)
    shop.apps[0].lock(long[:60]).try_acquire()
    wait_for(lambda: shop.admin.runs(state="failed"), "the failure")
    page = visit(shop, viewport={"width": 360, "height": 740})
    lists = ["", "jobs", "runs", "queue", "dead-letters", "nodes", "locks", "audit"]
    single = ["job?name=sync", f"job?name={long}", f"editor?name={long}", f"run?id={failed.id}"]
    for path in lists + single:
        assert page.goto(f"/{path}").ok
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path


@pytest.mark.matrix
def test_an_outage_is_told_and_the_page_recovers_by_itself(visit):
    with RedisServer() as server, Shop(server.url) as shop:
        page = visit(shop, "/nodes")
        server.stop()
        expect(page.locator("#stale")).to_contain_text("The store is not answering")
        expect(page.locator("#list")).to_contain_text("web-1")
        page.reload()
        expect(page.get_by_role("heading", level=1)).to_have_text("The store is not answering")
        assert server.password not in page.content()
        server.start()
        expect(page.get_by_role("heading", level=1)).to_have_text("Nodes")


def test_changing_a_limit_and_pausing_a_partition(shop, visit):
    page = visit(shop, "/job?name=charge")
    press(page, "Change limits")
    dialog = page.locator("#change-limits")
    dialog.get_by_label("Rate", exact=True).fill("often")
    press(dialog, "Save limits")
    expect(dialog.get_by_role("alert")).to_contain_text("is not a rate")
    dialog.get_by_label("Rate", exact=True).fill("2/s")
    dialog.get_by_label("Concurrency of each partition").fill("3")
    press(dialog, "Save limits")
    expect(page.locator("#limits")).to_contain_text("2/s")
    assert shop.admin.job("charge").limits == {"rate": "2/s", "partition_concurrency": "3"}

    press(page, "Pause a partition")
    page.get_by_label("Partition", exact=True).fill(MARKUP)
    press(page, "Pause partition")
    expect(page.locator("#limits")).to_contain_text(MARKUP)
    assert list(shop.admin.job("charge").paused_partitions) == [MARKUP]
    page.locator("#limits").get_by_role("button", name="Resume").click()
    expect(page.locator("#limits")).not_to_contain_text(MARKUP)

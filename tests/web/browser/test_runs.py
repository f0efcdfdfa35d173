"""The pages about runs, locks, nodes and the audit log, in a browser."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from onbeat.triggers import Every
from onbeat.web import Console
from onbeat.web.serving import serve
from tests.support.servers import Nginx
from tests.support.waiting import wait_for
from tests.web.browser.conftest import Shop
from tests.web.browser.test_console import confirm, press
from tests.web.support import TOKEN, Switchboard

pytestmark = pytest.mark.slow

PREFIX = "/ops/onbeat"


def fail(shop, *keys):
    ids = [shop.charge.using(key=key).enqueue("").id for key in keys]
    wait_for(lambda: all(shop.admin.run(each).state == "failed" for each in ids), "the failures")
    return ids


def refresh(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def test_retry_keeps_the_due_time_and_running_now_asks(shop, visit):
    shop.accepting.set()
    run_id = shop.charge.using(key="order-<7>", delay="29m").enqueue("").id
    page = visit(shop, f"/run?id={run_id}")
    press(page, "Cancel")
    expect(page.locator("#confirm-question")).to_contain_text("with the key order-<7>,")
    confirm(page, "Cancel run")
    press(page, "Retry")
    expect(page.locator("div.notice")).to_contain_text(re.compile("Pending.*in 28 min", re.DOTALL))
    press(page, "Cancel")
    confirm(page, "Cancel run")
    press(page, "Run now")
    expect(page.locator("#confirm")).to_contain_text("not due for another 28 min")
    confirm(page, "Run now")
    wait_for(lambda: shop.admin.run(run_id).state == "succeeded", "the run")
    page.get_by_role("link", name="Audit log").click()
    page.wait_for_url(re.compile("audit"))
    page.get_by_label("Search the log").fill("early order-<7>")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name=f"Run {run_id}").click()
    expect(page.locator("div.notice")).to_contain_text("Succeeded")


def test_a_retry_says_what_really_happened_and_takes_an_expired_run(shop, visit):
    fail(shop, "a", "b")
    shop.charge.using(key="a", delay="1h").enqueue("")
    shop.accepting.set()
    page = visit(shop, "/dead-letters?job=charge")
    toasts = page.locator("#toasts")
    press(page, "Retry all")
    confirm(page, "Retry all")
    expect(toasts).to_contain_text("Retrying 1 of 2 runs")
    page.get_by_role("button", name="Retry the run of charge with the key a").click()
    expect(toasts).to_contain_text("its key 'a' already has a pending run")

    expired = shop.charge.using(at=datetime(2020, 1, 1, tzinfo=UTC), expires="1ms")
    shop.admin.pause("charge")
    run_id = expired.enqueue("").id
    wait_for(lambda: shop.admin.run(run_id).state == "skipped", "the expiry")
    page.goto(f"/run?id={run_id}")
    press(page, "Retry")
    expect(page.locator("div.notice")).to_contain_text("Pending")


@pytest.mark.matrix
def test_a_handler_that_ignores_a_cancel_is_only_told_to_stop(shop, visit, tmp_path):
    app = shop._app(f"sqlite:///{tmp_path}/shop.db", "web-3")
    stubborn = app.task(name="stubborn")(lambda: shop.accepting.wait(60))
    with app, app.admin:
        run_id = stubborn.enqueue().id
        wait_for(lambda: shop.admin.run(run_id).state == "running", "the run")
        page = visit(shop, f"/run?id={run_id}")
        press(page, "Cancel")
        confirm(page, "Cancel run")
        expect(page.locator("#toasts")).to_contain_text("The run was told to stop")
        expect(page.locator("div.notice")).to_contain_text("but is still running")
        shop.accepting.set()


@pytest.mark.matrix
def test_a_half_typed_name_gets_suggestions(shop, visit):
    fail(shop, "a")
    page = visit(shop)
    for path in ("/queue", "/dead-letters", "/runs"):
        page.goto(path)
        page.get_by_label("Job or task").fill("cha")
        expect(page.locator("#list")).to_contain_text("Did you mean charge?")
        expect(page.locator("datalist option")).to_have_attribute("value", "charge")
        expect(page.locator("#stale")).to_be_hidden()
        assert page.reload().ok
    page.get_by_label("Job or task").fill(" charge ")
    expect(page.locator("#list .pager")).to_contain_text("1 run")
    page.goto("/runs?job=+charge%09")
    expect(page.locator("#list .pager")).to_contain_text("1 run")


@pytest.mark.matrix
def test_runs_have_a_total_a_way_back_and_links_that_hold_in_any_zone(shop, visit):
    shop.admin.pause("charge")
    noon = datetime(2020, 1, 1, 12, tzinfo=UTC)
    for minute in range(130):
        shop.charge.using(key=f"m{minute}", at=noon + timedelta(minutes=minute)).enqueue("")
    page = visit(shop, "/runs")
    keys = page.locator("tbody .tag.code")
    expect(page.locator(".pager")).to_contain_text("50 of 130 runs")
    for link, first in [("Next", "m79"), ("Next", "m29"), ("Previous", "m79"), ("First", "m129")]:
        page.get_by_role("link", name=f"{link} page").click()
        expect(keys.first).to_have_text(first)
    page.wait_for_load_state()
    page.get_by_label("Due since (JST)").fill("2020-01-01T21:05")
    page.get_by_label("Due by (JST)").fill("2020-01-01T21:06")
    expect(keys).to_have_text(["m6", "m5"])

    abroad = page.context.browser.new_context(timezone_id="America/Lima")
    other = abroad.new_page()
    other.goto(page.url)
    other.get_by_label("Token").fill(TOKEN)
    other.keyboard.press("Enter")
    expect(other.locator("tbody .tag.code")).to_have_text(["m6", "m5"])
    expect(other.get_by_label("Due since")).to_have_value(re.compile("2020-01-01T07:05"))
    abroad.close()


@pytest.mark.matrix
def test_a_drained_node_that_has_stopped_can_be_undrained(shop, visit):
    shop.admin.drain("web-2")
    shop.apps[1].stop()
    page = visit(shop, "/nodes")
    press(page.locator("#drained"), "Undrain web-2")
    expect(page.locator("#drained")).to_have_count(0)
    assert shop.admin.drained() == {}


@pytest.mark.matrix
def test_the_focus_stays_in_a_banner_that_is_replaced(shop, visit):
    def run_report():
        run_id = shop.admin.run_now("report")
        wait_for(
            lambda: run_id in [run.id for run in shop.admin.runs(state="succeeded")], "the run"
        )
        return run_id

    run_report()
    page = visit(shop, "/job?name=report")
    link = page.locator("#verdict").get_by_role("link", name="See the run")
    link.focus()
    run_id = run_report()
    refresh(page)
    expect(link).to_have_attribute("href", re.compile(run_id))
    expect(link).to_be_focused()


@pytest.mark.matrix
def test_no_filter_is_clipped_on_a_phone(shop, visit):
    # How much wider than its box each filter would like to be.
    shortfalls = """() => [...document.querySelectorAll("#filters :is(select, input, span)")].map((field) => {
        const copy = field.cloneNode(true), { width } = field.getBoundingClientRect();
        Object.assign(copy.style, { position: "absolute", width: "auto", maxWidth: "none", fieldSizing: "content" });
        field.after(copy);
        const wanted = copy.getBoundingClientRect().width;
        copy.remove();
        return wanted - width;
    })"""  # noqa: E501
    page = visit(shop, viewport={"width": 360, "height": 740}, has_touch=True, is_mobile=True)
    for path in ("/jobs", "/runs", "/queue", "/dead-letters", "/locks", "/audit"):
        page.goto(path)
        assert max(page.evaluate(shortfalls)) < 1, path


def tour(shop, page, root, lock_name):
    """Open every section, and act in each part of the console."""
    for link in page.locator("#sections a").all():
        with page.expect_navigation() as navigation:
            link.click()
        assert navigation.value.ok, page.url
    tour_dead_letters(shop, page, root)
    tour_locks(shop, page, root, lock_name)
    tour_jobs(shop, page, root)
    tour_schedules(shop, page, root)


def tour_dead_letters(shop, page, root):
    fail(shop, "a", "b")
    page.goto(f"{root}/dead-letters?job=charge")
    expect(page.locator("#pulse")).to_contain_text("Live", use_inner_text=False)
    press(page, "Discard all")
    expect(page.locator("#confirm")).to_contain_text("deletes 2 runs")
    again, *_ = fail(shop, *"cdefg")
    confirm(page, "Discard all")
    expect(page.locator("#toasts")).to_contain_text("Discarded 2 runs of charge")
    expect(page.locator("tbody .tag.code")).to_have_count(5)

    page.locator("[data-tick-all]").check()
    press(page, "Retry 5 selected")
    shop.admin.retry(again)
    wait_for(lambda: shop.admin.run(again).state == "failed", "the second failure")
    confirm(page, "Retry")
    expect(page.locator("#toasts")).to_contain_text("Retrying 4 of 5 runs")


def tour_locks(shop, page, root, lock_name):
    lease = shop.apps[0].lock(lock_name).try_acquire()
    page.goto(f"{root}/locks?show=all&prefix={lock_name}")
    (held,) = shop.admin.find_locks(prefix=lock_name).items
    press(page, f"Force open {lock_name}")
    expect(page.locator("#confirm")).to_contain_text(f"held by {held.holder}")
    lease.release()
    lease = shop.apps[1].lock(lock_name).try_acquire()
    (held,) = shop.admin.find_locks(prefix=lock_name).items
    with page.expect_response(re.compile("/locks\\?")):
        confirm(page, "Force open")
    expect(page.locator("#toasts")).to_contain_text("has changed hands")
    expect(page.locator("[data-call]")).to_have_attribute("data-call", re.compile(held.lease))
    press(page, f"Force open {lock_name}")
    confirm(page, "Force open")
    expect(page.locator("#list")).not_to_contain_text(held.holder)
    assert not lease.release()
    page.get_by_role("link", name="Audit log").click()
    expect(page.locator("tbody tr").first).to_contain_text(f"held by {held.holder}")


def tour_jobs(shop, page, root):
    page.goto(f"{root}/editor")
    page.get_by_label("Name", exact=True).fill("stock")
    page.get_by_label("Command", exact=True).fill("true")
    page.locator("#field-schedule").fill("0 8 1 1 *")
    page.locator("#field-shards").fill('["berlin", "lyon", "madrid"]')
    press(page, "Create job")
    press(page, "Disable shard 1")
    confirm(page, "Disable")
    expect(page.locator(".shards .off")).to_contain_text("lyon")
    press(page, "Change schedule")
    page.locator("#new-schedule").fill("0 9 2 2 *")
    expect(page.locator("#change-schedule .preview li")).to_have_count(5)
    press(page, "Save schedule")
    expect(page.locator("#toasts")).to_contain_text("Changed the schedule")

    page.get_by_role("link", name="Edit", exact=True).click()
    press(page, "Clear override of the schedule")
    confirm(page, "Clear override")
    expect(page.locator("#overrides")).to_have_count(0)
    page.locator("#field-shards").fill('["lyon", "madrid"]')
    press(page, "Save changes")
    expect(page.locator(".shards .off")).to_contain_text("0 lyon")
    press(page, "Remove job")
    confirm(page, "Remove job")
    expect(page.locator("#verdict")).to_contain_text("It is retired")


def tour_schedules(shop, page, root):
    for key in ("order-1", "order-2", "other"):
        shop.charge.schedule(Every("7d"), key=key, args=[""])
    page.goto(f"{root}/job?name=charge")
    page.get_by_role("link", name="All its schedules").click()
    page.wait_for_url(re.compile("/schedules"))
    page.get_by_label("Key begins with").fill("order")
    expect(page.locator("#list tbody tr")).to_have_count(2)
    press(page, "Pause the schedule order-2")
    expect(page.locator("#list")).to_contain_text("Paused")
    press(page, "Delete the schedule order-1")
    confirm(page, "Delete")
    expect(page.locator("#list tbody tr")).to_have_count(1)
    left = [(each.key, bool(each.paused)) for each in shop.admin.schedules("charge")]
    assert left == [("order-2", True), ("other", False)]


@pytest.mark.matrix
def test_a_tour(shop, visit):
    tour(shop, visit(shop), "", "export")


@pytest.mark.matrix
@pytest.mark.parametrize("store_url", ["postgresql", "redis"], indirect=True)
def test_a_tour_on_a_server(store_url, namespace, visit, monkeypatch):
    monkeypatch.setenv("ONBEAT_NAMESPACE", namespace)
    with Shop(store_url) as shop:
        tour(shop, visit(shop), "", namespace)


@pytest.mark.matrix
@pytest.mark.parametrize("strips_prefix", [False, True])
def test_a_tour_behind_a_proxy_under_a_prefix(shop, visit, strips_prefix):
    console, site = Console(shop.apps[0], token=TOKEN), Switchboard()
    shop.callback(console.close)
    if strips_prefix:
        # As a server does that is given --root-path.
        site.application = lambda scope, *rest: console(scope | {"root_path": PREFIX}, *rest)
    else:
        site.application = Starlette(routes=[Mount(PREFIX, console)])
    with (
        serve(site, "127.0.0.1", 0) as served,
        Nginx(PREFIX, served.url + "/" * strips_prefix) as proxy,
    ):
        page = visit(proxy, f"{PREFIX}/")
        missing = []
        page.on("response", lambda reply: reply.status == 404 and missing.append(reply.url))
        tour(shop, page, PREFIX, "export")
        page.close()
    assert missing == []

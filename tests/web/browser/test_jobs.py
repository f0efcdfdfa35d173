"""Changing and editing jobs, and a task's run-time schedules, in a browser."""

import pytest
from playwright.sync_api import expect

from onbeat.triggers import Every
from tests.support.waiting import wait_for
from tests.web.browser.test_console import MARKUP, confirm, press

pytestmark = pytest.mark.slow

TABLE = {"cron": "0 8 1 1 *", "command": "true"}


@pytest.mark.matrix
def test_change_schedule_opens_on_any_job_and_an_unchanged_one_saves_nothing(shop, visit):
    timings = {
        "quartz": {"cron": "0 0 9 ? 1 2", "dialect": "quartz", "timezone": "Europe/Berlin"},
        "interval": {"every": "7d", "timezone": "Asia/Tokyo"},
        "chained": {"after": "report"},
        "limited": {"cron": "0 8 1 1 *", "exclude": {"weekdays": "SUN"}},
    }
    for name, timing in timings.items():
        shop.admin.put_job(name, {"command": "true"} | timing)
    page = visit(shop)
    dialog = page.locator("#change-schedule")
    for name in timings:
        page.goto(f"/job?name={name}")
        press(page, "Change schedule")
        if name in ("chained", "limited"):
            expect(dialog.get_by_label("Schedule")).to_be_empty()
            expect(dialog.locator(".preview")).to_be_empty()
            continue
        expect(dialog.locator(".preview li")).to_have_count(5)
        expect(dialog.get_by_label("Time zone")).to_be_enabled(enabled=name == "quartz")
        press(dialog, "Save schedule")
        expect(page.locator("#toasts")).to_contain_text("Nothing changed")
        assert not shop.admin.job(name).overridden


@pytest.mark.matrix
def test_the_editor_shows_an_override_clears_it_and_changes_a_list_of_upstreams(shop, visit):
    shop.admin.put_job("greet", TABLE | {"shards": 2, "after": ["report", "sync"]})
    shop.admin.override("greet", "0 9 2 2 *", shards=3)
    page = visit(shop, "/editor?name=greet")
    expect(page.locator("#overrides")).to_contain_text("0 9 2 2 *")
    expect(page.get_by_label("After the jobs")).to_have_value("report\nsync")
    page.get_by_label("After the jobs").fill("export\n sync \n")
    press(page, "Clear override of the schedule")
    confirm(page, "Clear override")
    expect(page.locator("#overrides")).not_to_contain_text("0 9 2 2 *")
    press(page, "Save changes")
    expect(page.locator("#toasts")).to_contain_text("Saved greet")
    job = shop.admin.job("greet")
    assert (job.schedule, job.shards, job.upstreams) == ("0 8 1 1 *", 3, ["export", "sync"])


def test_the_editor_puts_each_mistake_beside_its_field(shop, visit):
    page = visit(shop, "/editor")
    name = page.get_by_label("Name", exact=True)
    name.fill("   ")
    page.get_by_label("Command", exact=True).fill("true")
    press(page, "Create job")
    expect(page.locator("#mistake-job")).to_have_text("Fill this in.")
    expect(name).to_be_focused()
    name.fill("report")
    press(page, "Create job")
    expect(page.locator("#mistake-job")).to_contain_text("already")
    name.fill("greet")
    typed = {"schedule": "0 25 * * *", "timezone": "Mars", "retries": "many", "timeout": "soon"}
    for key, text in typed.items():
        page.locator(f"#field-{key}").fill(text)
    press(page, "Create job")
    for key in typed:
        expect(page.locator(f"#field-{key} + .field-mistake")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_text("Nothing was saved. Correct the marked fields.")
    assert shop.admin.stored_jobs() == {}


def test_the_editor_does_not_save_over_a_colleagues_change(shop, visit):
    shop.admin.put_job("greet", TABLE)
    page = visit(shop, "/editor?name=greet")
    page.get_by_label("Command", exact=True).fill("echo mine")
    shop.admin.put_job("greet", TABLE | {"command": "echo theirs"})
    press(page, "Save changes")
    expect(page.get_by_role("alert")).to_contain_text("has been changed since you began")
    expect(page.get_by_label("Command", exact=True)).to_have_value("echo mine")
    assert shop.admin.stored_jobs()["greet"]["command"] == "echo theirs"


def test_a_shard_is_not_disabled_once_its_number_means_another(shop, visit):
    shop.admin.put_job("stock", TABLE | {"shards": ["berlin", "lyon", "madrid"]})
    page = visit(shop, "/job?name=stock")
    press(page, "Disable shard 1")
    expect(page.locator("#confirm")).to_contain_text("shard 1 (lyon)")
    shop.admin.override("stock", shards=["lyon", "madrid"])
    confirm(page, "Disable")
    expect(page.locator("#toasts")).to_contain_text("has been changed meanwhile")
    assert shop.admin.job("stock").disabled_shards == []


@pytest.mark.matrix
def test_a_task_points_to_its_last_failure_and_its_schedules(shop, visit):
    failed = shop.charge.enqueue("a")
    wait_for(lambda: shop.admin.runs(state="failed"), "the failure")
    shop.accepting.set()
    shop.charge.enqueue("b")
    for key in ("order-1", "order-2", MARKUP):
        shop.charge.schedule(Every("7d"), key=key, args=[""])
    page = visit(shop, "/job?name=charge")
    link = page.get_by_role("link", name="Its last failure")
    expect(link).to_have_attribute("href", f"/run?id={failed.id}")
    page.get_by_role("link", name="All its schedules").click()
    press(page, f"Pause the schedule {MARKUP}")
    expect(page.locator("tr", has_text=MARKUP)).to_contain_text("Paused")
    press(page, f"Resume the schedule {MARKUP}")
    expect(page.locator("#list")).not_to_contain_text("Paused")
    page.get_by_label("Key begins with").fill(" order")
    expect(page.locator("#list tbody tr")).to_have_count(2)
    press(page, "Delete the schedule order-1")
    confirm(page, "Delete")
    expect(page.locator("#list tbody tr")).to_have_count(1)
    assert [each.key for each in shop.admin.schedules("charge")] == [MARKUP, "order-2"]

"""What is asked of onbeat inside `atomic()`, wherever the store is."""

from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from unittest import TestCase

import pytest
from asgiref.sync import async_to_sync
from django.conf import settings
from django.db import connection, transaction
from ledger.jobs import app, awrite, write
from ledger.models import Entry

from onbeat import CancelResult, RunFailed, Scheduler
from onbeat._core.errors import NotFound
from onbeat.triggers import Cron, Every
from tests.support.waiting import wait_for

YEARLY = Cron("0 0 1 1 *")
SOON, LATER = datetime(2090, 1, 1, tzinfo=UTC), datetime(2091, 1, 1, tzinfo=UTC)


@contextmanager
def rolled_back(using=None):
    with suppress(ZeroDivisionError), transaction.atomic(using):
        yield
        raise ZeroDivisionError


def enqueue(key, **options):
    return write.using(key=key, at=SOON, **options).enqueue("")


def stored():
    runs = app.admin.runs(job="write", state="pending")
    return {run.key: run.due for run in runs}, [each.key for each in write.schedules()]


class Case(TestCase):
    def setUp(self):
        keys, schedules = stored()
        for key in keys:
            write.cancel(key)
        for key in schedules:
            write.unschedule(key)


class Tasks(Case):
    def check_every_change(self, change):
        for key in ("cancelled", "moved"):
            enqueue(key)
        write.schedule(YEARLY, key="dropped", args=[""])
        before = stored()
        with rolled_back():
            change()
        assert stored() == before
        with transaction.atomic(), rolled_back():
            change()
        assert stored() == before
        with transaction.atomic():
            Entry.objects.create(text="holds SQLite's write lock")
            with transaction.atomic():
                change()
            # `write.schedules()` would show the block's own changes, and not what is committed.
            assert (stored()[0], [each.key for each in app.admin.schedules("write")]) == before
        assert stored() == ({"new": SOON, "bulk": SOON, "moved": LATER}, ["many", "new"])

    def test_blocking_calls(self):
        def change():
            enqueue("new")
            assert app.enqueue_many([write.using(key="bulk", at=SOON).prepare("")]) == 1
            assert write.cancel("cancelled") is CancelResult.CANCELLED
            assert write.reschedule("moved", at=LATER)
            write.schedule(YEARLY, key="new", args=[""])
            assert write.schedule_many([(YEARLY, "many", [""])]) == 1
            assert write.unschedule("dropped")

        self.check_every_change(change)

    def test_coroutines(self):
        async def change():
            await write.using(key="new", at=SOON).aenqueue("")
            await app.aenqueue_many([write.using(key="bulk", at=SOON).prepare("")])
            assert await write.acancel("cancelled")
            assert await write.areschedule("moved", at=LATER)
            for key in ("new", "many"):
                await write.aschedule(YEARLY, key=key, args=[""])
            assert await write.aunschedule("dropped")

        self.check_every_change(async_to_sync(change))

    def test_answers_count_the_blocks_earlier_calls(self):
        old = enqueue("old")
        with transaction.atomic():
            assert enqueue("old", on_conflict="keep").id == old.id
            assert write.cancel("a") is CancelResult.NOT_FOUND
            assert not write.reschedule("a", at=LATER)
            first = enqueue("a", on_conflict="keep")
            with rolled_back():
                assert write.cancel("a")
                assert write.cancel("a") is CancelResult.NOT_FOUND
                assert enqueue("a", on_conflict="keep").id != first.id
            assert enqueue("a", on_conflict="keep").id == first.id
            assert write.reschedule("a", at=LATER)
            assert not write.unschedule("s")
            write.schedule(YEARLY, key="s", args=[""])
            enqueue("s")
            assert write.unschedule("s")
            assert not write.unschedule("s")
            last = enqueue("s")
        assert (first.status(), last.status()) == ("pending", "pending")
        assert stored() == ({"old": SOON, "a": LATER, "s": SOON}, [])

    def test_a_handle_sees_the_blocks_own_enqueue(self):
        with transaction.atomic():
            kept, cancelled = enqueue("kept"), enqueue("cancelled")
            with rolled_back():
                undone = enqueue("undone")
                assert undone.status() == "pending"
            assert write.cancel("cancelled")
            expected = ["pending", "cancelled", None]
            assert [each.status() for each in (kept, cancelled, undone)] == expected
            assert async_to_sync(write.handle(kept.id).astatus)() == "pending"
            with pytest.raises(RunFailed, match="not committed"):
                kept.result()
        assert [each.status() for each in (kept, cancelled, undone)] == expected

    def test_one_schedule_by_its_key(self):
        write.schedule(YEARLY, key="old", args=[""])
        for given in (None, connection) if app._alias == "default" else (None,):
            with rolled_back():
                write.schedule(YEARLY, key="new", args=[""], connection=given)
                assert not write.get_schedule("new", connection=given).paused
                for key in ("old", "new"):
                    assert write.pause_schedule(key, connection=given)
                    assert write.get_schedule(key, connection=given).paused
                assert async_to_sync(write.aresume_schedule)("new", connection=given)
                assert not write.get_schedule("new").paused
            assert write.get_schedule("new") is None
            assert not write.get_schedule("old").paused
        with transaction.atomic():
            assert write.pause_schedule("old")
        assert write.get_schedule("old").paused

    def test_a_batch(self):
        def make():
            calls = (write.using(at=SOON).prepare(text) for text in "ab")
            return app.batch(calls, then=awrite.prepare("then"), key="batch")

        with rolled_back():
            make()
        assert stored() == ({}, [])
        with transaction.atomic():
            Entry.objects.create(text="holds SQLite's write lock")
            batch = make()
            assert make().id == batch.id
            assert stored() == ({}, [])
        assert batch.total == 2
        with rolled_back():
            assert batch.cancel() == 2
        assert batch.failed == 0
        assert batch.cancel() == 2
        with app:
            batch.wait("30s")
            wait_for(Entry.objects.filter(text="then").exists, "the batch's end")

    def test_a_failing_hook_of_the_applications_loses_nothing(self):
        with suppress(ZeroDivisionError), transaction.atomic():
            transaction.on_commit(lambda: 1 / 0)
            enqueue("a")
        assert stored() == ({"a": SOON}, [])

    def test_a_block_on_another_database(self):
        with rolled_back("other"):
            enqueue("undone")
        with transaction.atomic("other"), rolled_back():
            enqueue("inner")
        with transaction.atomic("other"), transaction.atomic():
            enqueue("both")
        assert stored() == ({"both": SOON}, [])


class Races(Case):
    def setUp(self):
        if not (url := settings.ONBEAT.get("STORE")):
            self.skipTest("a transaction on the store's database locks the key")
        super().setUp()
        self.rival = Scheduler(url, namespace=app.admin.namespace).task(write._function)

    def test_a_handle_tells_that_another_producers_run_was_kept(self):
        with transaction.atomic():
            ours = enqueue("a", on_conflict="keep")
            theirs = self.rival.using(key="a", at=LATER).enqueue("")
        with pytest.raises(RunFailed, match=f"{theirs.id} was kept"):
            ours.result(0)
        assert stored() == ({"a": LATER}, [])

    def test_unschedule_ends_a_run_that_came_before_the_commit(self):
        write.schedule(YEARLY, key="a", args=[""])
        with transaction.atomic():
            assert write.unschedule("a")
            self.rival.using(key="a", at=LATER).enqueue("")
        assert stored() == ({}, [])

    def test_a_cancel_that_comes_too_late_is_logged(self):
        late = enqueue("a")
        with self.assertLogs("onbeat", "WARNING") as logs, transaction.atomic():
            assert write.cancel("a")
            self.rival.cancel("a")
        assert f"could not cancel run {late.id} of 'write':" in logs.output[0]


class Operations(Case):
    def test_admins_changes(self):
        with app:
            write.enqueue("so that the node has declared its jobs").result("30s")
        admin = app.admin
        doomed, revived, spent = (enqueue(key).id for key in ("doomed", "revived", "spent"))
        for key in ("revived", "spent"):
            write.cancel(key)

        def change():
            assert admin.acting_as("ops").pause("write")
            assert not admin.resume("awrite")
            assert admin.cancel(doomed)
            assert admin.retry_many(each for each in [revived]) == 1
            assert admin.discard(spent)
            with pytest.raises(NotFound):
                admin.pause("absent")
            return admin.enqueue("write", '[""]', key="new", at=SOON), admin.run_now("flow")

        def seen():
            return admin.changes(), admin.runs(), admin.job("write").state

        before = seen()
        with rolled_back():
            change()
        assert seen() == before
        with transaction.atomic():
            Entry.objects.create(text="holds SQLite's write lock")
            new, requested = change()
        assert (admin.run(new).key, admin.job("write").state) == ("new", "paused")
        assert set(stored()[0]) == {"new", "revived"}
        assert [each.by for each in admin.changes() if each.action == "pause"] == ["ops"]
        assert spent not in {run.id for run in admin.runs()}
        with app:
            wait_for(lambda: admin.runs(job="flow", state="succeeded"), "the requested run")
        assert [run.id for run in admin.runs(job="flow")] == [requested]

    def test_an_operators_changes_of_schedules_wait_for_the_commit(self):
        admin = app.admin
        for key in ("kept", "dropped"):
            write.schedule(Every("7d"), key=key, args=[""])

        def change():
            assert admin.pause_schedule("write", "kept")
            admin.unschedule("write", "dropped")

        def seen():
            return [(each.key, each.paused) for each in admin.schedules("write")]

        with rolled_back():
            change()
        assert seen() == [("dropped", False), ("kept", False)]
        with transaction.atomic():
            Entry.objects.create(text="holds SQLite's write lock")
            change()
        assert seen() == [("kept", True)]
        admin.unschedule("write", "kept")

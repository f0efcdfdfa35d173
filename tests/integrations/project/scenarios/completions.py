"""The ORM inside `current_run().transaction()`."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from unittest import TestCase

import pytest
from asgiref.sync import sync_to_async
from django.db import IntegrityError, connection, transaction
from ledger.jobs import app, write
from ledger.models import Entry
from msgspec.structs import replace
from sqlalchemy import text

from onbeat import RunFailed, current_run
from onbeat._runner.context import attempt_of
from onbeat.triggers import Cron
from tests.support.waiting import wait_for

SOON = datetime(2090, 1, 1, tzinfo=UTC)
bodies = []


@app.task(retries=2, backoff="1ms")
def perform():
    bodies[-1]()


@app.task(retries=0)
async def aperform():
    await bodies[-1]()


@app.task(retries=2, backoff="1ms")
async def aretry():
    await bodies[-1]()


def add(using="default"):
    Entry.objects.using(using).create(text=str(current_run().attempt))


def entries(using="default"):
    return sorted(Entry.objects.using(using).values_list("text", flat=True))


class Case(TestCase):
    @classmethod
    def setUpClass(cls):
        cls.enterClassContext(app)

    def setUp(self):
        Entry.objects.all().delete()

    def succeeds(self, body, task=perform):
        bodies.append(body)
        task.enqueue().result("60s")

    def fails(self, body, reason, task=perform):
        with pytest.raises(RunFailed, match=reason):
            self.succeeds(body, task)
        assert entries() == entries("other") == []


class Covered(Case):
    def test_writes_land_once_in_three_attempts(self):
        hooks = []

        def body():
            attempt = current_run().attempt
            with current_run().transaction() as sql:
                add()
                sql.execute(text("INSERT INTO ledger_entry (text) VALUES (:t)"), {"t": "sql"})
                with suppress(KeyError), transaction.atomic():
                    add()
                    raise KeyError
                write.using(key=attempt, at=SOON).enqueue("")
                write.using(key=f"given {attempt}", at=SOON, connection=sql).enqueue("")
                write.schedule(Cron("0 0 1 1 *"), key=attempt, args=[""])
                transaction.on_commit(lambda: hooks.append(entries()))
                if attempt < 3:
                    raise OSError("declined")

        self.succeeds(body)
        assert wait_for(lambda: hooks, "the hook") == [["3", "sql"]]
        assert {run.key for run in app.admin.runs(state="pending")} == {"3", "given 3"}
        assert [each.key for each in write.schedules()] == ["3"]

    def test_a_hook_that_fails_repeats_nothing(self):
        def body():
            with current_run().transaction():
                add()
                transaction.on_commit(lambda: 1 / 0)

        self.succeeds(body)
        assert entries() == ["1"]

    def test_a_run_that_has_passed_to_another_node_writes_nothing(self):
        def body():
            run = current_run()
            held = attempt_of(run).run
            if run.attempt == 1:
                attempt_of(run).run = replace(held, token=held.token - 1)
            try:
                with run.transaction():
                    add()
            finally:
                attempt_of(run).run = held

        self.succeeds(body)
        assert entries() == ["2"]

    def test_a_swallowed_error_of_the_orms_is_no_success(self):
        def body():
            with current_run().transaction():
                add()
                with suppress(IntegrityError):
                    Entry.objects.create(text=None)

        self.fails(body, "marked the run's transaction for rollback")

    def test_nothing_follows_the_handlers_own_rollback(self):
        def body():
            with current_run().transaction() as sql:
                sql.rollback()
                with transaction.atomic():
                    add()

        self.fails(body, "ended the run's transaction itself")

    def test_a_commit_is_refused(self):
        def body():
            with current_run().transaction(), connection.cursor() as cursor:
                add()
                cursor.execute("COMMIT")

        self.fails(body, "COMMIT would commit without the run")

    def test_a_commit_through_the_driver_is_never_repeated(self):
        def body():
            with current_run().transaction():
                add()
                connection.connection.commit()
                Entry.objects.create(text=None)

        with pytest.raises(RunFailed, match="its writes may have committed"):
            self.succeeds(body)
        assert entries() == ["1"]

    def test_an_atomic_block_around_it_is_refused(self):
        def body():
            with transaction.atomic(), current_run().transaction():
                add()

        self.fails(body, "inside an atomic")

    def test_a_write_to_another_database_is_refused(self):
        def body():
            with current_run().transaction():
                assert entries("other") == []
                add("other")

        self.fails(body, r"DATABASES\['other'\] would not commit with the run")

    def test_a_coroutine_uses_a_thread(self):
        def block():
            with current_run().transaction():
                add()

        async def on_the_loop():
            block()

        self.fails(on_the_loop, "atransaction", aperform)
        self.succeeds(sync_to_async(block), aperform)
        self.succeeds(lambda: asyncio.to_thread(block), aperform)
        assert entries() == ["1", "1"]

    def test_a_coroutines_writes_land_once_in_three_attempts(self):
        async def body():
            attempt = current_run().attempt
            async with current_run().atransaction() as sql:
                await Entry.objects.acreate(text=str(attempt))
                await sql.execute(text("INSERT INTO ledger_entry (text) VALUES ('sql')"))
                assert await Entry.objects.acount() == 2
                handle = await write.using(key=f"async {attempt}", at=SOON).aenqueue("")
                assert await handle.astatus() == "pending"
                if attempt < 3:
                    raise OSError("declined")

        self.succeeds(body, aretry)
        assert entries() == ["3", "sql"]
        assert [bool(write.cancel(f"async {n}")) for n in (1, 2, 3)] == [False, False, True]

    def test_coroutines_that_interleave_keep_their_transactions_apart(self):
        async def body():
            async with current_run().atransaction():
                entry = await Entry.objects.acreate(text=str(current_run().attempt))
                await asyncio.sleep(0)
                await entry.arefresh_from_db()
                if current_run().attempt == 1:
                    raise OSError("declined")

        bodies.append(body)
        for handle in [aretry.enqueue() for _ in range(8)]:
            handle.result("60s")
        assert entries() == ["2"] * 8

    def test_sqlites_write_lock_is_bounded_and_the_connection_serves_again(self):
        if connection.vendor != "sqlite":
            self.skipTest("only SQLite has one writer")

        def body():
            with current_run().transaction():
                add()
                while current_run().attempt == 1:
                    Entry.objects.update(text="too long")

        self.succeeds(body)
        assert entries() == ["2"]


class Elsewhere(Case):
    def test_the_orm_may_read_but_not_write(self):
        def body():
            with current_run().transaction():
                assert entries() == []
                write.using(at=SOON).enqueue("")
                add()

        self.fails(body, r"DATABASES\['default'\] would not commit with the run")
        assert app.admin.runs(state="pending") == []

    def test_a_coroutines_enqueue_is_undone_with_the_refused_write(self):
        async def body():
            async with current_run().atransaction():
                await write.using(at=SOON).aenqueue("")
                await Entry.objects.acreate(text="refused")

        self.fails(body, r"DATABASES\['default'\] would not commit with the run", aperform)
        assert app.admin.runs(state="pending") == []

"""An application's own tests, which must roll back as production does, and touch nothing real."""

from contextlib import suppress

from asgiref.sync import async_to_sync, sync_to_async
from django.db import transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase
from ledger.jobs import app, guarded, write
from ledger.models import Entry

from onbeat import current_run
from onbeat.testing import Harness
from onbeat.triggers import Every


@app.task(retries=2)
def pay():
    with current_run().transaction() as connection:
        Entry.objects.create(text="paid")
        write.enqueue("implied")
        write.using(connection=connection).enqueue("given")
        if current_run().attempt < 3:
            raise OSError("declined")


@app.task(retries=2)
async def apay():
    async with current_run().atransaction():
        await Entry.objects.acreate(text="paid")
        await write.aenqueue("implied")
        if current_run().attempt < 3:
            raise OSError("declined")


def entries():
    return list(Entry.objects.order_by("id").values_list("text", flat=True))


class WithAHarness:
    def test_only_what_commits_is_run(self):
        with Harness(app) as cluster:
            write.enqueue("outside")
            with suppress(KeyError), transaction.atomic():
                write.enqueue("undone")
                write.schedule(Every("1s"), key=1, args=["undone"])
                raise KeyError
            with transaction.atomic():
                handles = [write.enqueue(text) for text in "abcde"]
                with transaction.atomic():
                    write.enqueue("marked")
                    transaction.set_rollback(True)
                assert handles[0].status() == "pending"
                assert len(cluster.runs()) == 1
            cluster.advance("5s")
            assert {each.status() for each in handles} == {"succeeded"}
        assert entries() == ["outside", *"abcde"]

    def test_a_runs_transaction(self):
        if not app._alias:
            self.skipTest("it needs the store to be the ORM's database")
        with Harness(app):
            pay.enqueue().result()
            write.using(delay="1s").enqueue("last").result()
        assert entries() == ["paid", "implied", "given", "last"]

    def test_a_coroutines_transaction(self):
        if not app._alias:
            self.skipTest("it needs the store to be the ORM's database")
        with Harness(app):
            apay.enqueue().result()
            write.using(delay="1s").enqueue("last").result()
        assert entries() == ["paid", "implied", "last"]

    async def test_two_such_transactions_on_the_tests_own_loop(self):
        if not app._alias:
            self.skipTest("it needs the store to be the ORM's database")
        async with Harness(app) as cluster:
            for _ in range(2):
                await apay.aenqueue()
            await cluster.aadvance("1h")
        assert [str(error) for error in cluster.errors] == ["declined"] * 4
        assert sorted(await sync_to_async(entries)()) == ["implied", "implied", "paid", "paid"]


class WithoutAHarness:
    """Whichever of the two tests comes second would find what the first has left."""

    def test_one(self):
        assert write.get_schedule("own") is None
        write.schedule(Every("1h"), key="own", args=[""])
        assert write.get_schedule("own").key == "own"
        assert write.using(delay="1h").enqueue("").status() == "pending"

    test_another = test_one


class RolledBack(WithoutAHarness, TestCase):
    @classmethod
    def setUpTestData(cls):
        assert write.get_schedule("shared") is None
        write.schedule(Every("1h"), key="shared", args=[""])

    def test_the_classes_schedule_comes_back(self):
        assert write.unschedule("shared")
        assert not write.cancel("run")
        write.using(key="run", delay="1h").enqueue("")

    test_the_classes_schedule_comes_back_again = test_the_classes_schedule_comes_back


class AlsoRolledBack(RolledBack):
    pass


class Flushed(WithoutAHarness, TransactionTestCase):
    pass


class InATestCase(WithAHarness, TestCase):
    def test_the_applications_hooks_are_left_alone(self):
        with Harness(app), self.captureOnCommitCallbacks() as hooks, transaction.atomic():
            transaction.on_commit(entries)
            write.enqueue("")
        assert hooks == [entries]

    def test_a_coroutine_sees_the_block(self):
        with Harness(app) as cluster:
            for text in ("undone", "kept"):
                with transaction.atomic():
                    async_to_sync(write.aenqueue)(text)
                    transaction.set_rollback(text == "undone")
            cluster.advance(0)
        assert entries() == ["kept"]


class WithCommits(WithAHarness, TransactionTestCase):
    pass


class WithoutADatabase(SimpleTestCase):
    def test_a_lock_that_was_made_on_import(self):
        assert guarded() == "ran"

    def test_a_task(self):
        assert write.using(delay="1h").enqueue("").status() == "pending"

"""The backend for `django.tasks`, under a harness."""

import sys
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.tasks import default_task_backend, signals
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.test import TestCase, override_settings
from django.utils import timezone
from ledger.jobs import app, write
from ledger.models import Entry
from post.tasks import (
    Bounced,
    anote,
    average,
    broken,
    echo,
    flaky,
    note,
    pay,
    pay_quietly,
    slow,
    unstorable,
)

from onbeat import RunFailed
from onbeat.integrations.django import Backend
from onbeat.integrations.django.results import StoredError
from onbeat.testing import Harness


def entries():
    return list(Entry.objects.order_by("id").values_list("text", flat=True))


class Tasks(TestCase):
    def setUp(self):
        self.cluster = self.enterContext(Harness(app, nodes=1))

    def after(self, duration, result):
        self.cluster.advance(duration)
        result.refresh()
        return result

    def listen(self):
        heard = []

        def receiver(sender, signal, task_result, **_):
            assert sender is Backend
            Entry.objects.count()
            heard.append((names[signal], task_result.status, sys.exc_info()[0]))

        names = {getattr(signals, f"task_{n}"): n for n in ("enqueued", "started", "finished")}
        for signal in names:
            signal.connect(receiver, weak=False)
            self.addCleanup(signal.disconnect, receiver)
        return heard

    def test_a_result_from_its_enqueue_to_its_end(self):
        began = self.cluster.now
        task = echo.using(run_after=began + timedelta(hours=1), priority=-3)
        result = task.enqueue("text", (1, 2), kwargs={1: b"bytes"})
        stored = echo.get_result(result.id)
        assert stored == result
        assert (stored.status, stored.attempts, stored.enqueued_at) == ("READY", 0, began)
        assert not self.after("59m", result).is_finished
        self.after("1m", result)
        assert result.return_value == [["text", [1, 2]], {"kwargs": {"1": "bytes"}}]
        assert result.started_at == result.last_attempted_at == result.finished_at == task.run_after
        assert (result.worker_ids, result.errors) == (["node-1"], [])

    def test_a_transaction_succeeds_and_gives_no_false_none(self):
        assert self.after("5s", pay_quietly.enqueue()).return_value is None
        result = self.after("5s", pay.enqueue())
        assert (result.status, result.errors, entries()) == ("SUCCESSFUL", [], ["paid"] * 2)
        with pytest.raises(ValueError, match="result was not kept"):
            _ = result.return_value

    def test_times_are_naive_without_use_tz(self):
        with override_settings(USE_TZ=False):
            at = timezone.make_naive(self.cluster.now) + timedelta(minutes=5)
            assert self.after("5m", echo.using(run_after=at).enqueue()).started_at == at

    def test_priorities_pauses_and_groups(self):
        assert app.admin.job("post.tasks.note").group == "bulk"
        app.admin.pause("post.tasks.note")
        self.cluster.advance("5s")
        note.using(priority=-100).enqueue("last")
        note.enqueue("second")
        note.using(priority=100).enqueue("first")
        self.cluster.advance("5s")
        assert entries() == []
        app.admin.resume("post.tasks.note")
        self.cluster.advance("1m")
        assert entries() == ["first", "second", "last"]

    def test_a_call_may_change_its_queue_but_not_its_options(self):
        result = echo.using(queue_name="mail").enqueue()
        assert echo.get_result(result.id).task.queue_name == "mail"
        with pytest.raises(InvalidTask, match="declare a second task"):
            echo.using(queue_name="bulk")
        with pytest.raises(InvalidTask, match="not valid"):
            echo.using(queue_name="absent")

    def test_a_coroutine_with_its_context(self):
        heard = self.listen()
        result = async_to_sync(anote.aenqueue)("async")
        self.cluster.advance(0)
        result = async_to_sync(anote.aget_result)(result.id)
        assert result.return_value == [1, result.id, "RUNNING"]
        assert entries() == ["async"]
        assert [each[1] for each in heard] == ["READY", "RUNNING", "SUCCESSFUL"]

    def test_retries(self):
        heard = self.listen()
        result = self.after(0, flaky.enqueue(2))
        assert (result.status, result.attempts, result.finished_at) == ("READY", 1, None)
        assert "raise Bounced" in result.errors[0].traceback
        self.after("1h", result)
        assert (result.return_value, result.attempts) == (2, 3)
        assert result.last_attempted_at - result.started_at == timedelta(minutes=2)
        assert [each.exception_class for each in result.errors] == [Bounced] * 2
        assert [each[0] for each in heard] == ["enqueued", *["started"] * 3, "finished"]

    def test_more_attempts_than_a_run_remembers(self):
        result = self.after("1h", flaky.enqueue(99))
        assert (result.status, result.attempts) == ("FAILED", 13)
        assert result.errors[-1].exception_class_path == "post.tasks.Bounced"
        assert "attempt 13" in result.errors[-1].traceback

    def test_a_failure(self):
        heard = self.listen()
        with self.assertLogs("django.tasks", "ERROR"):
            result = self.after(0, broken.enqueue())
        assert [each.exception_class for each in result.errors] == [KeyError]
        assert heard[-1] == ("finished", "FAILED", KeyError)
        with pytest.raises(ValueError, match="failed"):
            _ = result.return_value

    def test_djangos_own_log_gets_no_password(self):
        with self.assertLogs("django.tasks", "ERROR") as logs:
            result = self.after(0, broken.enqueue("amqp://shop:hunter2@queue"))
        assert result.errors[0].exception_class is KeyError
        assert "KeyError: 'amqp://shop:***@queue'" in logs.output[0]
        assert "hunter2" not in logs.output[0]

    def test_a_timeout_and_a_cancellation(self):
        heard = self.listen()
        late, cancelled = slow.enqueue(), slow.enqueue()
        app.admin.cancel(cancelled.id)
        assert self.after("1s", late).status == "RUNNING"
        assert self.after("2m", late).errors[0].exception_class is RunFailed
        assert heard[-1][:2] == ("finished", "FAILED")
        assert (self.after(0, cancelled).status, cancelled.attempts) == ("FAILED", 0)

    def test_what_is_not_json(self):
        with pytest.raises(TypeError, match="Unsupported type"):
            echo.enqueue(timezone.now())
        with pytest.raises(ValueError, match="not JSON compliant"):
            echo.enqueue(float("inf"))
        assert self.cluster.runs() == []
        assert self.after(0, average.enqueue()).errors[0].exception_class is ValueError
        assert self.after(0, unstorable.enqueue()).errors[0].exception_class is TypeError

    def test_a_receivers_error_does_not_fail_the_run(self):
        def receiver(**_):
            raise OSError

        signals.task_finished.connect(receiver)
        self.addCleanup(signals.task_finished.disconnect, receiver)
        with self.assertLogs("django.dispatch", "ERROR"):
            assert self.after(0, echo.enqueue()).status == "SUCCESSFUL"

    def test_an_enqueue_follows_atomic(self):
        results = []
        for text in ("undone", "kept"):
            with transaction.atomic():
                results.append(note.enqueue(text))
                assert note.get_result(results[-1].id).args == [text]
                transaction.set_rollback(text == "undone")
        self.cluster.advance(0)
        assert entries() == ["kept"]
        with pytest.raises(TaskResultDoesNotExist):
            results[0].refresh()

    def test_ids_that_are_not_the_tasks(self):
        for other in ("absent", "", "a\0", None, write.enqueue("").id):
            with pytest.raises(TaskResultDoesNotExist):
                default_task_backend.get_result(other)
        with pytest.raises(TaskResultMismatch):
            note.get_result(echo.enqueue().id)

    def test_a_path_in_the_store_is_never_imported(self):
        stray = app.remote("post.late.forgotten").enqueue()
        self.cluster.advance("1m")
        assert stray.status() == "pending"
        with pytest.raises(TaskResultDoesNotExist, match="import its module"):
            default_task_backend.get_result(stray.id)
        with pytest.raises(ValueError, match="import its module"):
            _ = StoredError(exception_class_path="post.late.Error", traceback="").exception_class
        assert "post.late" not in sys.modules
        assert "post.late.forgotten" in [each.subject for each in app.admin.doctor()]

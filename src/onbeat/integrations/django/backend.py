"""The backend for `django.tasks`, which declares each Django task as a task of the project's `app`.

Django shows a task to its backend as the decorator makes it, and that is the only way in. So a node
runs what its own process has declared, and a name in the store is never imported.
"""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from inspect import iscoroutinefunction
from threading import RLock
from types import ModuleType
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core import checks
from django.tasks import Task, TaskContext, TaskResultStatus, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued, task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json

from onbeat._core.errors import ConfigError, RunFailed, StoreError, short_repr
from onbeat._core.placement import ANYWHERE
from onbeat._core.validation import checked_name, refuse_unknown
from onbeat._core.verdicts import FailForGood, RetryLater
from onbeat._declarations.options import TaskDeclarationOptions
from onbeat._policy.transitions import StopCause
from onbeat._runner.arguments import RESULT_FROM
from onbeat._runner.context import attempt_of, current_run
from onbeat._runner.failures import describe
from onbeat._runner.retry_rules import RetryRules
from onbeat.integrations.django.results import (
    DjangoTask,
    Result,
    StoredResult,
    as_datetime,
    error_of,
    meta_of,
    result_of,
)
from onbeat.integrations.django.scheduler import project_scheduler
from onbeat.tasks.handle import visible_run

log = logging.getLogger("onbeat")

# Django's task decides these two.
_TASK_OPTIONS = TaskDeclarationOptions.__annotations__.keys() - {"name", "priority"}

# By name. They are the process's, whereas Django builds a backend for each thread.
_declarations: dict[str, "_Declaration"] = {}
_mutex = RLock()


class Backend(BaseTaskBackend):
    """Runs the tasks of `django.tasks` on the project's nodes. It needs Django 6.

        TASKS = {"default": {"BACKEND": "onbeat.integrations.django.Backend"}}

    Each task is an onbeat task, named by its dotted path, in the group that its queue names.
    `OPTIONS` takes the options of `@app.task`, such as "RETRIES", for all tasks. Its "BY_QUEUE" and
    "BY_TASK" map a queue's name or a task's path to further options.

    `using(queue_name=...)` changes only the name that the result shows, and raises `InvalidTask` if
    that queue has other options. A node imports `ROOT_URLCONF` too, so it has the tasks that the
    views import.

    A result can be read for as long as its run is in the history. In it:

    - `status` is READY also between retries. It is FAILED also for a run that was cancelled, lost
      or expired, or whose return value was too large to keep.
    - `return_value` raises `ValueError` if the task returns a value and has used `transaction()`,
      which keeps none. `status` is SUCCESSFUL all the same.
    - `errors` has the last 10 or 11 failed attempts. The last has its traceback, and the others one
      line. A failure with no exception, such as a timeout, is a `RunFailed`.
    - `exception_class` is the class if this process has loaded it, and else `ValueError`. Nothing
      is imported.
    - `worker_ids` has the nodes' names for those attempts, and "" for earlier ones.
    - `args` and `kwargs` are empty after a success, if they took more than 16 KiB.

    `task_enqueued` is sent at the call, even if the transaction is later rolled back. A node sends
    `task_started` for each attempt, and `task_finished` when the function returns or raises for the
    last time. Nothing is sent for a run that ends otherwise. A receiver's error on a node is
    logged, and does not fail the run. If an exception shows a URL's password, the receivers get a
    `RunFailed` with the masked traceback in its place.
    """

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self._common = _lower_case(self.options, "OPTIONS")
        self._by_queue = _options_by_name(self._common.pop("by_queue", {}), "BY_QUEUE")
        self._by_task = _options_by_name(self._common.pop("by_task", {}), "BY_TASK")
        refuse_unknown(self._common, [*_TASK_OPTIONS, "by_queue", "by_task"])

    def validate_task(self, task: DjangoTask) -> None:
        """Check a task, and declare it if it is new."""
        super().validate_task(task)
        declaration = self._declaration_of(task)
        if self._options_for(task) != declaration.options:
            raise InvalidTask(
                f"{task.module_path} was declared for the queue {declaration.task.queue_name!r}, "
                f"and the queue {task.queue_name!r} of the backend {self.alias!r} has other "
                "OPTIONS, which one call cannot change; declare a second task for that queue"
            )

    def enqueue(self, task: DjangoTask, args: Sequence[Any], kwargs: dict[str, Any]) -> Result:
        """Store a call. Inside `atomic()`, it runs only if the block commits."""
        self.validate_task(task)
        declaration = _declarations[task.module_path]
        given, named = _through_json([args, kwargs])
        declaration.warn_if_no_node_has_it()
        at = task.run_after
        handle = declaration.onbeat_task.using(
            at=timezone.make_aware(at) if at and timezone.is_naive(at) else at,
            priority=int(task.priority),
            meta=meta_of(task, declaration.task),
        ).enqueue(*given, **named)
        result: Result = StoredResult(
            task=task,
            id=handle.id,
            status=TaskResultStatus.READY,
            enqueued_at=as_datetime(project_scheduler()._producer.clock.wall()),
            started_at=None,
            last_attempted_at=None,
            finished_at=None,
            args=given,
            kwargs=named,
            backend=self.alias,
            errors=[],
            worker_ids=[],
        )
        task_enqueued.send(type(self), task_result=result)
        return result

    async def aenqueue(
        self, task: DjangoTask, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Result:
        """The same as `enqueue`, for a coroutine."""
        producer = project_scheduler()._producer
        return await producer.awaited(lambda _: self.enqueue(task, args, kwargs), None)

    def get_result(self, result_id: str) -> Result:
        """Read a call's state, in any process that has imported its task.

        Raises:
            TaskResultDoesNotExist: There is no such run, or it is not of a Django task.
        """
        app = project_scheduler()
        try:
            checked_name(result_id, "result_id")
        except ConfigError:
            raise TaskResultDoesNotExist(result_id) from None
        if not (run := visible_run(app._producer, result_id)):
            raise TaskResultDoesNotExist(result_id)
        name, *_ = app._registry.local_jobs().names.get(run.job, (run.job,))
        if not (declaration := _declarations.get(name)):
            raise TaskResultDoesNotExist(
                f"{result_id} is a run of {name!r}, which this process has not declared as a "
                "Django task; import its module first"
            )
        args, kwargs = declaration.onbeat_task._codec.decode(run.payload or "{}")
        return result_of(run, declaration.task, args, kwargs)

    async def aget_result(self, result_id: str) -> Result:
        """The same as `get_result`, for a coroutine."""
        producer = project_scheduler()._producer
        return await producer.awaited(lambda _: self.get_result(result_id), None)

    def check(self, **_: Any) -> list[checks.CheckMessage]:
        """A system check that warns of options for a queue or a task that does not exist."""
        project_scheduler()._import_for_node()
        unknown = [name for name in self._by_task if name not in _declarations]
        unknown += [name for name in self._by_queue if self.queues and name not in self.queues]
        return [
            checks.Warning(
                f'TASKS["{self.alias}"] has OPTIONS for {name!r}, which is no task or queue.',
                hint="Give a name in QUEUES, or the dotted path of a task that a tasks.py imports.",
                id="onbeat.W002",
            )
            for name in unknown
        ]

    def _options_for(self, task: DjangoTask) -> dict[str, Any]:
        of_queue = self._by_queue.get(task.queue_name, {})
        return self._common | of_queue | self._by_task.get(task.module_path, {})

    def _declaration_of(self, task: DjangoTask) -> "_Declaration":
        name = task.module_path
        if name not in _declarations:
            with _mutex:
                if name not in _declarations:
                    _declarations[name] = _Declaration(task, self._options_for(task), type(self))
        first = _declarations[name].task
        if (first.func, first.takes_context) != (task.func, task.takes_context):
            raise InvalidTask(f"two tasks have the path {name}; rename one of the functions")
        return _declarations[name]


class _Declaration:
    """A Django task, and the onbeat task that runs it."""

    def __init__(self, task: DjangoTask, options: dict[str, Any], sender: type[Backend]) -> None:
        self.task = task
        self.options = options
        self.needs_no_warning = False
        self._sender = sender
        self._retry_rules = RetryRules.read(options)._replace(backoff=None)

        # Without the function's annotations, since Django passes plain JSON data whatever they say.
        def call(*args: Any, **kwargs: Any) -> Any:
            result = self._start(args, kwargs)
            try:
                value = _returned(task.func(*self._context(result), *args, **kwargs))
            except BaseException as error:
                self._fail(result, error)
                raise
            return self._succeed(result, value)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            # The signals' receivers may use the ORM.
            result = await sync_to_async(self._start)(args, kwargs)
            try:
                value = _returned(await task.func(*self._context(result), *args, **kwargs))
            except GeneratorExit:
                raise
            except BaseException as error:
                await sync_to_async(self._fail)(result, error)
                raise
            return await sync_to_async(self._succeed)(result, value)

        named: Any = {"name": task.module_path, "group": task.queue_name}
        handler = acall if iscoroutinefunction(task.func) else call
        setattr(handler, RESULT_FROM, task.func)
        self.onbeat_task = project_scheduler().task(
            handler, **named | options | {"priority": int(task.priority)}
        )

    def warn_if_no_node_has_it(self) -> None:
        """At the first enqueue of a task that start-up did not find, see whether the nodes did."""
        app, name = project_scheduler(), self.onbeat_task.name
        if self.needs_no_warning or app._in_harness or app._testing or app._threads:
            return
        self.needs_no_warning = True
        try:
            is_served = bool(app.admin._context.cluster_view().able(name, ANYWHERE))
        except StoreError:  # The enqueue is about to say so itself.
            return
        if not is_served:
            log.warning(
                "no node can run the task %s now, so its calls wait; a node has only the tasks "
                "that an app's tasks.py or jobs.py or ROOT_URLCONF imports, so import it there",
                name,
            )

    def _context(self, result: Result) -> list[Any]:
        return [TaskContext(task_result=result)] if self.task.takes_context else []

    def _start(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Result:
        result = result_of(attempt_of(current_run()).run, self.task, args, kwargs)
        # A receiver's error is logged. It must neither fail the run nor have its work done again.
        task_started.send_robust(self._sender, task_result=result)
        return result

    def _succeed(self, result: Result, value: Any) -> Any:
        object.__setattr__(result, "_return_value", value)
        self._finish(result, TaskResultStatus.SUCCESSFUL)
        return value

    def _fail(self, result: Result, error: BaseException) -> None:
        if not self._ends_the_run(error):
            return
        failure = describe(error)
        result.errors.append(error_of(error, failure.traceback))
        if failure.loggable:
            self._finish(result, TaskResultStatus.FAILED)
            return
        # Django's own receiver logs the exception that is being handled, password and all.
        try:
            raise RunFailed(failure.traceback) from None
        except RunFailed:
            self._finish(result, TaskResultStatus.FAILED)

    def _finish(self, result: Result, status: TaskResultStatus) -> None:
        now = attempt_of(current_run()).clock.wall()
        object.__setattr__(result, "status", status)
        object.__setattr__(result, "finished_at", as_datetime(now))
        task_finished.send_robust(self._sender, task_result=result)

    def _ends_the_run(self, error: BaseException) -> bool:
        run = current_run()
        stop = attempt_of(run).stop
        if stop.noticed and stop.cause is not StopCause.TIMEOUT:
            return stop.cause is StopCause.OPERATOR
        if isinstance(error, RetryLater):
            return False
        return not self._retry_rules.decide(
            TimeoutError() if stop.noticed else error, run
        ).is_retried


def finish_start_up(modules: Iterable[ModuleType]) -> None:
    """If the project uses the backend, see to it that its nodes will have all the tasks."""
    if not (backends := [each for each in task_backends.all() if isinstance(each, Backend)]):
        return
    # Those of other backends too, since `using(backend=...)` can send them here.
    for module in modules:
        for each in list(vars(module).values()):
            # Not `isinstance`, which would make a lazy object, such as a Celery task, load itself.
            if issubclass(type(each), Task):
                backends[0]._declaration_of(each)
    for declaration in _declarations.values():
        declaration.needs_no_warning = True
    # Whatever a view can enqueue is then declared, unless the view imports it late.
    if urls := getattr(settings, "ROOT_URLCONF", None):
        project_scheduler()._node_imports.append(urls)


def _through_json(value: object) -> Any:
    """The value as Django's tasks pass it on: tuples become lists, and keys become text."""
    return json.loads(json.dumps(normalize_json(value), allow_nan=False))


def _returned(value: object) -> Any:
    try:
        return _through_json(value)
    except (TypeError, ValueError) as error:
        if current_run().last_attempt:
            raise
        # The work is done, so this must not be a reason to do it again.
        raise FailForGood(f"its return value is not JSON data: {error}") from error


def _lower_case(options: object, subject: str) -> dict[str, Any]:
    return {str(name).lower(): value for name, value in _checked_dict(options, subject).items()}


def _options_by_name(given: object, subject: str) -> dict[str, dict[str, Any]]:
    by_name = {
        name: _lower_case(options, f"{subject}[{name!r}]")
        for name, options in _checked_dict(given, subject).items()
    }
    for options in by_name.values():
        refuse_unknown(options, _TASK_OPTIONS)
    return by_name


def _checked_dict(given: object, subject: str) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping):
        raise ConfigError(f"in TASKS, {subject} is {short_repr(given)}; give a dict")
    return given

"""A run's record as the `TaskResult` of `django.tasks`.

Names that come from the store are only compared with what is loaded, and never imported.
"""

import re
from collections.abc import Iterator
from dataclasses import fields
from datetime import datetime
from typing import Any, TypeAlias

import msgspec
from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus, task_backends
from django.tasks.base import TaskError
from django.utils import timezone

from onbeat._core.errors import RunFailed
from onbeat._core.records import Run, node_name, run_created_at
from onbeat._core.time import from_epoch
from onbeat._core.verdicts import RetryLater
from onbeat._policy.run_meta import read_meta
from onbeat._policy.transitions import COMPLETED_EARLY

# As text, because only the type stubs make these classes generic.
DjangoTask: TypeAlias = "Task[Any, Any]"
Result: TypeAlias = "TaskResult[Any, Any]"


class _CallOptions(msgspec.Struct, omit_defaults=True):
    """What `using` has changed of a task. This is a stored format, in the run's `meta`."""

    priority: int | None = None
    queue_name: str | None = None
    backend: str | None = None
    run_after: datetime | None = None


class StoredError(TaskError):
    """A `TaskError` whose path has come from the store."""

    @property
    def exception_class(self) -> type[BaseException]:
        for kind in _loaded_exceptions():
            if _path_of(kind) == self.exception_class_path:
                return kind
        raise ValueError(
            f"{self.exception_class_path!r} is no exception that this process has loaded; "
            "import its module first, or use exception_class_path"
        )


class _NotKept:
    """Stands for a return value. It is a class, so that it is the same after pickling."""


class StoredResult(TaskResult):  # type: ignore[type-arg]
    """A `TaskResult` that does not give None for a return value that was not kept."""

    __slots__ = ()

    @property
    def return_value(self) -> Any:
        if (value := super().return_value) is _NotKept:
            raise ValueError(f"The task succeeded, but {COMPLETED_EARLY}")
        return value


def meta_of(task: DjangoTask, declared: DjangoTask) -> dict[str, Any]:
    """The `meta` of a call, from which `result_of` rebuilds its task."""
    changes: dict[str, Any] = {
        name: int(value) if name == "priority" else value
        for name in _CallOptions.__struct_fields__
        if (value := getattr(task, name)) != getattr(declared, name)
    }
    return dict(msgspec.to_builtins(_CallOptions(**changes)))


def result_of(run: Run, declared: DjangoTask, args: Any, kwargs: dict[str, Any]) -> Result:
    """The result of a run of the task `declared`, which was given these arguments."""
    meta = read_meta(run.meta)
    task = _as_called(declared, meta.user_meta)
    starts = [each.started for each in meta.attempts]
    workers = [each.node for each in meta.attempts]
    if run.node:
        starts.append(run.started or run.due)
        workers.append(node_name(run.node))
    status = _status_of(run)
    is_finished = status in (TaskResultStatus.SUCCESSFUL, TaskResultStatus.FAILED)
    result: Result = StoredResult(
        task=task,
        id=run.id,
        status=status,
        enqueued_at=as_datetime(run_created_at(run.id)),
        started_at=as_datetime(starts[0]) if starts else None,
        last_attempted_at=as_datetime(starts[-1]) if starts else None,
        finished_at=as_datetime(run.finished) if is_finished and run.finished else None,
        args=args,
        kwargs=kwargs,
        backend=task.backend,
        errors=_errors_of(run, status),
        # Django counts the attempts by this list, and a run remembers only its last few.
        worker_ids=[""] * (run.attempt - len(workers)) + workers,
    )
    if run.result is not None:
        object.__setattr__(result, "_return_value", msgspec.json.decode(run.result))
    elif run.reason == COMPLETED_EARLY:
        object.__setattr__(result, "_return_value", _NotKept)
    return result


def error_of(error: BaseException, traceback: str) -> TaskError:
    return StoredError(exception_class_path=_path_of(type(error)), traceback=traceback)


def as_datetime(millis: int) -> datetime:
    """An instant in the form that `timezone.now()` has."""
    instant = from_epoch(millis)
    return instant if settings.USE_TZ else timezone.make_naive(instant)


def _status_of(run: Run) -> TaskResultStatus:
    if run.state == "pending":
        return TaskResultStatus.READY
    if run.state == "running":
        return TaskResultStatus.RUNNING
    # A success has a reason if its result could not be kept. Committed writes must not look failed.
    is_successful = run.state == "succeeded" and (not run.reason or run.reason == COMPLETED_EARLY)
    return TaskResultStatus.SUCCESSFUL if is_successful else TaskResultStatus.FAILED


def _as_called(declared: DjangoTask, meta: str | None) -> DjangoTask:
    try:
        options = msgspec.json.decode(meta or "{}", type=_CallOptions)
    except msgspec.DecodeError:  # Another kind of producer has its own use for `meta`.
        return declared
    if options.backend not in task_backends.settings:
        options.backend = None
    # Not by `using`, which would refuse a queue that has since left the settings.
    task = object.__new__(type(declared))
    for each in fields(declared):
        value = getattr(options, each.name, None)
        object.__setattr__(
            task, each.name, getattr(declared, each.name) if value is None else value
        )
    return task


def _errors_of(run: Run, status: TaskResultStatus) -> list[TaskError]:
    reasons = [
        each.reason
        for each in read_meta(run.meta).attempts
        if each.reason.partition(":")[0] != RetryLater.__name__
    ]
    if status == TaskResultStatus.FAILED:
        reasons.append(run.reason or run.state)
    # A run keeps only its last traceback, and a line for each earlier attempt.
    tracebacks = [*reasons[:-1], run.error or reasons[-1]] if reasons else []
    return [
        StoredError(exception_class_path=_path_in(reason, run.error or ""), traceback=traceback)
        for reason, traceback in zip(reasons, tracebacks, strict=True)
    ]


def _path_in(reason: str, traceback: str) -> str:
    """The path of the exception whose name starts the reason, or that of `RunFailed` if none."""
    if not (name := reason.partition(":")[0]).isidentifier():
        return _path_of(RunFailed)
    if paths := re.findall(rf"^(?:  \| )?((?:[\w<>]+\.)*{name})(?::|$)", traceback, re.MULTILINE):
        return str(paths[-1]) if "." in paths[-1] else f"builtins.{name}"
    loaded = {_path_of(kind) for kind in _loaded_exceptions() if kind.__name__ == name}
    if f"builtins.{name}" in loaded:
        return f"builtins.{name}"
    return loaded.pop() if len(loaded) == 1 else _path_of(RunFailed)


def _path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _loaded_exceptions(base: type[BaseException] = BaseException) -> Iterator[type[BaseException]]:
    yield base
    for kind in type.__subclasses__(base):
        yield from _loaded_exceptions(kind)

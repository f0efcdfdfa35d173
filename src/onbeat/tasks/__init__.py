"""Tasks: jobs that callers enqueue, now or for later.

task.py has `Task`, which `@app.task` returns. enqueueing.py turns a call into a pending run,
handle.py follows that run, batching.py stores many calls as a batch, and schedules.py keeps a
task's run-time schedules. remote.py enqueues without the task's code. Running a task is the
engine's work.

This package may import `_declarations`, `_engine` and the layers below them.
"""

from onbeat._shared.batch_handle import Batch, BatchStatus
from onbeat.tasks.handle import Handle
from onbeat.tasks.remote import RemoteTask
from onbeat.tasks.schedules import ScheduleRecord
from onbeat.tasks.task import Prepared, Task, TaskOptions

__all__ = [
    "Batch",
    "BatchStatus",
    "Handle",
    "Prepared",
    "RemoteTask",
    "ScheduleRecord",
    "Task",
    "TaskOptions",
]

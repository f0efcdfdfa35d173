"""Tasks: jobs that callers enqueue, now or for later."""

from onbeat.tasks.handle import Handle
from onbeat.tasks.task import Prepared, Task, TaskOptions

__all__ = ["Handle", "Prepared", "Task", "TaskOptions"]

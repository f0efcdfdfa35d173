"""Scheduled work that runs once across many instances, on the database you already have.

Declare jobs and tasks on a `Scheduler`, and start it in every process that should run them. The
processes are peers, and the store decides which of them runs what.

>>> from onbeat import Scheduler
>>> app = Scheduler("memory://")  # In production, a URL such as "postgresql://db/shop".
>>> @app.cron("0 8 * * MON-FRI", timezone="Europe/Berlin")
... def send_daily_report() -> None: ...
>>> @app.task(retries=5)
... def cancel_unpaid(order_id: int) -> None: ...
>>> cancel_unpaid.using(delay="30m").enqueue(42).status()
'pending'

Then `onbeat run app.py`, or `app.run()`, runs them.

`Locks` has named locks that need no scheduler, `Admin` reads and changes a cluster, and
`ScheduledExecutor` runs timers within one process. Other schedules are in `onbeat.triggers`, and
`onbeat.testing` runs an application under a fake clock.
"""

from onbeat._app.jobs import Jobs
from onbeat._app.scheduler import Scheduler
from onbeat._core.errors import (
    Cancelled,
    ConfigError,
    LeaseLost,
    LockHeld,
    NotFound,
    OnbeatError,
    Outdated,
    RunFailed,
    StoreError,
)
from onbeat._core.operations import CancelResult
from onbeat._core.placement import Candidate
from onbeat._core.verdicts import FailForGood, RetryLater
from onbeat._runner.context import RunContext, current_run
from onbeat.admin import Admin
from onbeat.locks import Lease, Locks, assert_locked, current_lease
from onbeat.tasks import Handle, Task
from onbeat.timers import ScheduledExecutor

__version__ = "0.2.0"

__all__ = [
    "Admin",
    "CancelResult",
    "Cancelled",
    "Candidate",
    "ConfigError",
    "FailForGood",
    "Handle",
    "Jobs",
    "Lease",
    "LeaseLost",
    "LockHeld",
    "Locks",
    "NotFound",
    "OnbeatError",
    "Outdated",
    "RetryLater",
    "RunContext",
    "RunFailed",
    "ScheduledExecutor",
    "Scheduler",
    "StoreError",
    "Task",
    "__version__",
    "assert_locked",
    "current_lease",
    "current_run",
]

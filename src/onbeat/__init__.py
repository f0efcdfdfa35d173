"""Scheduled work that runs once across many instances."""

from onbeat.admin import Admin
from onbeat.context import RunContext, current_run
from onbeat.locks import Lease, Locks, assert_locked, current_lease
from onbeat.model.errors import Cancelled, ConfigError, LeaseLost, LockHeld, OnbeatError, StoreError
from onbeat.scheduler import Scheduler
from onbeat.timers import ScheduledExecutor

__all__ = [
    "Admin",
    "Cancelled",
    "ConfigError",
    "Lease",
    "LeaseLost",
    "LockHeld",
    "Locks",
    "OnbeatError",
    "RunContext",
    "ScheduledExecutor",
    "Scheduler",
    "StoreError",
    "assert_locked",
    "current_lease",
    "current_run",
]

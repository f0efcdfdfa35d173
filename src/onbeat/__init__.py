"""Scheduled work that runs once across many instances."""

from onbeat.admin import Admin
from onbeat.context import RunContext, current_run
from onbeat.model.errors import Cancelled, ConfigError, LeaseLost, LockHeld, OnbeatError, StoreError
from onbeat.scheduler import Scheduler

__all__ = [
    "Admin",
    "Cancelled",
    "ConfigError",
    "LeaseLost",
    "LockHeld",
    "OnbeatError",
    "RunContext",
    "Scheduler",
    "StoreError",
    "current_run",
]

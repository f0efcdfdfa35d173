"""Scheduled work that runs once across many instances."""

from onbeat.model.errors import Cancelled, ConfigError, LeaseLost, LockHeld, OnbeatError, StoreError

__all__ = ["Cancelled", "ConfigError", "LeaseLost", "LockHeld", "OnbeatError", "StoreError"]

"""The events that `@app.on(...)` and `@locks.on(...)` can listen for."""

from onbeat.model.events import Event, LockAcquired, LockEvent, LockLost, LockReleased, LockSkipped

__all__ = ["Event", "LockAcquired", "LockEvent", "LockLost", "LockReleased", "LockSkipped"]

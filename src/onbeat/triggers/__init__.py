"""Triggers say when a job is due. They are pure: time is always an argument."""

from onbeat.triggers.base import Trigger
from onbeat.triggers.cron.trigger import Cron
from onbeat.triggers.every import Every

__all__ = ["Cron", "Every", "Trigger"]

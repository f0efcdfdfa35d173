"""Triggers say when a job is due. They are pure: time is always an argument."""

from onbeat.triggers.at import At
from onbeat.triggers.base import Trigger
from onbeat.triggers.cron.trigger import Cron
from onbeat.triggers.every import Every

__all__ = ["At", "Cron", "Every", "Trigger"]

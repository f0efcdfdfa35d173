"""Alerts through Apprise. Any process may watch, and the store sees that each is sent once."""

from onbeat.observe.alerts.channels import Channels
from onbeat.observe.alerts.sentry import post_sentry, watching

__all__ = ["Channels", "post_sentry", "watching"]

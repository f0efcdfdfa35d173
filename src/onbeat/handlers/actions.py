"""A command or an HTTP call as a handler."""

from onbeat.handlers.function import Handler
from onbeat.handlers.users import can_switch_to
from onbeat.model.actions import Action

__all__ = ["action_handler", "can_switch_to"]


def action_handler(action: Action, job: str) -> Handler:
    def perform() -> None:
        raise NotImplementedError(job)

    return Handler(perform, "threads", action=action)

"""Builds the handler of a command job or an HTTP job."""

from importlib.util import find_spec

from onbeat._core.actions import Action, Command, UrlCheck
from onbeat._core.errors import missing_extra
from onbeat._runner.command import NO_LOCK, HeldLock, run_command
from onbeat._runner.context import current_run
from onbeat._runner.function import Handler
from onbeat._runner.processes import TERM_GRACE, can_switch_to

__all__ = ["HeldLock", "action_handler", "can_switch_to"]


def action_handler(action: Action, job: str, within: UrlCheck | None = None) -> Handler:
    """The handler that performs `action`. `within` limits the URLs that an HTTP job may call."""
    if isinstance(action, Command):

        def command(lock: HeldLock = NO_LOCK) -> None:
            run_command(action, current_run(), lock)

        return Handler(command, "threads", action=action, time_to_stop=TERM_GRACE)
    if not find_spec("httpx"):
        raise missing_extra(f"job {job!r} calls a URL, which needs httpx", "http")

    def call() -> None:
        from onbeat._runner.http import call_url

        call_url(action, current_run(), within)

    return Handler(call, "threads", action=action)

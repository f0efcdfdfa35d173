"""`isolate=True`: each attempt in a child process, which the node watches and can kill."""

import asyncio
import inspect
import math
import os
import signal
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial, wraps
from typing import Any

import msgspec

from onbeat.context import RunContext, current_run
from onbeat.handlers.channel import Channel, Halt, Progress, Raised, Report, Whereabouts
from onbeat.handlers.child import Child
from onbeat.handlers.failures import Failure, relayed
from onbeat.handlers.forking import forked
from onbeat.handlers.function import Handler
from onbeat.handlers.interrupts import interruptibly
from onbeat.model.clock import Clock
from onbeat.model.errors import Cancelled, ConfigError, RunFailed
from onbeat.model.verdicts import FailForGood, RetryLater
from onbeat.policies.outcomes import Stop

# Seconds from a stop to the kill. After the grace of a shutdown, the node itself waits only one.
_PATIENCE = 1.0
_PATIENCE_AT_SHUTDOWN = 0.5
_POLL = 0.05
# Killed processes that nobody reaps, as in a container without an init, never leave their group.
_LONGEST_WAIT_FOR_GROUP = 0.2


def isolated(handler: Handler, job: str, lease_margin: float) -> Handler:
    """`lease_margin` is the seconds from a lapse of the lease until the run may pass on."""
    if not hasattr(os, "fork"):
        raise ConfigError(f"job {job!r} has isolate=True, but this system cannot fork; remove it")
    patience = dict.fromkeys(Stop, _PATIENCE) | {
        Stop.SHUTDOWN: _PATIENCE_AT_SHUTDOWN,
        Stop.LEASE: min(lease_margin / 2, _PATIENCE_AT_SHUTDOWN),
    }

    # Without the function's attributes, one of which may mark it as a coroutine function.
    @wraps(handler.call, updated=())
    def in_a_child(*args: Any, **kwargs: Any) -> Any:
        context, call = current_run(), partial(handler.call, *args, **kwargs)
        # A test's clock and store would not reach into another process.
        if type(context._clock) is not Clock:
            result = call()
            if inspect.isawaitable(result):
                return asyncio.run(interruptibly(context._stop, result))
            return result
        child = Child(context, call, handler.codec)
        with forked(child.serve) as (pid, line):
            report = _Watch(pid, Channel(line), context, patience).until_gone()
        return _adopt(report, child, context)

    return handler._replace(call=in_a_child, pool="threads")


class _Watch:
    """It polls, because a process that the child started may keep the line open."""

    def __init__(
        self, pid: int, channel: Channel, context: RunContext, patience: dict[Stop, float]
    ) -> None:
        self._pid = pid
        self._channel = channel
        self._context = context
        self._patience = patience
        self._told: Stop | None = None
        self._kill_at = math.inf
        self._report: Report | None = None
        self._stack = ""
        # How the process ended, once it has been reaped.
        self._fate: str | None = None

    def until_gone(self) -> Report:
        try:
            while not (self._report or self._reaped(os.WNOHANG)) and (left := self._left()) > 0:
                self._listen(min(left, _POLL))
        finally:
            self._end_group()
        self._listen(0)
        if self._report:
            return self._report
        failure = Failure(self._fate or "", self._stack, loggable=False)
        # Its work is not done, so a stop decides the outcome.
        return Report(raised=Raised("error", failure), noticed_stop=bool(self._told))

    def _left(self) -> float:
        """Pass on a stop, and return the seconds until the kill."""
        stop, now = self._context._stop, time.monotonic()
        if (cause := stop.cause) and cause is not self._told:
            self._told, self._kill_at = cause, min(self._kill_at, now + self._patience[cause])
            self._channel.send(Halt(cause, stop.reason))
        return self._kill_at - now

    def _listen(self, seconds: float) -> None:
        if self._channel.ended:
            time.sleep(seconds)
        for message in self._channel.receive(seconds):
            if isinstance(message, Progress):
                self._context._progress = message.text
            elif isinstance(message, Whereabouts):
                self._stack = message.stack
            elif isinstance(message, Report):
                self._report = message

    def _reaped(self, options: int) -> bool:
        try:
            pid, status = os.waitpid(self._pid, options)
            self._fate = _fate_of(os.waitstatus_to_exitcode(status)) if pid else None
        except ChildProcessError:  # The application ignores SIGCHLD, or reaps every child.
            self._fate = "its process ended before the handler returned"
        return self._fate is not None

    def _end_group(self) -> None:
        if not self._fate:
            # By its own id too, because it may not have made its group yet.
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            self._kill_group()
            self._reaped(0)
        give_up_at = time.monotonic() + _LONGEST_WAIT_FOR_GROUP
        while self._kill_group() and time.monotonic() < give_up_at:
            # Orphans fall to the node if it is a container's first process.
            with suppress(ChildProcessError):
                while os.waitpid(-self._pid, os.WNOHANG)[0]:
                    pass
            time.sleep(0.005)

    def _kill_group(self) -> bool:
        try:
            os.killpg(self._pid, signal.SIGKILL)
        except (ProcessLookupError, PermissionError):
            return False
        return True


def _fate_of(code: int) -> str:
    if code >= 0:
        return f"its process exited with status {code} before the handler returned"
    if code == -signal.SIGKILL:
        return "its process was killed by SIGKILL, as happens when memory runs out"
    names = {each.value: each.name for each in signal.Signals}
    return f"its process was killed by {names.get(-code, f'signal {-code}')}"


def _adopt(report: Report, child: Child, context: RunContext) -> object:
    """Return or raise as the handler did, and leave the run as the handler left its copy."""
    context._stop.noticed |= report.noticed_stop
    context._progress = report.progress or context._progress
    context._skip_reason = report.skip_reason
    if report.raised:
        raise relayed(_stand_in(report.raised), report.raised.failure)
    if report.state is not None:
        if context._state is None:
            context._state, context._stored_state = child.load_state(context)
        # In place, because middleware may hold it.
        context._state.clear()
        context._state.update(msgspec.json.decode(report.state))
    return report.result


def _stand_in(raised: Raised) -> BaseException:
    summary = raised.failure.summary
    if raised.kind == "retry later":
        return RetryLater(timedelta(milliseconds=raised.delay), summary)
    kinds = {"fail for good": FailForGood, "cancelled": Cancelled, "error": RunFailed}
    return kinds[raised.kind](summary)

"""`isolate=True`: each attempt runs in a child process, which the node watches and can kill.

`isolated` forks, and watches from the node's side. `IsolatedChild` calls the handler on the other
side. The two exchange lines of JSON, and the child's last one is its `ChildReport`.
"""

import asyncio
import inspect
import math
import os
import pickle
import select
import signal
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial, wraps
from queue import SimpleQueue
from threading import Lock
from typing import Any, Literal, NoReturn, TypeAlias, cast

import msgspec
from msgspec import Struct

from onbeat._core.errors import (
    Cancelled,
    ConfigError,
    RunFailed,
    StoreError,
    Unstorable,
    unwrap_error,
)
from onbeat._core.forks import mark_as_isolated
from onbeat._core.runtime import require_posix
from onbeat._core.verdicts import FailForGood, Hold, RetryLater
from onbeat._policy.transitions import StopCause
from onbeat._runner.arguments import Codec, Encoded, encode_state
from onbeat._runner.context import (
    RunContext,
    StopSignal,
    attempt_of,
    call_with_thread_hooks,
    current_run,
    run_coroutine,
)
from onbeat._runner.failures import Failure, describe, describe_death, remote_error, sanitize
from onbeat._runner.forking import ForkedProcess, flush_output, forked
from onbeat._runner.function import Handler
from onbeat.stores.protocols import Store

# Sends on what libraries have buffered. It returns early once its argument says so.
Flush: TypeAlias = Callable[[Callable[[], bool]], None]

_CHUNK = 256 * 1024
# Seconds.
_PROGRESS_EVERY = 0.1
_POLL = 0.05

# Seconds from a stop to the kill. After a shutdown's own grace, the node waits only one more.
_GRACE = 1.0
_GRACE_AT_SHUTDOWN = 0.5

_KILLED = "its process was killed, because it did not stop when told to"


class StopRequested(Struct, tag=True):
    """To the child: the run must stop."""

    cause: StopCause
    reason: str


class DrainChanged(Struct, tag=True):
    """To the child: whether the node is draining."""

    on: bool


class ProgressChanged(Struct, tag=True):
    """From the child: the run's latest progress, and the logs that it keeps."""

    text: str | None = None
    output: str | None = None


class WaitingChanged(Struct, tag=True):
    """From the child: the names of the tasks whose results its handler waits for."""

    tasks: tuple[str, ...]


class StoreCall(Struct, tag=True):
    """From the child: the pickled name and arguments of a call to the node's store."""

    call: bytes


class StoreReply(Struct, tag=True):
    """To the child: that call's pickled result and error."""

    reply: bytes


class RaisedError(Struct):
    """The exception that the handler raised, as much of it as the node needs."""

    kind: Literal["error", "cancelled", "retry later", "fail for good"]
    failure: Failure
    # Milliseconds, for `RetryLater`.
    delay: int = 0
    hold: Hold | None = None


class ChildReport(Struct, tag=True, kw_only=True):
    """From the child, last of all: how the handler ended, and what it changed in the run."""

    raised: RaisedError | None = None
    result: Encoded | None = None
    # As JSON, if the handler looked at it.
    state: str | None = None
    progress: str | None = None
    output: str | None = None
    skip_reason: str | None = None
    noticed_stop: bool = False


IsolationMessage: TypeAlias = (
    StopRequested
    | DrainChanged
    | ProgressChanged
    | WaitingChanged
    | StoreCall
    | StoreReply
    | ChildReport
)

_decoder: msgspec.json.Decoder[IsolationMessage] = msgspec.json.Decoder(IsolationMessage)


class MessageSocket:
    """One end of the socket between a node and its child. Any thread may send; one receives."""

    def __init__(self, end: socket.socket) -> None:
        # The application may have set a default timeout.
        end.setblocking(True)
        self._end = end
        self._sending = Lock()
        self._unread = bytearray()
        # Not `select`, which fails on a descriptor above 1023.
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)
        self.ended = False

    def send(self, message: IsolationMessage) -> None:
        line = msgspec.json.encode(message) + b"\n"
        with self._sending, suppress(OSError):  # The other process is gone.
            self._end.sendall(line)

    def receive(self, seconds: float) -> list[IsolationMessage]:
        """The messages that have come, after waiting up to `seconds` for the first bytes."""
        if self.ended:
            time.sleep(seconds)
        messages: list[IsolationMessage] = []
        while not self.ended and self._poll.poll(seconds * 1000):
            seconds, chunk = 0, b""
            with suppress(ConnectionError):
                chunk = self._end.recv(_CHUNK)
            self.ended = not chunk
            self._unread += chunk
            if b"\n" in chunk:
                *lines, self._unread = self._unread.split(b"\n")
                messages += map(_decoder.decode, lines)
        return messages


def isolated(handler: Handler, job: str, lease_margin: float, flush: Flush) -> Handler:
    """Wrap a handler so that each call of it runs in a child process.

    `lease_margin` is the seconds from a lapse of the lease until the run may pass to another node.
    The child calls `flush` before it ends.
    """
    require_posix(f"isolate=True in job {job!r}", "remove it")
    grace = dict.fromkeys(StopCause, _GRACE) | {
        StopCause.SHUTDOWN: _GRACE_AT_SHUTDOWN,
        StopCause.LEASE: min(lease_margin / 2, _GRACE_AT_SHUTDOWN),
    }

    # Without the function's attributes, one of which may mark it as a coroutine function.
    @wraps(handler.call, updated=())
    def in_a_child(*args: Any, **kwargs: Any) -> Any:
        context, call = current_run(), partial(handler.call, *args, **kwargs)
        attempt = attempt_of(context)
        # A child could not follow a fake clock, nor reach the store of a test harness.
        if not attempt.clock.is_real:
            return _call_in_this_process(call, context)
        attempt.stop.make_final()
        child = IsolatedChild(context, call, handler, flush)
        with forked(child.serve) as process, ExitStack() as waits:
            report = _watch(process, context, grace, waits)
        return _apply_report(report, child, context)

    return handler._replace(call=in_a_child, pool="threads")


def _call_in_this_process(call: Callable[[], Any], context: RunContext) -> Any:
    result = call()
    if inspect.isawaitable(result):
        return attempt_of(context).clock.run(run_coroutine(context, result))
    return result


def _watch(
    process: ForkedProcess, context: RunContext, grace: dict[StopCause, float], waits: ExitStack
) -> ChildReport:
    """Pass messages until the child reports, dies, or outlasts its grace after a stop.

    `waits` holds the host's `waiting_for` block while the child waits for a task. This polls,
    because a process that the child started may keep the socket open.
    """
    attempt = attempt_of(context)
    peer, stop = MessageSocket(process.connection), attempt.stop
    sent_cause: StopCause | None = None
    kill_at = math.inf
    draining = False
    while True:
        if attempt.services.is_draining() != draining:
            draining = not draining
            peer.send(DrainChanged(draining))
        if (cause := stop.cause) and cause is not sent_cause:
            sent_cause = cause
            kill_at = min(kill_at, time.monotonic() + grace[cause])
            peer.send(StopRequested(cause, stop.reason))
        # Asked before listening, so that its last message is not missed.
        alive = process.alive()
        left = max(kill_at - time.monotonic(), 0)
        for message in peer.receive(min(left, _POLL) if alive else 0):
            if isinstance(message, ChildReport):
                return message
            if isinstance(message, ProgressChanged):
                attempt.progress = message.text or attempt.progress
                attempt.output = message.output
            elif isinstance(message, StoreCall):
                # On a thread, so that this one can still kill the child on time.
                arguments = attempt.services.store, message, peer
                threading.Thread(
                    target=_answer, args=arguments, name="onbeat-isolation", daemon=True
                ).start()
            elif isinstance(message, WaitingChanged):
                waits.close()
                if message.tasks:
                    waits.enter_context(attempt.services.waiting_for(context, message.tasks))
        if not alive or not left:
            break
    # Only a timeout's outcome keeps a traceback.
    if sent_cause is StopCause.TIMEOUT:
        process.demand_dump()
    failure = describe_death(_KILLED if alive else process.how_it_ended, process.dump())
    # Its work is not done, so a stop decides the outcome.
    return ChildReport(raised=RaisedError("error", failure), noticed_stop=bool(sent_cause))


def _answer(store: Store, message: StoreCall, peer: MessageSocket) -> None:
    name, arguments = pickle.loads(message.call)
    reply: tuple[object, Exception | None]
    try:
        reply = getattr(store, name)(*arguments), None
    except Unstorable as error:
        reply = None, Unstorable(str(error))
    except Exception as error:
        reply = None, StoreError(str(error))
    peer.send(StoreReply(pickle.dumps(reply)))


class _NodesStore:
    """The store as a child has it: the node makes each call, since a `memory://` store is there."""

    def __init__(self, peer: MessageSocket) -> None:
        self._peer = peer
        self._calling = Lock()
        self.replies: SimpleQueue[bytes] = SimpleQueue()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, name)

    def _call(self, name: str, *arguments: object) -> Any:
        with self._calling:
            self._peer.send(StoreCall(pickle.dumps((name, arguments))))
            result, error = pickle.loads(self.replies.get())
        if error:
            raise error
        return result


def _apply_report(report: ChildReport, child: "IsolatedChild", context: RunContext) -> object:
    """Return or raise as the handler did, and leave the run as the handler left its copy."""
    attempt = attempt_of(context)
    attempt.stop.noticed |= report.noticed_stop
    attempt.progress = report.progress or attempt.progress
    attempt.output = report.output or attempt.output
    attempt.skip_reason = report.skip_reason
    if report.raised:
        raise remote_error(_rebuilt_error(report.raised), report.raised.failure)
    if report.state is not None:
        if attempt.state is None:
            attempt.state, attempt.stored_state = child.load_state(context)
        # In place, because middleware may hold it.
        attempt.state.clear()
        attempt.state.update(msgspec.json.decode(report.state))
    return report.result


def _rebuilt_error(raised: RaisedError) -> BaseException:
    """An exception that the engine treats as it would the child's own."""
    summary = raised.failure.summary
    if raised.kind == "retry later":
        return RetryLater(timedelta(milliseconds=raised.delay), summary, hold=raised.hold)
    kinds = {"fail for good": FailForGood, "cancelled": Cancelled, "error": RunFailed}
    return kinds[raised.kind](summary)


class IsolatedChild:
    """The child's side of an isolated run, where it stands in for the node as `NodeServices`.

    It is built before the fork, and `serve` is called after it.
    """

    def __init__(
        self, context: RunContext, call: Callable[[], Any], handler: Handler, flush: Flush
    ) -> None:
        self._context = context
        self._attempt = attempt_of(context)
        self._call = call
        self._codec = handler.codec
        self._retry_rules = handler.retry_rules
        self._flush = flush
        self.store = self._attempt.services.store
        self.max_payload = self._attempt.services.max_payload
        self.resources = self._attempt.services.resources
        self._node = self._attempt.services
        self._draining = False
        self._awaited_tasks: list[tuple[str, ...]] = []
        # Read now, because a store call must not keep the parent from killing the child on time.
        self._loaded_state: tuple[dict[str, Any], str] | Exception
        try:
            self._loaded_state = self._attempt.services.load_state(context)
        except Exception as error:
            self._loaded_state = error

    def codec_of(self, task: str) -> Codec | None:
        return self._node.codec_of(task)

    def load_state(self, _: RunContext) -> tuple[dict[str, Any], str]:
        if isinstance(self._loaded_state, Exception):
            raise self._loaded_state
        return self._loaded_state

    @contextmanager
    def waiting_for(self, _: RunContext, task: tuple[str, ...]) -> Iterator[None]:
        self._awaited_tasks.append(task)
        try:
            yield
        finally:
            self._awaited_tasks.remove(task)

    def is_draining(self) -> bool:
        return self._draining

    def transaction(self, _: RunContext) -> NoReturn:
        raise ConfigError(
            "transaction() does not work with isolate=True; remove one of them, "
            "or make the writes safe to repeat with current_run().id"
        )

    atransaction = transaction

    def serve(self, connection: socket.socket) -> None:
        """Call the handler, and send the report. This is the child's whole life."""
        mark_as_isolated()
        _leave_sigterm_to_the_node()
        attempt, peer, pid = self._attempt, MessageSocket(connection), os.getpid()
        attempt.services, store = self, _NodesStore(peer)
        self.store = cast(Store, store)
        # The inherited signal's lock may have been held at the fork.
        inherited = attempt.stop
        attempt.stop = StopSignal()
        if inherited.cause:
            attempt.stop.send(inherited.cause, inherited.reason)
        threading.Thread(
            target=self._listen, args=[peer, store], name="onbeat-isolation", daemon=True
        ).start()
        report = self._report()
        flush_output()
        # A process that the handler forked may return here too.
        if os.getpid() == pid:
            # After a stop, the node would soon kill it, and the report would be lost.
            self._flush(lambda: attempt.stop.cause is not None)
            peer.send(report)

    def _listen(self, peer: MessageSocket, store: _NodesStore) -> None:
        """Exchange messages with the node on a thread, and kill the child if the node dies."""
        attempt = self._attempt
        sent_progress = ProgressChanged()
        sent_waiting = WaitingChanged(())
        while not peer.ended:
            for message in peer.receive(_PROGRESS_EVERY):
                if isinstance(message, StopRequested):
                    attempt.stop.send(message.cause, message.reason)
                elif isinstance(message, DrainChanged):
                    self._draining = message.on
                elif isinstance(message, StoreReply):
                    store.replies.put(message.reply)
            if (progress := ProgressChanged(attempt.progress, attempt.output)) != sent_progress:
                sent_progress = progress
                peer.send(progress)
            # A copy, because the handler's threads change the list.
            awaited = list(self._awaited_tasks)
            waiting = WaitingChanged(tuple(name for task in awaited for name in task))
            if waiting != sent_waiting:
                sent_waiting = waiting
                peer.send(waiting)
        # The node has died, and its run may start elsewhere.
        os.killpg(0, signal.SIGKILL)

    def _report(self) -> ChildReport:
        """Call the handler, and describe how it ended."""
        attempt = self._attempt
        result, error = self._outcome()
        report = ChildReport(
            progress=attempt.progress,
            output=attempt.output,
            skip_reason=attempt.skip_reason and sanitize(attempt.skip_reason),
            noticed_stop=attempt.stop.noticed,
        )
        if error is None and attempt.state is not None:
            try:
                report.state = encode_state(attempt.state)
            except ConfigError as fault:
                if attempt.keeps_state:
                    error = FailForGood(str(fault))
        if error is not None:
            report.raised = self._describe_raised(unwrap_error(error))
        elif result is not None and self._codec:
            try:
                report.result = Encoded(self._codec.encode_result(result))
            except ConfigError as fault:
                report.result = Encoded(sanitize(str(fault)), refused=True)
        return report

    def _describe_raised(self, error: BaseException) -> RaisedError:
        # The exception itself stays behind, so only the text can be logged.
        failure = describe(error)._replace(loggable=False)
        if isinstance(error, RetryLater):
            delay = error._millis_from(self._attempt.clock.wall())
            return RaisedError("retry later", failure, delay, error.hold)
        if self._retry_rules.is_final(error):
            return RaisedError("fail for good", failure)
        if isinstance(error, Cancelled | asyncio.CancelledError):
            return RaisedError("cancelled", failure)
        decision = self._retry_rules.decide(error, self._context)
        return RaisedError("error", failure._replace(decision=decision))

    def _outcome(self) -> tuple[object, BaseException | None]:
        try:
            self._attempt.framework.after_isolation()
            result = call_with_thread_hooks(self._call)
            if inspect.isawaitable(result):
                return asyncio.run(self._awaited(result))
            return result, None
        except BaseException as error:
            return None, error

    async def _awaited(self, awaitable: Awaitable[Any]) -> tuple[object, BaseException | None]:
        # Caught here, which keeps the event loop's frames out of the traceback.
        try:
            return await run_coroutine(self._context, awaitable), None
        except BaseException as error:
            return None, error


def _leave_sigterm_to_the_node() -> None:
    """Ignore SIGTERM, which systemd sends to every process. The node gives the run its grace."""
    # Not SIG_IGN, which the programs that the handler starts would inherit.
    signal.signal(signal.SIGTERM, _ignore)
    signal.siginterrupt(signal.SIGTERM, False)
    mask = signal.pthread_sigmask
    blocked: dict[int, set[int | signal.Signals]] = {}

    # Its own forks must obey it, even one that is sent before they have begun.
    def block() -> None:
        blocked[threading.get_ident()] = mask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        mask(signal.SIG_SETMASK, blocked.pop(threading.get_ident()))

    def obey() -> None:
        if signal.getsignal(signal.SIGTERM) is _ignore:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=obey)


def _ignore(*_: object) -> None:
    pass

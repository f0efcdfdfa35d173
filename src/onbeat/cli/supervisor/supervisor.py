"""The parent process of `onbeat run`, if it has `--processes`, `--reload` or a limit."""

import math
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty
from threading import Event
from typing import NamedTuple

from onbeat._core.errors import ConfigError, OnbeatError, pluralize
from onbeat.cli.errors import BAD_USAGE
from onbeat.cli.logs import log
from onbeat.cli.supervisor.children import (
    NOT_STARTED,
    HealthMonitor,
    HealthReport,
    NodeProcess,
    describe_exit,
    queued_signals,
)
from onbeat.stores.sidecar import reap_sidecars

# All in seconds. A child that lived for _STABLE_AFTER is restarted as promptly as a first time.
_POLL = 0.1
_FIRST_DELAY = 0.25
_LONGEST_DELAY = 30.0
_STABLE_AFTER = 30.0
# For a child to exit after an edit: for its handlers to unwind, and its lifespan to close.
_TIME_TO_RESTART = 5.0
# After a freeze of the whole host every child looks stalled, but not for this many polls.
_STALLED_POLLS_LIMIT = 30

# A successor starts at this share of `--max-runs`, so that it is ready before the rest is used.
_HEAD_START = 0.9
# For each slot, how many replaced children may be finishing their runs.
_MOST_REPLACED = 16
_MOST_ENDED = 256

# A child that is told to stop while it is still starting dies of the signal.
_CLEAN_STOPS = (0, -signal.SIGINT, -signal.SIGTERM)


class ChildLimits(NamedTuple):
    """After how many runs, and above how many bytes of memory, a child is replaced."""

    runs: int | None = None
    memory: int | None = None

    def reached_by(self, report: HealthReport) -> str | None:
        """Say which limit a child has reached, if any."""
        runs = report.usage.runs
        if self.runs and runs >= self.runs * _HEAD_START:
            return f"has taken {pluralize(runs, 'run')}"
        # Before its first run, a successor would be no smaller.
        if self.memory and runs and report.memory > self.memory:
            return f"uses {report.memory / 2**20:,.0f} MB"
        return None


@dataclass(eq=False)
class _Child:
    """One process, and how far its replacement has got."""

    process: NodeProcess
    start: float
    # Its latest report, which the monitor forgets when it exits.
    report: HealthReport
    # For how many polls in a row it has been stalled.
    stalled_polls: int = 0
    # Set once it has been told to stop, for a stall or an edit.
    kill_at: float = math.inf
    is_retiring: bool = False
    is_kept_working: bool = False

    def keep_working(self) -> None:
        """Let it pass `--max-runs`, so that tasks do not wait for a successor that is delayed."""
        if not self.is_kept_working:
            self.is_kept_working = True
            self.process.lift_run_limit()


@dataclass
class _Slot:
    """The place of one child, which outlives each process that fills it."""

    child: _Child | None = None
    # Earlier children. They work until `child` has joined, and then finish their runs.
    replaced: tuple[_Child, ...] = ()
    # When its child started, or when the next one will.
    start: float = 0
    delay: float = 0
    has_ever_joined: bool = False

    def children(self) -> tuple[_Child, ...]:
        return (*self.replaced, child) if (child := self.child) else self.replaced


class Supervisor:
    """Keeps `count` child processes working, and replaces any that dies, stalls or hits a limit.

    If it `waits_for_edits`, a child that cannot run is no reason to exit.
    """

    def __init__(
        self,
        start_child: Callable[[], NodeProcess],
        count: int,
        limits: ChildLimits,
        *,
        waits_for_edits: bool = False,
    ) -> None:
        self._start_child = start_child
        self._slots = [_Slot() for _ in range(count)]
        self._limits = limits
        self._waits_for_edits = waits_for_edits
        self._stopping = False
        # Whether the children are stopping because of an edit. The new ones wait for them all.
        self._restarting = False
        self._failure: OnbeatError | None = None
        self._reload_requested = Event()
        self._restart_requested = Event()
        self._ended_pids: deque[int] = deque(maxlen=_MOST_ENDED)
        self.health = HealthMonitor(self.started)

    def reload(self) -> None:
        """Have SIGHUP passed to every child. Any thread may call this."""
        self._reload_requested.set()

    def restart(self) -> None:
        """Have every child stopped with no grace, and started again. Any thread may call this."""
        self._restart_requested.set()

    def started(self) -> dict[int, float]:
        """Return when each living child started, by its pid. Any thread may call this."""
        return {child.process.pid: child.start for child in self._children()}

    def ended(self) -> tuple[int, ...]:
        """Return the pids of the latest children that have ended, unless they are in use again.

        A node's id would not do, since a child may die before it has reported that.
        """
        return tuple(pid for pid in self._ended_pids if not _is_in_use(pid))

    def has_joined(self) -> bool:
        """Whether some child is a node that takes work. Any thread may call this."""
        working = (each for each in self._children() if not each.is_retiring)
        return not self._stopping and any(each.report.usage.node_id for each in working)

    def run(self) -> None:
        """Return once a signal has stopped every child. Raise if one of them cannot run."""
        with queued_signals(signal.SIGINT, signal.SIGTERM) as signals:
            while not self._stopping or self._children():
                self._act_on_requests()
                for slot in self._slots:
                    self._check(slot)
                reap_sidecars()
                try:
                    number = signals.get(timeout=_POLL)
                except Empty:
                    continue
                action = "ending the grace" if self._stopping else "stopping every process"
                log.info("%s: %s", signal.Signals(number).name, action)
                self._stop(number)
        if self._failure:
            raise self._failure

    def _children(self) -> list[_Child]:
        return [child for slot in self._slots for child in slot.children()]

    def _act_on_requests(self) -> None:
        if self._reload_requested.is_set():
            self._reload_requested.clear()
            for child in self._children():
                child.process.forward(signal.SIGHUP)
        if self._restart_requested.is_set() and not self._stopping:
            self._restart_requested.clear()
            self._restarting = True
            for child in self._children():
                child.kill_at = min(child.kill_at, time.monotonic() + _TIME_TO_RESTART)
                # The second signal ends the grace.
                child.process.forward(signal.SIGTERM)
                child.process.forward(signal.SIGTERM)
        if self._restarting and not self._children():
            self._restarting = False
            for slot in self._slots:
                slot.start = slot.delay = 0

    def _check(self, slot: _Slot) -> None:
        """See how the slot's children are doing, and start one if that is due."""
        for child in slot.children():
            report = self.health.report_of(child.process.pid)
            self._warn_if_born_too_large(child, report)
            child.report = report
            if (status := child.process.status()) is None:
                self._end_if_stalled(child)
            else:
                self._handle_exit(slot, child, status)
                child.process.disconnect()
        if self._stopping or self._restarting:
            return
        if slot.child and slot.child.report.usage.node_id:
            slot.has_ever_joined = True
            self._retire_replaced(slot)
            self._replace_if_worn(slot, slot.child)
        if not slot.child and time.monotonic() >= slot.start:
            self._start(slot)

    def _start(self, slot: _Slot) -> None:
        slot.start = time.monotonic()
        try:
            process = self._start_child()
        except OSError as error:
            self._start_later(slot, f"a process could not be started ({error})")
        else:
            slot.child = _Child(process, slot.start, HealthReport(process.pid, [], math.inf))
            log.info("process %d started", process.pid)

    def _warn_if_born_too_large(self, child: _Child, report: HealthReport) -> None:
        has_just_joined = report.usage.node_id and not child.report.usage.node_id
        if has_just_joined and report.memory > (self._limits.memory or math.inf):
            log.warning(
                "process %d uses %d MB from its start, so it is replaced as soon as it has taken "
                "a run; raise --max-memory",
                report.pid,
                report.memory / 2**20,
            )

    def _replace_if_worn(self, slot: _Slot, child: _Child) -> None:
        """Make way for a successor, if the child has reached a limit."""
        if child.kill_at < math.inf or not (limit := self._limits.reached_by(child.report)):
            return
        # Long runs must not multiply processes.
        fill_a_node = sum(each.report.usage.load for each in slot.replaced) >= 1
        if fill_a_node or len(slot.replaced) >= _MOST_REPLACED:
            child.keep_working()
            return
        log.info("process %d %s, so another takes its place", child.process.pid, limit)
        slot.replaced += (child,)
        slot.child, slot.delay = None, 0

    def _retire_replaced(self, slot: _Slot) -> None:
        for child in slot.replaced:
            if not child.is_retiring:
                child.is_retiring = True
                child.process.retire()

    def _end_if_stalled(self, child: _Child) -> None:
        """Stop a stalled child. It gets its grace, in which runs that are not stuck can finish."""
        process = child.process
        if time.monotonic() >= child.kill_at:
            log.error("process %d did not stop in time, and is killed", process.pid)
            process.kill()
        elif child.kill_at == math.inf:
            stalls = self.health.stalls_of(process.pid, child.start)
            child.stalled_polls = child.stalled_polls + 1 if stalls else 0
            if child.stalled_polls >= _STALLED_POLLS_LIMIT:
                log.error("no progress in the %s, which is told to stop", ", ".join(stalls))
                child.kill_at = time.monotonic() + self.health.longest_stop(process.pid)
                if not self._stopping:
                    process.forward(signal.SIGTERM)

    def _handle_exit(self, slot: _Slot, child: _Child, status: int) -> None:
        was_replaced = child is not slot.child
        if was_replaced:
            slot.replaced = tuple(each for each in slot.replaced if each is not child)
        else:
            slot.child = None
        self._ended_pids.append(child.process.pid)
        reason = child.process.fatal_reason()
        event = f"process {child.process.pid} {describe_exit(status)}"
        if self._restarting:
            return
        if status == BAD_USAGE and not was_replaced:
            reason = reason or f"{event}, which stands for a bad definition"
            self._handle_failed_start(slot, ConfigError(reason), may_pass=False)
        elif reason and not was_replaced:
            self._handle_failed_start(slot, OnbeatError(reason), may_pass=status == NOT_STARTED)
        elif self._stopping:
            if status not in _CLEAN_STOPS:
                self._fail(OnbeatError(f"{event} while it was stopping"))
        elif not was_replaced:
            self._start_later(slot, event)
        elif status:
            log.warning("%s while it was being replaced", event)

    def _handle_failed_start(self, slot: _Slot, failure: OnbeatError, *, may_pass: bool) -> None:
        """Give up, unless that would end work that goes well, or an edit can mend the cause."""
        if self._stopping:
            self._fail(failure)
        elif self._waits_for_edits:
            log.error("%s; waiting for an edit", failure)
            slot.start = math.inf
        elif slot.replaced or (may_pass and slot.has_ever_joined):
            self._start_later(slot, str(failure))
        else:
            self._fail(failure)

    def _start_later(self, slot: _Slot, event: str) -> None:
        """Schedule the slot's next child, with a delay that doubles while children die young."""
        now = time.monotonic()
        doubled = 0 if now - slot.start >= _STABLE_AFTER else slot.delay * 2
        slot.delay = min(max(doubled, _FIRST_DELAY), _LONGEST_DELAY)
        slot.start = now + slot.delay
        log.warning("%s; starting another in %g s", event, slot.delay)
        for child in slot.replaced:
            child.keep_working()

    def _fail(self, failure: OnbeatError) -> None:
        self._failure = self._failure or failure
        if not self._stopping:
            self._stop(signal.SIGTERM)

    def _stop(self, number: int) -> None:
        is_first = not self._stopping
        self._stopping = True
        for child in self._children():
            # A stalled one has had a first signal, and a second would end its grace.
            if not (is_first and child.kill_at < math.inf):
                child.process.forward(number)


def _is_in_use(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True

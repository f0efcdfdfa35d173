"""The owner's side of the sidecar: starting it, handing it leases, and noticing starvation.

A process is *starved* while its threads wait long for the GIL. A thread that ticks four times a
second measures that wait.
"""

import atexit
import logging
import marshal
import math
import os
import select
import socket
import struct
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from threading import RLock, Thread

from onbeat._core.errors import StoreError
from onbeat._core.forks import reset_after_fork
from onbeat._core.runtime import has_green_threads
from onbeat.stores.sidecar import program
from onbeat.stores.sidecar.program import LATE, TICK, SharedSlots

log = logging.getLogger("onbeat")

# One late tick may be a garbage collection, unless it is this many seconds late.
_VERY_LATE = 1.0
# Waits for the GIL vary widely, so those of the last few ticks are added up. The limit is low
# because a call to ZooKeeper waits dozens of times within one deadline.
_TICKS_ADDED = 8
_STARVED_SUM = 0.45
# Shorter waits count too once a renewal is so many seconds overdue, since they may be the cause.
_OVERDUE, _STARVED_SUM_WHEN_OVERDUE = 1.0, 0.1
# So that it takes at least three late ticks.
_MOST_FOR_ONE_TICK = 0.2
# How many waits a thread averages when it measures for itself.
_SAMPLES = 3
# Seconds of punctual ticks that end a starvation, and between tries at starting the sidecar.
_CALM = 5.0
_PAUSE_BETWEEN_STARTS = 5.0
_SECONDS_BETWEEN_WARNINGS = 600.0
# A `timeval`. The store's own deadlines end a call sooner, unless the sidecar itself is frozen.
_LONGEST_CALL = struct.pack("ll", 120, 0)


class _Gauge:
    """Measures the wait for the GIL by how late a thread's ticks are."""

    def __init__(self, clock: Callable[[], float], cpu_clock: Callable[[], float]) -> None:
        self._clock, self._cpu_clock = clock, cpu_clock
        self.ticked_at, self._cpu = self._clock(), self._cpu_clock()
        self._recent: deque[float] = deque(maxlen=_TICKS_ADDED)
        self._last = self._worst = self._calm_at = 0.0

    def tick(self, renewal_due: float = math.inf) -> None:
        """`renewal_due` is when the first of the process's leases is, or was, to be renewed."""
        late, now = self._lateness(), self._clock()
        most = _STARVED_SUM_WHEN_OVERDUE if now > renewal_due + _OVERDUE else _STARVED_SUM
        self._last = late
        self._recent.append(late)
        waited = sum(min(each, _MOST_FOR_ONE_TICK) for each in self._recent)
        # Once starved, one late tick is enough to stay so.
        if late >= (LATE if self._worst else _VERY_LATE) or waited >= most:
            self._worst, self._calm_at = max(self._worst, *self._recent), now + _CALM
            self._recent.clear()
        elif now >= self._calm_at:
            self._worst = 0.0
        self.ticked_at, self._cpu = now, self._cpu_clock()

    def wait(self) -> float:
        """Return the longest recent wait in seconds, or 0 if the process is not starved."""
        # The ticking thread may be the last to get its turn.
        late = self._lateness()
        return max(self._worst, late if late >= _VERY_LATE else 0)

    def may_be_starved(self) -> bool:
        """Whether the process is starved, or its latest tick is late."""
        return bool(self._worst) or max(self._last, self._lateness()) >= LATE

    def _lateness(self) -> float:
        late = self._clock() - self.ticked_at - TICK
        # A freeze, or a crowded host, also makes a tick late, but takes none of our own CPU time.
        is_ours = late > 0 and self._cpu_clock() - self._cpu >= LATE + late / 20
        return late if is_ours else 0


class _Link:
    """The process's one connection to its sidecar. Its thread lasts only while there are leases."""

    # The socket that passes new sockets to the sidecar. Each side sees by it when the other ends.
    _control: socket.socket | None = None
    # The descriptor of the shared memory.
    _memory: int | None = None
    slots: SharedSlots | None = None
    # The sockets for relayed calls that no thread is using.
    _idle: list[socket.socket]

    def __init__(self) -> None:
        self._idle = []
        self._after_fork()
        reset_after_fork(self, even_if_missed=True)

    def _after_fork(self) -> None:
        self._disconnect()
        # The child may drop privileges, and the parent's sidecar obeys the shared memory.
        if self.slots:
            self.slots.close()
        if self._memory is not None:
            os.close(self._memory)
        self._memory = None
        # Re-entrant, since a signal handler may release a lock.
        self._lock = RLock()
        self.slots = None
        self.gauge: _Gauge | None = None
        # The slots that leases have given back, and the first that was never used.
        self._free: list[int] = []
        self._end = program.FIRST_LEASE
        self._leases = 0
        # By slot: when this process means to renew each lease itself.
        self.due: dict[int, float] = {}
        # Whether a lease has begun since the last tick.
        self._used = False
        self._start_at = self._warn_at = -math.inf

    def take_slot(self) -> int | None:
        """Reserve a slot for a lease, starting the sidecar if need be. None if it cannot run."""
        # gevent and eventlet replace the calls that start the sidecar and wait for it.
        if has_green_threads():
            return None
        with self._lock:
            if not self._control:
                self._start()
            if not self.slots or not (self._free or self._end < program.SLOTS):
                return None
            if not (self.gauge or self._start_ticking()):
                return None
            self._leases += 1
            self._used = True
            if not self._free:
                self._free.append(self._end)
                self._end += 2
                self._publish(self.gauge)
            return self._free.pop()

    def release_slot(self, slot: int) -> None:
        with self._lock:
            self.due.pop(slot, None)
            self._free.append(slot)
            self._leases -= 1

    def close(self) -> None:
        with self._lock:
            self._start_at = math.inf
            self._disconnect()

    def relay(self, address: bytes, call: bytes) -> bytes:
        try:
            peer = self._take_socket()
        except OSError:
            return b""
        try:
            program.send(peer, marshal.dumps((address, call)))
            answer = program.receive(peer)
        except BaseException as error:
            peer.close()
            if isinstance(error, OSError):
                raise StoreError(f"the sidecar process did not answer: {error}") from None
            raise
        self._idle.append(peer)
        return answer

    def _take_socket(self) -> socket.socket:
        with suppress(IndexError):
            return self._idle.pop()
        if not (control := self._control):
            raise ConnectionError
        ours, theirs = _blocking_pair()
        with theirs:
            try:
                for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                    ours.setsockopt(socket.SOL_SOCKET, option, _LONGEST_CALL)
                socket.send_fds(control, [b"."], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours

    def _start_ticking(self) -> bool:
        self.gauge = gauge = _Gauge(time.monotonic, time.process_time)
        try:
            Thread(target=self._tick, args=[gauge], name="onbeat-sidecar", daemon=True).start()
        except RuntimeError:
            self.gauge = None
            return False
        self._publish(gauge)
        return True

    def _tick(self, gauge: _Gauge) -> None:
        """Measure the wait for the GIL and keep the sidecar running, while there are leases."""
        reported = self.slots.get(program.LAST_ERROR) if self.slots else ()
        while self.slots:
            poll = select.poll()
            with self._lock:
                if self._control:
                    poll.register(self._control, select.POLLIN)
            has_ended = poll.poll(TICK * 1000)
            gauge.tick(min(self.due.copy().values(), default=math.inf))
            with self._lock:
                if has_ended:
                    self._disconnect()
                elif not gauge.wait():
                    self._close_idle()
                if not (self._leases or self._used):
                    self.gauge = None
                    self._publish(None)
                    return
                self._used = False
                self._publish(gauge)
                if not self._control:
                    self._start()
            if not gauge.wait():
                reap_sidecars()
            if (last_error := self.slots.get(program.LAST_ERROR)) not in (reported, ()):
                reported = last_error
                self._warn(f"cannot reach the store ({last_error[0]})")

    def _publish(self, gauge: _Gauge | None) -> None:
        status = (gauge.ticked_at, bool(gauge.wait()), self._end) if gauge else ()
        if self.slots:
            self.slots.put(program.STATUS, status)

    def _start(self) -> None:
        if time.monotonic() < self._start_at:
            return
        self._start_at = time.monotonic() + _PAUSE_BETWEEN_STARTS
        try:
            if self._memory is None:
                self._memory = _shared_memory()
            self.slots = self.slots or SharedSlots(self._memory)
            self.slots.put(program.PATH, tuple(str(Path(each).absolute()) for each in sys.path))
            self._control = _spawn(self._memory)
        except OSError as error:
            self._warn(f"did not start ({error})")

    def _disconnect(self) -> None:
        control, self._control = self._control, None
        if control:
            control.close()
        self._close_idle()

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _warn(self, problem: str) -> None:
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning(
                "the sidecar process %s, so work that holds the GIL can cost a lease", problem
            )


class Renewal:
    """A lease that the sidecar renews each `period`, from `due` on, while this process is starved.

    Times are monotonic. The caller must not call `cancel` at the same time as another method.
    """

    def __init__(self) -> None:
        self._slot = _link.take_slot()
        self._taken_from = _link.slots
        self._serial = 0

    @property
    def _slots(self) -> SharedSlots | None:
        """The shared memory, or None in a forked child, since the slot is in its parent's."""
        return self._taken_from if self._taken_from is _link.slots else None

    def request(self, address: bytes, call: bytes, due: float, period: float) -> None:
        """Ask for renewals. Those of any earlier request then count for nothing."""
        if self._slots and self._slot:
            self._serial = next(_serials)
            self.postpone(due)
            if not self._slots.put(self._slot, (self._serial, due, period, address, call)):
                self.cancel()

    def postpone(self, due: float) -> None:
        """Say when this process will next renew the lease itself, so that a delay is noticed."""
        if self._slots and self._slot:
            _link.due[self._slot] = due

    def renewed_at(self) -> float:
        """Return when the sidecar sent the last renewal that the store granted."""
        slot = self._slot
        receipt = self._slots.get(slot + 1) if self._slots and slot else ()
        serial, asked_at = receipt or (None, -math.inf)
        return float(asked_at) if serial == self._serial else -math.inf

    def cancel(self) -> None:
        """Stop the renewals for good."""
        slot, self._slot = self._slot, None
        if slot and self._slots:
            self._slots.put(slot, ())
            _link.release_slot(slot)


def gil_wait() -> float:
    """Return the longest recent wait for the GIL, in seconds, or 0 if no thread is starved."""
    gauge = _link.gauge
    return gauge.wait() if gauge else 0


def measure_gil_wait() -> float:
    """Return how long this thread waits for the GIL now, or 0 at once if the ticks are on time."""
    gauge = _link.gauge
    if not (gauge and gauge.may_be_starved()):
        return 0
    began = time.monotonic()
    for _ in range(_SAMPLES):
        # After a shorter sleep, it could have the GIL back before another thread has woken.
        time.sleep(0.001)
    return (time.monotonic() - began) / _SAMPLES


def relay(address: bytes, call: bytes) -> bytes:
    """Have the sidecar make a pickled call. The answer is empty if it could not begin."""
    return _link.relay(address, call)


def reap_sidecars() -> None:
    """Collect the sidecars that have ended, if this is a container's first process.

    That process inherits the sidecars of all the others. Its own children are left alone.
    """
    if sys.platform == "linux" and os.getpid() == 1:
        with suppress(OSError):
            # Orphans go to the main thread.
            for pid in Path("/proc/1/task/1/children").read_text().split():
                if Path(f"/proc/{pid}/comm").read_bytes().strip() == program.NAME.encode():
                    os.waitpid(int(pid), os.WNOHANG)


def _blocking_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair()
    # The application may have set a default timeout for all sockets.
    if ours.gettimeout() is not None:
        ours.setblocking(True)
        theirs.setblocking(True)
    return ours, theirs


def _shared_memory() -> int:
    """Create the memory, and return its descriptor."""
    # Not at the top, because Windows has none.
    import fcntl

    # The memory holds the store's URL, so it stays off the disk where it can.
    has_memfd = hasattr(os, "memfd_create")
    with (
        os.fdopen(os.memfd_create("onbeat"), "r+b")
        if has_memfd
        else tempfile.TemporaryFile() as file
    ):
        file.truncate(SharedSlots.SIZE)
        # Above those that the sidecar is given, so that giving it one cannot replace another.
        return fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, program.MEMORY + 1)


def _spawn(memory: int) -> socket.socket:
    """Start the sidecar, and return the control socket."""
    python = sys.executable or ""
    # Where Python is embedded, as in uWSGI, that is the host program.
    if not Path(python).name.lower().startswith(("python", "pypy")):
        python = f"{sys.exec_prefix}/bin/python{sys.version_info.major}.{sys.version_info.minor}"
    ours, theirs = _blocking_pair()
    with theirs:
        files = [
            (os.POSIX_SPAWN_DUP2, theirs.fileno(), program.CONTROL),
            (os.POSIX_SPAWN_DUP2, memory, program.MEMORY),
            *((os.POSIX_SPAWN_OPEN, each, os.devnull, os.O_WRONLY, 0) for each in (1, 2)),
        ]
        command = [python, "-S", "-P", program.__file__, str(os.getpid())]
        try:
            pid = os.posix_spawn(python, command, os.environ, file_actions=files, setpgroup=0)
        except OSError:
            ours.close()
            raise
    with suppress(RuntimeError):
        Thread(target=_reap, args=[pid], name="onbeat-sidecar-start", daemon=True).start()
    return ours


def _reap(pid: int) -> None:
    """Wait for the process that was spawned, which ends as soon as it has forked the sidecar."""
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)


_serials = count(1)
_link = _Link()
# Before the hooks that stop nodes and release locks are registered, and so it runs after them.
atexit.register(_link.close)

"""A node in each of gunicorn's workers, and none in its master.

One line in `gunicorn.conf.py` is enough, with or without `--preload`:

    from onbeat.integrations.gunicorn import post_worker_init

Do not call `app.start()` yourself. Keep `graceful_timeout` 3 s longer than `shutdown_grace`.
"""

import math
import pkgutil
import signal
import sys
import traceback
from collections.abc import Callable
from threading import Event, Thread
from typing import Any

from onbeat._app.scheduler import Scheduler
from onbeat._core.errors import Cancelled, ConfigError, OnbeatError, short_repr
from onbeat._core.forks import watched
from onbeat._core.secrets import without_passwords
from onbeat._core.time import format_millis
from onbeat._engine.node import is_from_lifespan

__all__ = ["hook", "post_worker_init"]

# Seconds between looks at the worker. gunicorn has no hook for "told to stop", only a flag.
_POLL = 0.05
# Milliseconds that a node needs after the grace, to unwind its handlers and write their outcomes.
_AFTER_GRACE = 3000


def post_worker_init(worker: Any) -> None:
    """Start a node in this worker, for the one `Scheduler` that the application has built.

    gunicorn calls this hook if `gunicorn.conf.py` imports it. On SIGTERM, or when the worker is
    recycled, the node gives its runs `shutdown_grace`. On SIGINT or SIGQUIT, it tells them to stop
    at once.

    Args:
        worker: gunicorn's worker.

    Raises:
        ConfigError: The application has no scheduler, has several (use `hook`), or starts it
            itself; the worker is gevent's or eventlet's; or several workers are on `memory://`.
    """
    found = watched(Scheduler)
    if not found:
        raise ConfigError(
            "the application has no Scheduler; import the module that builds it, "
            "and keep a reference to it there"
        )
    if len(found) > 1:
        raise ConfigError(
            f"the application has {len(found)} schedulers; name the one to run in "
            'gunicorn.conf.py, as in post_worker_init = hook("shop.jobs:app")'
        )
    _start_in_worker(found[0], worker)


def hook(target: str) -> Callable[[Any], None]:
    """Make a `post_worker_init` for one scheduler, in an application that builds several.

    >>> from onbeat.integrations.gunicorn import hook
    >>> post_worker_init = hook("shop.jobs:app")  # In gunicorn.conf.py.

    Args:
        target: The scheduler, as "module:name". Only the workers import it.

    Returns:
        The hook. In a worker, it raises `ConfigError` if the target is not a `Scheduler`.
    """

    def run_named(worker: Any) -> None:
        if not isinstance(app := pkgutil.resolve_name(target), Scheduler):
            raise ConfigError(
                f'{short_repr(target)} is not a Scheduler; write it like "shop.jobs:app"'
            )
        _start_in_worker(app, worker)

    return run_named


def _start_in_worker(app: Scheduler, worker: Any) -> None:
    _check_setup(app, worker)
    if not _start_node(app, worker):
        return
    # Uvicorn's worker resets these, and raises them again when it has done, which would kill it.
    for number, handler in (
        (signal.SIGTERM, worker.handle_exit),
        (signal.SIGINT, worker.handle_quit),
    ):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, handler)
    serve = worker.run
    worker.run = lambda: _serve_and_drain(app, worker, serve)


def _start_node(app: Scheduler, worker: Any) -> bool:
    """Return False if the worker was told to stop while the lifespan was opening."""

    def is_told_to_stop() -> bool:
        # Or the master would take a slow opening for a hung worker, and abort it.
        worker.notify()
        return not worker.alive

    app._is_told_to_stop = False
    try:
        app._start(None, give_up=is_told_to_stop)
    except (Exception, Cancelled) as error:
        if isinstance(error, Cancelled) and not worker.alive:
            return False
        if not is_from_lifespan(error):
            raise
        # gunicorn logs what is raised as it is.
        details = without_passwords("".join(traceback.format_exception(error)))
        raise OnbeatError(f"the node did not start, as its lifespan raised:\n{details}") from None
    return True


def _check_setup(app: Scheduler, worker: Any) -> None:
    if {"gunicorn.workers.ggevent", "gunicorn.workers.geventlet"} & sys.modules.keys():
        raise ConfigError(
            "a node needs real threads, which gevent and eventlet replace; use the sync or gthread "
            "worker, or run the node apart with `onbeat run`"
        )
    if app._threads or app._parent_has_node:
        raise ConfigError(
            "the application starts its scheduler itself, which with --preload runs jobs in the "
            "master; remove `app.start()`, as this hook starts a node in each worker"
        )
    if app._store_handle.url.scheme == "memory" and worker.cfg.workers > 1:
        raise ConfigError(
            "workers cannot share memory://, so each would run every job; "
            "use a store such as sqlite:///jobs.db"
        )
    grace = app._settings.shutdown_grace
    needed = grace + _AFTER_GRACE
    is_first_worker = worker.age == 1
    if is_first_worker and needed > worker.cfg.graceful_timeout * 1000:
        worker.log.warning(
            "onbeat: gunicorn kills a worker after graceful_timeout=%s, before shutdown_grace=%s "
            "has let its runs end; set it to %s or more",
            worker.cfg.graceful_timeout,
            format_millis(grace),
            math.ceil(needed / 1000),
        )


def _serve_and_drain(app: Scheduler, worker: Any, serve: Callable[[], None]) -> None:
    """Run the worker's own loop, stop the node when the worker is told to, and wait for that."""
    served = Event()

    def stop_with_the_worker() -> None:
        # Not only after its last request, so that claiming ends at once.
        while worker.alive and not served.wait(_POLL):
            pass
        app.stop()

    stopper = Thread(target=stop_with_the_worker, name="onbeat-gunicorn", daemon=True)
    stopper.start()
    try:
        serve()
        served.set()
        while stopper.is_alive():
            # Or the master would take a recycled worker for hung, and abort it.
            worker.notify()
            stopper.join(_POLL)
    except BaseException:
        # SIGINT, SIGQUIT or a timeout: the master is not going to wait.
        app._stop_now()
        raise

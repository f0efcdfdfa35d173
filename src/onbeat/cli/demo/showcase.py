"""`onbeat demo --console`: the console, with a web shop's cluster to look at and control."""

import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory

from rich.text import Text

from onbeat._core.errors import ConfigError
from onbeat.admin import Admin
from onbeat.cli.demo import shop, storefront
from onbeat.cli.demo.cluster import DemoNodes
from onbeat.cli.demo.node import store_url
from onbeat.cli.demo.past import write_past
from onbeat.cli.logs import log
from onbeat.cli.output import write_lines
from onbeat.cli.serving import BindAddress, ConsoleLogin, ConsoleServer
from onbeat.cli.supervisor.children import queued_signals
from onbeat.locks import Locks

_POLL_SECONDS = 0.1


class _Interrupted(Exception):
    pass


def show_console(address: BindAddress) -> None:
    """Serve the console, give the shop a history, and run its nodes until a signal comes."""
    if not address.is_loopback:
        raise ConfigError(
            f"the demo's nodes run any command that the console is given, so it does not listen on "
            f"{address.host}; bind 127.0.0.1, and reach it from elsewhere with `ssh -L`"
        )
    with suppress(_Interrupted), ExitStack() as cleanup:
        signals = cleanup.enter_context(
            queued_signals(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        )
        folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="onbeat-demo-")))
        locks = cleanup.enter_context(Locks(store_url(folder)))
        admin = Admin(store_url(folder), namespace=shop.PRODUCTION, locks=locks)
        cleanup.enter_context(admin)
        # First, so that a busy port or a missing extra is told at once.
        login = cleanup.enter_context(ConsoleServer(address).serve(admin))
        site = cleanup.enter_context(storefront.serve(folder))
        write_lines([Text("Playing a web shop's last hour, to give the console a past.", "dim")])
        with _logs_silenced():
            write_past(folder, lambda: _raise_on_signal(signals, 0))
        # Only now, because a real call has no place under the fake clock.
        on_call = admin.acting_as("on-call")
        on_call.put_job("warm_page_cache", storefront.warming_job(site))
        on_call.run_now("warm_page_cache")
        names = [node.name for node in shop.NODES]
        nodes = DemoNodes(shop.__name__, names, folder, cleanup)
        # A lock that no job holds, as a Java service's would be.
        locks.lock("legacyInventoryExport", at_most="10m", keep_alive=True).try_acquire()
        expected = sum(node.namespace == admin.namespace for node in shop.NODES)
        while len(admin.nodes()) < expected:
            _raise_on_signal(signals, _POLL_SECONDS)
            nodes.raise_if_one_crashed()
        _write_welcome(login, site, folder, nodes)
        # A node that dies from now on is something for the console to show.
        while True:
            _raise_on_signal(signals, _POLL_SECONDS)


def _raise_on_signal(signals: SimpleQueue[int], seconds: float) -> None:
    """Wait for `seconds`, and raise `_Interrupted` if a signal comes or has come."""
    with suppress(Empty):
        signals.get(block=seconds > 0, timeout=seconds)
        raise _Interrupted


@contextmanager
def _logs_silenced() -> Iterator[None]:
    """Silence onbeat's log. Simulated failures belong in the console, and not on the terminal."""
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)


def _write_welcome(login: ConsoleLogin, site: str, folder: Path, nodes: DemoNodes) -> None:
    details = {
        "Console": login.url,
        "Token": login.token_notice or "the one in $ONBEAT_TOKEN",
        "Store": f"{store_url(folder)} (namespace {shop.PRODUCTION})",
        "Shop": f"{site} (HTTP jobs may call it)",
        "Nodes": ", ".join(f"{name} is pid {pid}" for name, pid in nodes.pids.items()),
    }
    write_lines(
        [
            Text(),
            *(Text.assemble(f"{name:9}", (value, "bold")) for name, value in details.items()),
            Text(),
            Text("The shop is live. Ctrl-C ends it, and removes its files."),
        ]
    )

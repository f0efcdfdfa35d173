"""Save a store of each kind in the present format: `python -m tests.formats.write`."""

import json
import socket
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import patch

from onbeat import Locks
from onbeat.stores.protocols import FORMAT
from tests.formats import bank, dumps, shop
from tests.support.cluster import Cluster
from tests.support.servers import MariadbServer, PostgresServer, RedisServer, ZookeeperServer

SAVED = Path(__file__).parents[1] / "data/stores"


def main(folder=SAVED / f"format-{FORMAT}"):
    if folder.exists():
        sys.exit(f"{folder} exists, and must stay as its release wrote it; raise FORMAT first")
    _leave_this_machine_out_of_tracebacks()
    files = {}
    with ExitStack() as stack, patch.object(socket, "gethostname", lambda: "host"):
        for store in (
            dumps.Sqlite(Path(stack.enter_context(tempfile.TemporaryDirectory()))),
            dumps.Postgres(stack.enter_context(PostgresServer())),
            dumps.Mysql(stack.enter_context(MariadbServer())),
            dumps.Redis(stack.enter_context(RedisServer())),
            dumps.Zookeeper(stack.enter_context(ZookeeperServer())),
        ):
            files[reading_of(store.file)] = _a_record_on_each_line(_filled(store.url))
            files[reading_of(store.file, "bank")] = _a_record_on_each_line(_with_bank(store.url))
            files[store.file] = store.dump()
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


def reading_of(file, name="read"):
    """The file with what the release that wrote a store read from it."""
    return f"{Path(file).stem}.{name}.jsonl"


def _filled(url):
    with closing(Cluster(url, shop.NAMESPACE)) as cluster, Locks(url) as locks:
        calls = shop.fill(cluster)
        # MySQL's timestamps end in 2038.
        with locks.lock(shop.LOCK, at_most="3650d", at_least="3650d"):
            pass
        return shop.read_everything(cluster, locks) | {"calls": calls}


def _with_bank(url):
    with closing(Cluster(url, bank.NAMESPACE)) as cluster:
        calls = bank.fill(cluster)
        return bank.read_everything(cluster) | {"calls": calls}


def _a_record_on_each_line(reading):
    return "".join(f"{json.dumps([kind, each])}\n" for kind in reading for each in reading[kind])


def _leave_this_machine_out_of_tracebacks():
    for module in (shop, bank):
        path = Path(module.__file__)
        exec(compile(path.read_text(encoding="utf-8"), path.name, "exec"), vars(module))


if __name__ == "__main__":
    main()

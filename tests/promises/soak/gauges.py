"""What a soak measures, and whether it has levelled off."""

import re
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.support.servers import MariadbServer, PostgresServer, RedisServer

MEBIBYTE = 2**20


class Reading(NamedTuple):
    """Of the store, and of the nodes that have run from the start, together."""

    memory_mib: float
    threads: int
    open_files: int
    connections: int
    store_mib: float


# How far the last third's median may lie above the middle third's: a share, and an amount.
MARGINS = Reading((0.02, 0), (0, 2), (0, 2), (0, 2), (0.1, 0))


def read(server, pids):
    status = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
    files = [target for pid in pids for target in _open_files(pid)]
    tcp = {line.split()[9] for line in Path("/proc/net/tcp").read_text().splitlines()[1:]}
    return Reading(
        memory_mib=sum(map(int, re.findall(r"VmRSS:\s+(\d+)", status))) / 1024,
        threads=sum(map(int, re.findall(r"Threads:\s+(\d+)", status))),
        open_files=len(files),
        connections=sum(each.removeprefix("socket:[")[:-1] in tcp for each in files),
        store_mib=_store_bytes(server) / MEBIBYTE,
    )


def thirds(readings):
    """The medians of the first, the middle and the last third."""
    count = len(readings)
    parts = (readings[count * n // 3 : count * (n + 1) // 3] for n in range(3))
    return [Reading(*map(median, zip(*part, strict=True))) for part in parts]


def still_growing(readings):
    _, middle, last = thirds(readings)
    return [
        name
        for name, before, after, (share, amount) in zip(
            Reading._fields, middle, last, MARGINS, strict=True
        )
        if after > before * (1 + share) + amount
    ]


def _open_files(pid):
    for link in Path(f"/proc/{pid}/fd").iterdir():
        try:
            yield str(link.readlink())
        except FileNotFoundError:
            continue


def _store_bytes(server):
    """Without the server's own journals, whose size is for its settings to decide."""
    if isinstance(server, PostgresServer):
        tables = "FROM pg_tables WHERE tablename LIKE 'onbeat%'"
        with server.connect() as connection:
            query = f"SELECT sum(pg_total_relation_size(tablename::regclass)) {tables}"
            return int(connection.execute(query).fetchone()[0])
    if isinstance(server, MariadbServer):
        return sum(file.stat().st_size for file in server.folder.rglob("onbeat_*.ibd"))
    if isinstance(server, RedisServer):
        return server.ask("INFO", "memory")["used_memory_dataset"]
    return int(re.search(r"zk_approximate_data_size\s+(\d+)", server.ask("mntr"))[1])

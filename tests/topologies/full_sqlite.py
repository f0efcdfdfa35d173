"""Fills the small disk at the folder that is its argument, under nodes that use SQLite there."""

import sys
from contextlib import suppress
from pathlib import Path

from tests.topologies.workload import Workload


def main(folder):
    filler = folder / "filler"
    with Workload(f"sqlite:///{folder}/onbeat.db", "default", padding=200_000) as load:
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**20))
        for _ in range(2):
            load.wait_for_refusal("disk is full")
        filler.unlink()
        load.assert_nothing_lost_or_repeated()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

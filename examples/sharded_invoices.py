"""Send a table of invoices, split into shards that spread over the nodes.

    python examples/sharded_invoices.py [DATABASE_URL]

Without a URL it uses a temporary SQLite file. For a server, install onbeat[postgres] or
onbeat[mysql], and give postgresql+psycopg://host/shop or mysql+pymysql://host/shop.
"""

import atexit
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence

from sqlalchemy import Column, Integer, MetaData, Table, create_engine, select

from onbeat import Scheduler
from onbeat.admin import RunRecord
from onbeat.triggers import Every

INVOICES = 1000
SHARDS = 4


def database_url() -> str:
    if len(sys.argv) > 1:
        return sys.argv[1]
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return f"sqlite:///{folder}/shop.db"


engine = create_engine(database_url())
metadata = MetaData()
invoices = Table(
    "example_invoices",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("times_sent", Integer, nullable=False),
)
app = Scheduler(engine, namespace="invoices")


def pending_invoices(shard: int, shards: int, limit: int) -> Sequence[int]:
    mine = select(invoices.c.id).where(invoices.c.times_sent == 0, invoices.c.id % shards == shard)
    with engine.connect() as connection:
        return connection.scalars(mine.order_by(invoices.c.id).limit(limit)).all()


@app.dataflow(
    Every("2s", mode="after-finish"),  # A real shop would wait longer.
    fetch=pending_invoices,
    shards=SHARDS,
    batch=50,
    threads=2,
    # The next invoices are fetched while these are sent. The key keeps any from going twice.
    prefetch=True,
    key=lambda invoice_id: invoice_id,
    failover=True,
)
def send_invoices(ids: list[int]) -> None:
    # A real shop would mail them here. Marking them keeps them out of the next fetch.
    mark = invoices.update().where(invoices.c.id.in_(ids))
    with engine.begin() as connection:
        connection.execute(mark.values(times_sent=invoices.c.times_sent + 1))


def runs_with_work() -> list[RunRecord]:
    return [run for run in app.admin.runs(job="send_invoices") if run.finished and run.fetched]


def main() -> None:
    metadata.create_all(engine)
    app.admin.migrate()
    with engine.begin() as connection:
        connection.execute(invoices.insert(), [{"times_sent": 0}] * INVOICES)
    print(f"Wrote {INVOICES} invoices.")

    # A worker does this part, usually with `onbeat run`. More workers would share the shards.
    with app:
        while len(runs := runs_with_work()) < SHARDS:
            time.sleep(0.2)

    for run in sorted(runs, key=lambda run: run.shard):
        counts = f"{run.fetched} fetched, {run.done} done, {run.failed} failed"
        print(f"Shard {run.shard} of {run.shards} {run.state}: {counts}.")
    app.admin.close()
    engine.dispose()


if __name__ == "__main__":
    main()

"""A node of the application in `tests/promises/workload.py`."""

import json
import logging
import sys

from sqlalchemy import column, table

from tests.processes.ledger import Ledger
from tests.promises.workload import Handlers, Workload

EFFECTS = table("effects", column("run"))


def apply_effect(connection, run_id):
    connection.execute(EFFECTS.insert().values(run=run_id))


def main(settings):
    logging.basicConfig(level=logging.INFO, format="%(created).3f %(levelname)s %(message)s")
    logging.getLogger("onbeat.runs").setLevel(logging.CRITICAL)
    handlers = Handlers(Ledger(settings["folder"]).record, apply_effect)
    workload, release = Workload.draw(**settings["jobs"]["draw"]), settings["jobs"]["release"]
    workload.application(release, handlers, None, **settings["scheduler"]).run()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

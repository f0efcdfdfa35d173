"""Ten minutes at full speed on PostgreSQL, with pruning on, to see whether dead rows slow it."""

import time
from collections.abc import Iterator
from statistics import mean, median

from benchmarks.contenders.ours import Onbeat
from benchmarks.rig.results import OURS, Figures, Measure, Target, Trial
from benchmarks.rig.site import Site

_MINUTES = 10
_BACKLOG, _TOP_UP = 20_000, 5000


def _endure() -> dict[str, float]:
    """Tasks a second in each minute. The producer shares the two cores."""
    node, enqueued, rates, backlogs = Onbeat(), 0, {}, []
    with Site("PostgreSQL") as site, node.producer(site.url) as (app, task):
        site.start(node.work)
        for minute in range(1, _MINUTES + 1):
            began, before = time.monotonic(), len(site.ledger)
            while (passed := time.monotonic() - began) < 60:
                site.wait_for_calls(enqueued - _BACKLOG)
                backlogs.append(enqueued - len(site.ledger))
                enqueued += app.enqueue_many(map(task.prepare, range(enqueued, enqueued + _TOP_UP)))
            rates[f"minute {minute}"] = (len(site.ledger) - before) / passed
        history = site.runs_in_history()
        site.wait_for_calls(enqueued)
        site.ledger.starts(enqueued)
    # Near zero, the producer would have set the pace. And the history shows if pruning kept up.
    return rates | {"median backlog": median(backlogs), "runs in history": history}


def _targets(figures: Figures) -> Iterator[Target]:
    rates = [figures.ours("PostgreSQL", f"minute {n}")[OURS] for n in range(1, _MINUTES + 1)]
    yield Target(
        "The last three minutes / the first three", mean(rates[-3:]) / mean(rates[:3]), 0.9
    )


ENDURANCE = Measure(
    "Tasks a second over ten minutes",
    lambda: [Trial("PostgreSQL", OURS, _endure)],
    _targets,
    rounds=1,
)

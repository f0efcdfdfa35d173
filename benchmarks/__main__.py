"""Runs onbeat, its peers and bare store loops side by side, on servers of its own.

A measure fails if any run did not happen exactly once. The others still run, and the command ends
with an error. A target that is not met is only reported. A measure replaces only its own results
on the stores that it ran on, so the work can be split, and each ratio is still from one run.

Entrants take turns. To save time, tuned entrants and a few others get a single round, and those of
`recurring` are left out; `--rounds 3` runs them all three times. A *bare loop* is the least that
the store must do, in batches of 500, with no scheduler around it.
"""

import argparse
import json
import subprocess
import sys
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.markdown import Markdown

from benchmarks.measures import MEASURES, drain, recurring
from benchmarks.rig import chart, report, versions
from benchmarks.rig.results import Figures, Measure
from benchmarks.rig.site import STORES

_CHARTED = {
    "recurring": ("Recurring firings a second", recurring.RATE),
    "drain": ("Due tasks a second", drain.RATE),
}
console = Console(highlight=False, markup=False)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(MEASURES)}; else all")
    parser.add_argument("--store", choices=STORES, action="append", help="only this store")
    parser.add_argument("--entrant", action="append", help="only those with this in their name")
    parser.add_argument("--rounds", type=int, help="for every trial; else each has its own number")
    parser.add_argument("--against", metavar="COMMIT", help="run its code in turns with today's")
    parser.add_argument("--into", type=Path, default=Path("build/bench"), help="for the results")
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - MEASURES.keys():
        parser.error(f"there is no measure {min(unknown)!r}; choose from {', '.join(MEASURES)}")
    return arguments


def _take(measure: Measure, arguments: argparse.Namespace, old: Path | None) -> Figures:
    trials = [
        trial
        for trial in measure.trials()
        if trial.store in (arguments.store or STORES)
        and any(part in trial.entrant for part in arguments.entrant or [""])
    ]
    trials = measure.in_turns(trials, arguments.rounds)
    if old:
        trials = list(versions.with_old(trials, old))
    figures = Figures()
    for done, trial in enumerate(trials, 1):
        began = time.monotonic()
        figures.add(trial, values := trial.run())
        said = ", ".join(f"{report.number(value)} {column}" for column, value in values.items())
        took = time.monotonic() - began
        line = f"{done}/{len(trials)} {trial.store}, {trial.entrant}: {said} ({took:.0f} s)"
        console.print(line, soft_wrap=True)
    return figures


def _write_up(folder: Path) -> None:
    files = {name: folder / f"{name}.json" for name in MEASURES}
    taken = {k: Figures(json.loads(file.read_text())) for k, file in files.items() if file.exists()}
    sections = (report.section(MEASURES[name], figures) for name, figures in taken.items())
    (folder / "results.md").write_text("\n".join(sections), "utf-8")
    panels = {
        f"{title} on {store}": taken[name].medians(store, column)
        for name, (title, column) in _CHARTED.items()
        for store in (taken[name].rounds if name in taken else ())
    }
    if panels:
        chart.draw(panels, folder / "results.svg")


def _record(name: str, figures: Figures, folder: Path) -> None:
    file = folder / f"{name}.json"
    earlier = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(earlier | figures.rounds))
    console.print(Markdown(report.section(MEASURES[name], figures)))
    _write_up(folder)


def main() -> None:
    arguments, old, failed = _arguments(), None, []
    with ExitStack() as stack:
        if arguments.against:
            try:
                old = stack.enter_context(versions.source_at(arguments.against))
            except subprocess.CalledProcessError:
                sys.exit(f"--against needs a commit that has src/, not {arguments.against!r}")
        arguments.into.mkdir(parents=True, exist_ok=True)
        for name in arguments.measures or MEASURES:
            console.rule(MEASURES[name].title)
            try:
                if (figures := _take(MEASURES[name], arguments, old)).rounds:
                    _record(name, figures, arguments.into)
            except Exception:
                # A whole run is long, and the other measures are still worth having.
                traceback.print_exc()
                failed.append(name)
    console.print(f"The tables and the chart are in {arguments.into}")
    if failed:
        sys.exit(f"These failed, so any results of theirs are from earlier: {', '.join(failed)}")


if __name__ == "__main__":
    main()

"""The generated pages of docs/reference/ against the code."""

import inspect
import re

import pytest

import onbeat
from onbeat import triggers
from onbeat._core.actions import CommandOptions, HttpOptions
from onbeat._declarations.options import FlowControlOptions, JobOptions
from onbeat._runner.dataflow.settings import FlowOptions
from onbeat.testing import Harness
from onbeat.web import Console
from scripts import reference

SOURCES = [
    ("python.md", "Scheduler", onbeat.Scheduler),
    ("python.md", "Scheduler.job", JobOptions),
    ("python.md", "Scheduler.task", FlowControlOptions),
    ("python.md", "Scheduler.dataflow", FlowOptions),
    ("python.md", "Scheduler.command", CommandOptions),
    ("python.md", "Scheduler.http", HttpOptions),
    ("tasks.md", "Task.using", onbeat.Task.using),
    *(
        ("triggers.md", name, getattr(triggers, name))
        for name in ("Cron", "Every", "At", "CalendarEvery", "DailyEvery")
    ),
    ("locks.md", "Locks", onbeat.Locks),
    ("locks.md", "Locks.lock", onbeat.Locks.lock),
    ("admin.md", "Admin", onbeat.Admin),
    ("web.md", "Console", Console),
    ("timers.md", "ScheduledExecutor", onbeat.ScheduledExecutor),
    ("timers.md", "ScheduledExecutor.using", onbeat.ScheduledExecutor.using),
    ("testing.md", "Harness", Harness),
]


@pytest.mark.slow
def test_the_pages_are_current():
    committed = {path.name: path.read_text("utf-8") for path in reference.FOLDER.iterdir()}
    fresh = reference.pages()
    stale = [name for name in committed | fresh if committed.get(name) != fresh.get(name)]
    assert stale == [], "run `make reference`"
    assert [name for name, text in fresh.items() if f"{reference.ROOT}/src" in text] == []


@pytest.mark.parametrize(("page", "heading", "source"), SOURCES, ids=[each[1] for each in SOURCES])
def test_every_option_is_described_and_shows_its_default(page, heading, source):
    text = (reference.FOLDER / page).read_text("utf-8")
    section = re.search(rf"^#+ `{heading}`\n(.*?)(?=^##+ |\Z)", text, re.DOTALL | re.MULTILINE)[1]
    arguments = re.search(r"^Arguments:\n\n((?:- .*\n)+)", section, re.MULTILINE)[1]
    names = re.findall(r"^- \*\*`([\w, ]+)`\*\*(?: \(`.*?`\))?: \S", arguments, re.MULTILINE)
    described = set(", ".join(names).split(", "))
    if hasattr(source, "__optional_keys__"):
        assert source.__optional_keys__ - described == set()
        return
    parameters = inspect.signature(source).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    assert defaults.keys() - described == set()
    # As a reader would work it out: from the page alone, with none of onbeat's names.
    signature = re.search(r"```python\n(?:class|def) (.*?)\n```", section, re.DOTALL)[1]
    shown = {}
    exec(f"from __future__ import annotations\ndef {signature}: ...", shown)
    parameters = inspect.signature(shown[signature.partition("(")[0]]).parameters
    assert {name: parameters[name].default for name in defaults} == defaults

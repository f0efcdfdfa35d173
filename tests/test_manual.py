"""The manual against the code."""

import ast
import importlib.metadata
import inspect
import re
from pathlib import Path

import pytest

import onbeat
from onbeat import triggers
from onbeat._core.actions import CommandOptions, HttpOptions
from onbeat._declarations import options as jobs
from onbeat._runner.dataflow.settings import FlowOptions
from onbeat.tasks import Task
from onbeat.testing import Harness

ROOT = Path(__file__).parents[1]
PAGES = [
    *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")),
    *sorted(ROOT.glob("docs/*.md")),
]
UNSTATED = object()


def options_of(*sources):
    """Each with its default, where the signature states one."""
    options = {}
    for source in sources:
        if hasattr(source, "__optional_keys__"):
            options |= dict.fromkeys(source.__optional_keys__, UNSTATED)
            continue
        for name, each in inspect.signature(source).parameters.items():
            if each.default is not each.empty:
                options[name] = UNSTATED if each.default is None else each.default
    return options


def listed(heading):
    text = (ROOT / "docs/reference.md").read_text()
    (section,) = (each for each in text.split("\n## [") if each.lstrip("`").startswith(heading))
    options = {}
    for names, defaults in re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.MULTILINE):
        names, values = re.findall("`(.*?)`", names), re.findall("`(.*?)`", defaults)
        options |= dict(zip(names, [*values, *[None] * len(names)], strict=False))
    return options


@pytest.mark.slow
def test_the_reference_has_every_option_with_its_default():
    from onbeat.web import Console

    kinds = triggers.Cron, triggers.Every, triggers.At, triggers.CalendarEvery, triggers.DailyEvery
    sources = {
        "Scheduler": [onbeat.Scheduler],
        "Jobs and tasks": [jobs.JobOptions, jobs.FlowControlOptions],
        "Triggers": kinds,
        "task.using": [Task.using],
        "Dataflow": [FlowOptions],
        "Command": [CommandOptions],
        "HTTP": [HttpOptions],
        "Locks": [onbeat.Locks],
        "locks.lock": [onbeat.Locks.lock],
        "Admin": [onbeat.Admin],
        "Console": [Console],
        "ScheduledExecutor": [onbeat.ScheduledExecutor, onbeat.ScheduledExecutor.using],
        "Harness": [Harness],
    }
    for heading, each in sources.items():
        actual, manual = options_of(*each), listed(heading)
        assert manual.keys() == actual.keys(), heading
        for name, default in actual.items():
            assert default is UNSTATED or ast.literal_eval(manual[name]) == default, name


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    texts = (re.sub(r"\]\(.*?\)", "", each) for each in headings)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in texts}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, link))
    assert broken == []
    assert [page for page in PAGES[1:] if f"{page.name})" not in PAGES[0].read_text()] == []


def test_every_file_that_the_architecture_names_exists():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/.]*)`", page)
    assert len(paths) > 40
    folders = ROOT / "src/onbeat", ROOT
    assert [path for path in paths if not any((each / path).exists() for each in folders)] == []


def test_the_changelog_starts_with_the_installed_version():
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert newest == onbeat.__version__ == importlib.metadata.version("onbeat")

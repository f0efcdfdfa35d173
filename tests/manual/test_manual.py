"""The manual against the code."""

import importlib.metadata
import re
from functools import cache
from pathlib import Path

import onbeat

ROOT = Path(__file__).parents[2]
HAND_WRITTEN = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [
    *HAND_WRITTEN,
    *(ROOT / name for name in ("CONTRIBUTING.md", "CHANGELOG.md")),
    *sorted(ROOT.glob("docs/reference/*.md")),
]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@cache
def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    texts = (re.sub(r"\]\(.*?\)", "", each) for each in headings)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in texts}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((str(page.relative_to(ROOT)), link))
    assert broken == []


def test_the_readmes_table_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in table] == []


def test_the_hand_written_pages_stay_short():
    assert sum(len(page.read_text().split()) for page in HAND_WRITTEN) <= 36_000


def test_every_file_that_the_architecture_names_exists():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/.]*)`", page)
    assert len(paths) > 40
    folders = ROOT / "src/onbeat", ROOT
    assert [path for path in paths if not any((each / path).exists() for each in folders)] == []


def test_the_changelog_starts_with_the_installed_version():
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert newest == onbeat.__version__ == importlib.metadata.version("onbeat")

"""The site that `make docs` builds."""

import subprocess
import sys
import venv
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import pytest

from tests.manual.pages import DOCS

pytestmark = [pytest.mark.slow, pytest.mark.matrix]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.loads = set(), set(), set()
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        self.ids.add(attributes.get("id"))
        if address := attributes.get("href") or attributes.get("src"):
            (self.links if tag == "a" else self.loads).add(urlsplit(address))


def test_the_site_has_every_page_and_its_links_work_with_no_other_host(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    python, site = tmp_path / "venv/bin/python", tmp_path / "site"
    pip = sys.executable, "-m", "pip", "--python", python
    subprocess.run(
        [*pip, "install", "-q", "--no-compile", "-r", DOCS / "requirements.txt"], check=True
    )
    subprocess.run([python, DOCS.parent / "scripts/build_site.py", tmp_path], check=True)

    pages = {path: Page(path) for path in site.rglob("*.html") if path.name != "404.html"}
    manual = {f"docs/{each.relative_to(DOCS).with_suffix('.html')}" for each in DOCS.rglob("*.md")}
    assert (
        manual - {link.path.removeprefix("./") for link in pages[site / "index.html"].links}
        == set()
    )
    search = (site / "search.json").read_text("utf-8")
    assert [name for name in manual if name not in search] == []
    assert {"examples", "deploy"} <= {path.relative_to(site).parts[0] for path in pages}

    broken = []
    for path, page in pages.items():
        assert [each for each in page.loads if each.netloc] == []
        for link in (each for each in page.links | page.loads if not each.scheme):
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            target = target / "index.html" if target.is_dir() else target
            anchor = unquote(link.fragment)
            if not target.exists() or (anchor and anchor not in pages[target].ids):
                broken.append((str(path.relative_to(site)), link.geturl()))
    assert broken == []

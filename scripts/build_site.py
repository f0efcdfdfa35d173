"""Builds the manual as a site, with Zensical, in the folder that is named. `make docs` runs it.

The pages are written to be read in the repository, so they link to source files and folders. This
copies the README and all that its links lead to, and makes a page of each such file or folder. The
navigation is the README's table of pages.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
IMAGES = (".png", ".svg")
# What is listed of a folder, which may also hold what its program wrote.
SOURCES = (".py", ".html", ".ini", ".json", ".md", ".service", ".toml", ".yaml", ".yml")
# Code comes first, so that nothing in it is taken for a link.
CODE_OR_LINK = re.compile(r"^```.*?^```|`[^`\n]*`|\]\((?!\w+:)([^)#\s]+)", re.DOTALL | re.MULTILINE)

SETTINGS = """
[project]
site_name = "onbeat"
docs_dir = "source"
site_dir = "site"
use_directory_urls = false
nav = {nav}

[project.theme]
# Or each page would fetch its fonts from another host.
font = false
features = ["content.code.copy", "navigation.footer", "navigation.sections", "search.highlight"]
palette = [
  {{ media = "(prefers-color-scheme: light)", scheme = "default" }},
  {{ media = "(prefers-color-scheme: dark)", scheme = "slate" }},
]

[project.markdown_extensions]
pymdownx.highlight = {{}}
pymdownx.superfences = {{}}
toc.permalink = true
# The anchors that GitHub gives, so that one link serves both.
toc.slugify = {{ object = "pymdownx.slugs.slugify", kwds = {{ case = "lower" }} }}
"""


def navigation() -> str:
    """The rows of the README's last table, as TOML."""
    sections = ['{ "Overview" = "README.md" }']
    manual = README.read_text(encoding="utf-8").partition("\n## Manual\n")[2]
    for part, cell in re.findall(r"^\| (.+?) \| (\[.+) \|$", manual, re.MULTILINE):
        links = re.findall(r"\[(.+?)\]\((.+?)\)", cell)
        pages = ", ".join(f"{{ {json.dumps(title)} = {json.dumps(to)} }}" for title, to in links)
        sections.append(f"{{ {json.dumps(part)} = [{pages}] }}")
    return f"[{', '.join(sections)}]"


def page_for(path: Path) -> Path:
    """Where the page that shows a file or a folder would be in the repository."""
    if path.is_dir():
        return path / "README.md"
    return path if path.suffix in (".md", *IMAGES) else path.with_name(f"{path.name}.md")


def markdown_for(path: Path) -> str:
    if page_for(path).exists():
        return page_for(path).read_text(encoding="utf-8")
    title = f"# `{path.relative_to(ROOT)}`\n\n"
    if path.is_dir():
        files = sorted(each.relative_to(path) for each in path.rglob("*") if each.suffix in SOURCES)
        return title + "".join(f"- [`{each}`]({each})\n" for each in files)
    return f"{title}```{path.suffix[1:]}\n{path.read_text(encoding='utf-8')}```\n"


def copy_with_links(path: Path, source: Path) -> None:
    """Put the page for `path` in `source`, and then the pages that it links to."""
    page = page_for(path)
    copy = source / page.relative_to(ROOT)
    if copy.exists():
        return
    copy.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in IMAGES:
        shutil.copy(path, copy)
        return
    targets = []

    def to_page(match: re.Match[str]) -> str:
        # Zensical reports a link that leads nowhere.
        if not match[1] or not (target := (page.parent / match[1]).resolve()).exists():
            return match[0]
        targets.append(target)
        return f"]({os.path.relpath(page_for(target), page.parent)}"

    copy.write_text(CODE_OR_LINK.sub(to_page, markdown_for(path)), encoding="utf-8")
    for target in targets:
        copy_with_links(target, source)


def build(folder: Path) -> int:
    shutil.rmtree(folder / "source", ignore_errors=True)
    copy_with_links(README, folder / "source")
    (folder / "zensical.toml").write_text(SETTINGS.format(nav=navigation()), encoding="utf-8")
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    if status := subprocess.call(command, cwd=folder):
        return status
    print(f"To read it: python3 -m http.server --bind 127.0.0.1 --directory {folder / 'site'}")
    return 0


if __name__ == "__main__":
    sys.exit(build(Path(sys.argv[1])))

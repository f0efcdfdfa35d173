"""The code in the manual's pages, for the tests that run it."""

import re
import sys
from contextvars import Context
from pathlib import Path
from types import ModuleType

DOCS = Path(__file__).parents[2] / "docs"


def blocks_of(page, language="python"):
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_page(page, monkeypatch, **given):
    """Run the page's Python blocks as one module, which begins with the `given` names."""
    module = ModuleType("guide")
    monkeypatch.setitem(sys.modules, "guide", module)
    vars(module).update(given)
    Context().run(exec, compile("\n".join(blocks_of(page)), page, "exec"), vars(module))
    return module

"""The tests in the guide to testing pass. tests/testing/test_packaging.py runs them as a file."""

import inspect
import re

import pytest

from tests.manual.pages import blocks_of, run_page

NAMES = re.findall(r"^def (test_\w+)", "\n".join(blocks_of("testing.md")), re.MULTILINE)


@pytest.mark.parametrize("name", NAMES)
def test_each_example_passes(name, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = getattr(run_page("testing.md", monkeypatch), name)
    example(*map(request.getfixturevalue, inspect.signature(example).parameters))
    assert not (tmp_path / "shop.db").exists()

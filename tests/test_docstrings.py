"""What an editor shows of onbeat: every public name is described, and the examples work."""

import ast
import doctest
import inspect
from importlib import import_module
from pathlib import Path

import pytest

import onbeat

SOURCE = Path(onbeat.__file__).parent
FILES = sorted(SOURCE.rglob("*.py"))
PUBLIC_MODULES = [
    "onbeat",
    *("onbeat.admin", "onbeat.events", "onbeat.locks", "onbeat.metrics", "onbeat.tasks"),
    *("onbeat.testing", "onbeat.timers", "onbeat.triggers", "onbeat.web"),
    *("onbeat.integrations.gunicorn", "onbeat.integrations.sentry"),
]


def module_name(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


def public_members(kind):
    """Those that onbeat defines. A contract's tests are described by their names."""
    for name in dir(kind):
        owner = next((each for each in kind.__mro__ if name in vars(each)), object)
        if owner.__module__.startswith("onbeat") and not name.startswith(("_", "test_")):
            member = vars(owner)[name]
            if callable(member) or isinstance(member, property | classmethod):
                yield name, getattr(kind, name)


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_every_public_name_has_a_docstring(name):
    module, missing = import_module(name), []
    for export in module.__all__:
        value = getattr(module, export)
        if inspect.isclass(value):
            missing += [] if vars(value).get("__doc__") else [export]
            members = public_members(value)
            missing += [f"{export}.{each}" for each, found in members if not inspect.getdoc(found)]
        elif inspect.isfunction(value) and not value.__doc__:
            missing.append(export)
    assert missing == []


def test_every_module_has_a_docstring():
    trees = {module_name(path): ast.parse(path.read_text("utf-8")) for path in FILES}
    assert [name for name, tree in trees.items() if not ast.get_docstring(tree)] == []


@pytest.mark.parametrize(
    "name", [module_name(path) for path in FILES if ">>> " in path.read_text("utf-8")]
)
def test_the_examples_give_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # An example imports what it uses, as its reader would have to.
    results = doctest.testmod(import_module(name), globs={}, optionflags=doctest.ELLIPSIS)
    assert results.attempted > 0
    assert results.failed == 0

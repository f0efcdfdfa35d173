"""The `onbeat_harness` fixture. pytest loads this module through the package's entry point.

`pytest -p no:onbeat` turns it off.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from onbeat._app.scheduler import Scheduler
from onbeat.testing.harness import Harness

_HARNESSES = pytest.StashKey[list[Harness]]()


@pytest.fixture
def onbeat_harness(request: pytest.FixtureRequest) -> Iterator[Callable[..., Harness]]:
    """A function that takes `Harness`'s arguments, and gives one that lasts until the test ends."""
    harnesses = request.node.stash.setdefault(_HARNESSES, [])
    with ExitStack() as stack:

        def enter(app: Scheduler, **options: Any) -> Harness:
            harnesses.append(harness := stack.enter_context(Harness(app, **options)))
            return harness

        yield enter
    harnesses.clear()


# The older style of wrapper, because this is loaded into whichever pytest the application has.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """Add the handlers' errors to a failed test's report, as a fixture never sees its exception."""
    report = (yield).get_result()
    if not report.failed:
        return
    for harness in item.stash.get(_HARNESSES, []):
        if errors := harness._error_report():
            report.sections.append(("Errors in onbeat handlers", errors))

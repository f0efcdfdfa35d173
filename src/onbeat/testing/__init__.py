"""For testing applications, and stores that are written outside onbeat."""

from onbeat.testing.fake_runs import fake_run
from onbeat.testing.harness import Harness, HarnessNode

__all__ = ["Harness", "HarnessNode", "fake_run"]

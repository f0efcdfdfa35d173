"""Real engine nodes under a fake clock: the mechanism behind `Harness`."""

"""Measurements on real servers. Run nothing else on the machine meanwhile."""

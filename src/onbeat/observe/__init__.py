"""Telling other systems how the cluster does: metrics and alerts."""

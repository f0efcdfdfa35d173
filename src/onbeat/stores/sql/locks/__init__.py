"""Locks in ShedLock's table, on any SQL database."""

"""The `Scheduler`, which joins an application's declarations, store, locks and node.

scheduler.py builds, starts and stops it, settings.py checks its options, and decorators.py has its
ways to declare jobs and tasks. jobs.py offers those without a scheduler.
application.py tells which application a scheduler belongs to.

This package may import `admin`, `_jobfiles`, `_alerts` and the layers below them, but no front end.
"""

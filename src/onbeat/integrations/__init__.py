"""onbeat with other software: Django's app, and hooks for Alembic, gunicorn and Sentry.

These are front ends, so they may import any other layer, and no lower layer imports them.
"""

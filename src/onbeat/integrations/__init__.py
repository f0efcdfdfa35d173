"""onbeat with other software: Django's app, a hook for gunicorn, and Sentry's integration.

These are front ends, so they may import any other layer, and no lower layer imports them.
"""

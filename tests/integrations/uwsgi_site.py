"""The Flask application, with the manual's lines for uWSGI."""

import uwsgi
from flask_site import app, site  # noqa: F401

uwsgi.post_fork_hook, uwsgi.atexit = app.start, app.stop
if "lazy-apps" in uwsgi.opt:
    app.start()
# So that a master that loads the application has connections when it forks.
app.admin.nodes()

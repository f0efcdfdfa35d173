"""A node whose jobs are commands, which run in the test's folder."""

import ctypes
import json
import sys

from tests.processes.application import build, serve

PR_SET_CHILD_SUBREAPER = 36

if __name__ == "__main__":
    # Orphans fall to it, as they do to a container's first process.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    settings = json.loads(sys.argv[1])
    app = build(settings | {"jobs": {}})
    variables = {"NODE": settings["scheduler"]["node_name"]}
    for name, options in settings["jobs"].items():
        app.command(name, cwd=settings["folder"], env=variables, **options)
    serve(app, settings)

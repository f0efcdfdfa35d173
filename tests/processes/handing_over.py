"""An application that uses its store, forks a child to be the node, and lets go of the store."""

import json
import os
import sys

from tests.processes.application import build


def main(settings):
    app = build(settings)
    app.admin.migrate()
    parent_is_gone, parent_is_here = os.pipe()
    if not (pid := os.fork()):
        os.close(parent_is_here)
        with app:
            os.read(parent_is_gone, 1)
        return
    sys.stdin.readline()
    app.admin.close()
    print("the parent has closed its connections", flush=True)
    sys.stdin.readline()
    os.close(parent_is_here)
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

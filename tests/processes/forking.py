"""An application that forks while its node is busy, as a pre-forking web server does."""

import faulthandler
import json
import os
import sys
import threading

from tests.processes.application import build

CHILDREN = 10


def child(app):
    faulthandler.dump_traceback_later(20, exit=True)
    assert threading.active_count() == 1
    app.stop()  # There is no node here, so the parent's must not leave.
    assert [node.pid for node in app.admin.nodes()] == [os.getppid()]
    app.admin.close()
    # Unlike os._exit, this runs the exit hooks and finalisers that it has inherited.
    sys.exit()


def main(settings):
    app = build(settings)
    app.start()
    statuses = []
    for _ in range(CHILDREN):
        if not (pid := os.fork()):
            child(app)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    # One write: unbuffered, print makes several, and a reader or a log line can come between them.
    os.write(1, f"the children exited with {set(statuses)}\n".encode())
    sys.stdin.readline()
    app.stop()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

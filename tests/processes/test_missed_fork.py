"""A fork from C, as uWSGI makes, which runs none of Python's hooks."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import ctypes, os, sys, threading, traceback
from onbeat import Scheduler

app = Scheduler(sys.argv[1], namespace=sys.argv[2])
send = app.task(name="send")(lambda number: None)
send.enqueue(0)
# No interpreter survives such a fork while another thread waits for the GIL, as this one will once.
for thread in threading.enumerate():
    if thread.name == "onbeat-deadlines":
        thread.join()
child = ctypes.PyDLL(None).fork()
try:
    for number in range(50):
        assert app.admin.run(send.enqueue(number).id).job == "send"
except BaseException:
    traceback.print_exc()
    os._exit(1)
if not child:
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
print(len(app.admin.runs(limit=200)))
"""


def test_parent_and_child_do_not_share_connections(store_url, namespace):
    command = [sys.executable, "-c", PROGRAM, store_url, namespace]
    assert subprocess.check_output(command, text=True, timeout=120) == "101\n"

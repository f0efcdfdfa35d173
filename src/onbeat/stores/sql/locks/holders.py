"""The `locked_by` of one acquisition: `onbeat:host:pid:random`."""

import os
import secrets
import socket

# No host name, which is what Java writes, has a colon.
MARK = "onbeat:"
# Room for all but the host.
SHORTEST_HOLDER = 32


def new_holder(room: int | None) -> str:
    ending = f":{os.getpid()}:{secrets.token_hex(8)}"
    host = socket.gethostname().encode("ascii", "replace").decode()
    return MARK + host[: max((room or 255) - len(MARK) - len(ending), 0)] + ending

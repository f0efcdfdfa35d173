"""Talking to the console that a command under test serves."""

import re

from tests.support.waiting import wait_for
from tests.web.support import Client

TOKEN = "the-operators-long-token"


def client_of(process, token=TOKEN):
    """Waits until it listens."""
    found = wait_for(lambda: re.search(r"console is at (http://[\d.:]+)", process.err()), "a URL")
    return Client(found[1], token)

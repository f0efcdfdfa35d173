"""Talking to the console that a command under test serves."""

import re

import httpx

from tests.support.waiting import wait_for

TOKEN = "the-operators-long-token"


def client_of(process, token=TOKEN):
    """Waits until it listens."""
    found = wait_for(lambda: re.search(r"console is at (http://[\d.:]+)", process.err()), "a URL")
    return client_for(found[1], token)


def client_for(url, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=30, verify=False)


def items(client, path, **query):
    return client.get(f"/api/v1/{path}", params=query).raise_for_status().json()["items"]

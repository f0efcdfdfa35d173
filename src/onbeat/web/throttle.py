"""A limit on how fast a client may try tokens."""

import ipaddress
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from onbeat.web.refusals import Refusal
from onbeat.web.tokens import Role, Tokens, digest, log

MOST_FAILURES = 10
PERIOD = 60
MOST_CLIENTS = 1024

# Those who find the table full share an allowance. Making room would renew that of a guesser.
_THE_REST = "other clients"


@dataclass
class _Failures:
    until: float
    guesses: list[bytes] = field(default_factory=list)


class Throttle:
    def __init__(self, tokens: Tokens, clock: Callable[[], float] = time.monotonic) -> None:
        self._tokens = tokens
        self._clock = clock
        # In order of `until`.
        self._failures: dict[str, _Failures] = {}
        self._lock = threading.Lock()

    def role_of(self, offered: bytes, address: str, *, count_repeats: bool) -> Role | None:
        """A client that has failed too often is refused even the right token, or it could tell.

        Success forgives nothing, or a viewer could go on guessing at the operator's token.
        """
        with self._lock:
            now = self._clock()
            self._forget(now)
            client = _network(address)
            if client not in self._failures and len(self._failures) >= MOST_CLIENTS:
                client = _THE_REST
            failures = self._failures.get(client) or _Failures(now + PERIOD)
            if len(failures.guesses) >= MOST_FAILURES:
                wait = math.ceil(failures.until - now)
                message = f"too many wrong tokens came from your address; try again in {wait} s"
                raise Refusal(429, message, {"Retry-After": str(wait)})
            if role := self._tokens.role_of(offered):
                return role
            if count_repeats or digest(offered) not in failures.guesses:
                failures.guesses.append(digest(offered))
            self._failures[client] = failures
            if len(failures.guesses) == MOST_FAILURES:
                log.warning("the console got %d wrong tokens from %a", MOST_FAILURES, client)
            return None

    def _forget(self, now: float) -> None:
        while self._failures and self._failures[oldest := next(iter(self._failures))].until <= now:
            del self._failures[oldest]


def _network(address: str) -> str:
    """One IPv6 host may choose among all the addresses of its /64."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return "an unknown address"
    if isinstance(parsed, ipaddress.IPv4Address):
        return str(parsed)
    return str(parsed.ipv4_mapped or ipaddress.IPv6Network((int(parsed), 64), strict=False))

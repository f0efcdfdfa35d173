"""A small second process that reaches the store while this one's threads fight over the GIL.

A thread waits for the GIL after each read and write, and Python gives no thread priority. Beside
sixteen others in long C calls, one such wait takes seconds, and one store call has a dozen.

`program` is the sidecar itself, which runs as a script. In the process that it serves, its *owner*,
`link` starts it and hands it leases, and `route` has it make a store's calls. Each of these imports
only the one before it.

This package may import `_core`, `_policy` and the modules at the top of `stores`.

The sidecar renews leases only while its owner's ticks are late and the kernel shows a thread
running. In ordinary times it has no driver or connection, so its death costs nothing. A lock starts
it at once if `at_most` is under the default, and otherwise at its first renewal. On Linux it is
replaced if its owner changes its user, so that it keeps no dropped privilege.

A starved process has the sidecar make its store calls. A transaction of its own would hold SQLite's
write lock, or its node's row on MySQL, through all those waits. A starved node does not count as
stalled, and reaps no other node.
"""

from onbeat.stores.sidecar.link import Renewal, gil_wait, measure_gil_wait, reap_sidecars
from onbeat.stores.sidecar.route import Route, add_route, relayed, route_of, unrelayed

__all__ = [
    "Renewal",
    "Route",
    "add_route",
    "gil_wait",
    "measure_gil_wait",
    "reap_sidecars",
    "relayed",
    "route_of",
    "unrelayed",
]

"""Real engine nodes under a fake clock: the private mechanism behind `Harness`.

`timeline` is the fake time, with the threads, event loop and clock that follow it. `node` gives one
node's services their turns, and `driver` moves a cluster of them from each event to the next.
`patching` points an application at all this, with help from `sql_transactions`.

`borrowed_loop` puts coroutines on the test's own event loop, and `lifespans` opens the nodes'
resources. `sql_store` stands in for the memory store, and `transaction_turns` orders its writers.

This package may import any layer below the front ends.
"""

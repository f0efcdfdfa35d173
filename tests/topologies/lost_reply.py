from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from onbeat import StoreError
from onbeat.testing.store_contract.rig import Rig
from tests.support.waiting import wait_for


def assert_not_sent_again(url, proxy, primary):
    """`url` must lead to the Redis `primary` by way of `proxy`."""
    with closing(Rig(url)) as rig, ThreadPoolExecutor(1) as thread:

        def enqueued():
            return int(primary.ask("HGET", f"onbeat:{{{rig.namespace}}}:meta", "enqueued"))

        rig.enqueue("task", None)
        proxy.drop_replies()
        second = thread.submit(rig.enqueue, "task", None)
        wait_for(lambda: enqueued() > 1, "the write to arrive")
        proxy.cut()
        proxy.restore()

        with pytest.raises(StoreError):
            second.result()
        assert enqueued() == 2

"""`zookeeper://`: locks in ShedLock's nodes."""

from onbeat.stores.lock_protocol import LockOptions, LockProvider
from onbeat.stores.urls import StoreUrl
from onbeat.stores.zookeeper.connection import Connection
from onbeat.stores.zookeeper.locks import ZookeeperLocks


def open_locks(url: StoreUrl, options: LockOptions) -> LockProvider:
    return ZookeeperLocks(Connection(url, options.deadline), options)

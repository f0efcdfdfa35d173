"""`zookeeper://`: a store in a replicated log, and locks in ShedLock's nodes."""

from onbeat.stores.lock_protocol import LockOptions, LockProvider
from onbeat.stores.protocols import Store, StoreOptions
from onbeat.stores.urls import StoreUrl
from onbeat.stores.zookeeper.connection import Connection
from onbeat.stores.zookeeper.locks import ZookeeperLocks
from onbeat.stores.zookeeper.store import ZookeeperStore


def open_store(url: StoreUrl, options: StoreOptions) -> Store:
    return ZookeeperStore(url, options)


def open_locks(url: StoreUrl, options: LockOptions) -> LockProvider:
    return ZookeeperLocks(Connection(url, options.deadline), options)

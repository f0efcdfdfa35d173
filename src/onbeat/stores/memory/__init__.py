"""`memory://`: the store in plain Python, and the reference for what the others must do."""

from weakref import WeakValueDictionary

from onbeat.stores.memory.data import Data
from onbeat.stores.memory.locks import open_locks
from onbeat.stores.memory.store import MemoryStore
from onbeat.stores.protocols import Store, StoreOptions
from onbeat.stores.urls import StoreUrl

__all__ = ["open_locks", "open_store"]

_named: WeakValueDictionary[tuple[str, str], Data] = WeakValueDictionary()


def open_store(url: StoreUrl, options: StoreOptions) -> Store:
    """`memory://` is private to its owner; `memory://name` is shared within the process."""
    if not url.addresses:
        return MemoryStore(Data(), options)
    return MemoryStore(_named.setdefault((str(url), options.namespace), Data()), options)

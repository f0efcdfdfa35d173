"""Named leases that share their table and keys with Java ShedLock."""

from onbeat.locks.client import Locks
from onbeat.locks.holdings import assert_locked, current_lease
from onbeat.locks.lease import Lease
from onbeat.locks.lock import Lock
from onbeat.stores.lock_protocol import LockRecord

__all__ = ["Lease", "Lock", "LockRecord", "Locks", "assert_locked", "current_lease"]

"""How `Admin`'s functions reach a cluster: their shared context, its audit log, and paging."""

import getpass
import os
import socket
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from random import SystemRandom
from typing import Self, TypeVar

import msgspec
from msgspec import Struct

from onbeat._core.definitions import AuditStamp, encode
from onbeat._core.errors import ConfigError, NotFound, short_repr
from onbeat._core.operations import RunPosition
from onbeat._core.records import CHANGES_BUCKET, Job, KvEntry, Run, RunState, change_key
from onbeat._core.runtime import IS_POSIX, cached_property
from onbeat._core.time import DAY
from onbeat._core.validation import checked_count, checked_name
from onbeat._policy.cluster import ClusterView
from onbeat._policy.deploys import stored_definition_of
from onbeat._policy.keys import own_key
from onbeat._shared.stats import StoredStats, read_stats
from onbeat.admin.directory import Directory, JobIndex, Survey
from onbeat.locks import Locks
from onbeat.stores import NamespaceHandle
from onbeat.stores.protocols import Store
from onbeat.triggers.base import LATEST

T = TypeVar("T")

# How many records a long read asks the store for at a time.
BATCH = 200
# The most items that a caller may ask for in one page.
LARGEST_PAGE = 1000
# Counting stops here, so that a page costs the same however many records there are.
COUNT_CAP = 10_000

_CHANGES_KEPT = 366 * DAY
# How many expired changes are deleted along with each new one.
_CHANGES_PRUNED = 10

random = SystemRandom()


class StoredChange(Struct, frozen=True):
    """One entry of the audit log. This is a stored format."""

    at: int
    by: str
    action: str
    target: str
    detail: str | None = None
    # The key of the run that it was done to.
    key: str | None = None


class AdminContext:
    """What the functions behind one `Admin` share: its store, locks, directory and operator.

    `borrow_locks` returns locks that belong to somebody else. Without it, the context opens the
    store's own locks at their first use, and closes them in `close`.
    """

    def __init__(
        self,
        handle: NamespaceHandle,
        borrow_locks: Callable[[], Locks] | None = None,
        operator: str | None = None,
    ) -> None:
        self.handle = handle
        self._borrow_locks = borrow_locks
        self._operator = operator

    @property
    def store(self) -> Store:
        """The store. Reading from one that does not exist yet does not create it."""
        return self.handle.use_without_creating()

    @property
    def locks(self) -> Locks:
        return self._borrow_locks() if self._borrow_locks else self.own_locks

    @cached_property
    def own_locks(self) -> Locks:
        """The locks that this context must close. Assign to it to use those of another store."""
        return Locks(self.handle.target)

    @cached_property
    def directory(self) -> Directory:
        return Directory()

    def with_handle(self, handle: NamespaceHandle) -> Self:
        """A context for another namespace, with the same locks and operator."""
        return type(self)(handle, lambda: self.locks, self._operator)

    def with_operator(self, operator: str) -> Self:
        """A context for another operator, which shares everything else with this one."""
        context = type(self)(self.handle, lambda: self.locks, operator)
        context.directory = self.directory
        return context

    def close(self) -> None:
        self.handle.close()
        if "own_locks" in vars(self):
            self.own_locks.close()

    # Reading the whole cluster

    def now(self) -> int:
        """The store's clock, in milliseconds."""
        return self.store.members().now

    def cluster_view(self) -> ClusterView:
        return self.directory.cluster_view(self.store)

    def job_index(self) -> JobIndex:
        return self.directory.index(self.store)

    def survey(self) -> Survey:
        """Read all nodes and all jobs, as the doctor, the alerts and the metrics need them."""
        # The nodes first: by their clock, which is the older, no job looks later than it is.
        cluster_view = self.cluster_view()
        return Survey(cluster_view, self.directory.survey(self.store, cluster_view))

    def stats(self) -> StoredStats:
        return read_stats(self.store)

    # Finding jobs and runs

    def get_job(self, name: str) -> Job:
        """Read a job, or raise `NotFound`. An old name leads to the job that has taken it over."""
        job = self.get_job_or_alias(name)
        stored = stored_definition_of(job)
        if stored and stored.alias_of:
            return self.get_job_or_alias(stored.alias_of)
        return job

    def get_job_or_alias(self, name: str) -> Job:
        """Read the record of exactly this name, or raise `NotFound`."""
        for job in self.store.schedules(checked_name(name, "job"), "", 1):
            if not job.key:
                return job
        near = get_close_matches(name, [entry.name for entry in self.job_index().entries], n=1)
        remedy = f"did you mean {near[0]!r}?" if near else "`onbeat jobs` lists them"
        raise NotFound(f"there is no job {short_repr(name)}; {remedy}")

    def get_run(self, run_id: str) -> Run:
        """Read a run, or raise `NotFound`."""
        if not (run := self.store.run(checked_name(run_id, "run_id"))):
            raise NotFound(f"there is no run {short_repr(run_id)}; `onbeat runs` lists them")
        return run

    def run_batches(
        self,
        job: str | None,
        state: RunState | None,
        limit: float,
        before: RunPosition | None = None,
    ) -> Iterator[list[Run]]:
        """Read up to `limit` runs, the latest first, a batch at a time. `limit` may be infinite."""
        while limit > 0:
            size = int(min(limit, BATCH))
            batch = self.store.runs(job, state, before, size)
            if batch:
                yield batch
            if len(batch) < size:
                return
            before = batch[-1].due, batch[-1].id
            limit -= size

    # The audit log

    def audit_stamp(self) -> AuditStamp:
        """Who is making a change, and the present time by the store's clock."""
        return AuditStamp(self._operator or _user_at_host(), self.now())

    def log_change(
        self,
        audit: AuditStamp,
        action: str,
        target: str,
        detail: str | None = None,
        run_key: str | None = None,
    ) -> None:
        """Add a change to the audit log, and delete a few that are over a year old."""
        # Keys sort newest first. A counter that falls keeps them so within one millisecond.
        prefix = change_key(audit.at)
        latest = self.store.kv_entries(CHANGES_BUCKET, prefix, BATCH)
        countdown = BATCH - sum(entry.key.startswith(prefix) for entry in latest)
        key = change_key(audit.at, f"{countdown:03}{random.getrandbits(32):08x}")
        change = StoredChange(audit.at, audit.by, action, target, detail, run_key)

        first_expired = change_key(audit.at - _CHANGES_KEPT)
        expired = self.store.kv_entries(CHANGES_BUCKET, first_expired, _CHANGES_PRUNED)
        deletions = [KvEntry(CHANGES_BUCKET, entry.key, None) for entry in expired]
        self.store.write_kv([KvEntry(CHANGES_BUCKET, key, encode(change)), *deletions])

    def log_change_now(self, action: str, target: str, detail: str | None = None) -> None:
        """Add a change to the audit log, with the present time."""
        self.log_change(self.audit_stamp(), action, target, detail)

    def log_run_change(self, action: str, run: Run) -> None:
        """Add to the audit log what was done to one run."""
        self.log_change(self.audit_stamp(), action, run.job, run.id, own_key(run))


def _user_at_host() -> str:
    user = f"uid {os.getuid()}" if IS_POSIX else "unknown"
    with suppress(KeyError, OSError, ImportError):  # A container's user may have no name.
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    return f"{user}@{socket.gethostname()}".encode(errors="backslashreplace").decode()


# Paging. A page's token holds the position of its last item, so a later page costs no more than
# the first.


def checked_limit(limit: int) -> int:
    """Return the size of a page, or raise `ConfigError` if it is out of range."""
    return checked_count(limit, "limit", most=LARGEST_PAGE)


def cut_page(
    found: list[T], limit: int, position_of: Callable[[T], RunPosition]
) -> tuple[list[T], str | None]:
    """Return the first `limit` items, and the token for the next page if any were left over."""
    if len(found) <= limit:
        return found, None
    return found[:limit], page_token(position_of(found[limit - 1]))


def page_token(position: RunPosition) -> str:
    """Return the token for the page that follows this position."""
    return urlsafe_b64encode(msgspec.json.encode(position)).decode().rstrip("=")


def read_page_token(token: str | None) -> RunPosition | None:
    """Return where the page with this token ended, or raise `ConfigError` if it is no token."""
    if token is None:
        return None
    with suppress(ValueError, msgspec.DecodeError):
        number, text = msgspec.json.decode(urlsafe_b64decode(f"{token}=="), type=tuple[int, str])
        if 0 <= number <= LATEST and len(text) <= 255 and text.isprintable():
            return number, text
    raise ConfigError(
        f"after={short_repr(token)} is not the `next` of a page; leave it out to begin"
    )

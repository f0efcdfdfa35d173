"""`app.admin` in Django, whose changes wait for the commit of an `atomic()` block.

Inside a block, a change is checked and answered at once, and made if the block commits. There are
two ways to do that. A method that returns a new id runs once, and its writes are deferred. A method
whose writes depend on what it reads runs twice: as a dry run for its answer, and in earnest after
the commit.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import wraps
from itertools import tee
from typing import Any, Self, cast

from onbeat._core.limits import LimitEntry
from onbeat._core.operations import CatalogUpdate, FireResult
from onbeat._core.records import LIVE_STATES, KvEntry, Run
from onbeat._shared.batches import RECORDS_BUCKET
from onbeat.admin import Admin
from onbeat.admin.access import AdminContext
from onbeat.integrations.django.blocks import OpenBlocks
from onbeat.stores.protocols import Store
from onbeat.stores.transactional import DeferredStore, DeferredWrite


class _DeferredWrites(DeferredStore):
    """Stands in for the store inside a block, and keeps its writes until the commit."""

    def fire(self, *_: object) -> FireResult:
        """Refuse a firing, which would be stale by the commit. `run_now` then asks the planner."""
        return FireResult([], [])


class _DryRunStore(DeferredStore):
    """Answers as the store would, and never writes."""

    def defer(self, *_: object, **__: object) -> None:
        pass

    def update_catalog(self, update: CatalogUpdate) -> bool:
        return True

    def kv_entries(self, bucket: str, first: str, limit: int) -> list[KvEntry]:
        """Find only batches, or a loop that deletes entries until none are left would not end."""
        return self.underlying.kv_entries(bucket, first, limit) if bucket == RECORDS_BUCKET else []

    def retry(self, runs: Sequence[Run], reservations: Sequence[LimitEntry] = ()) -> list[str]:
        """Return the runs that would be pending again. A key can have only one pending run."""
        keys = [(entry.bucket, entry.key) for entry in reservations]
        taken = {(each.bucket, each.key) for each in (self.limit_entries(keys) if keys else ())}
        refused = {entry.text for entry in reservations if (entry.bucket, entry.key) in taken}
        free = (run for run in runs if run.key is None or not self.pending_id(run.job, run.key))
        free = (run for run in free if run.id not in refused)
        return list({(run.job, run.key or run.id): run.id for run in free}.values())

    def delete_history(self, run_ids: Sequence[str]) -> int:
        return sum(run.state not in LIVE_STATES for run in filter(None, map(self.run, run_ids)))


class _DjangoContext(AdminContext):
    """A context whose store depends on whether the caller is inside an `atomic()` block."""

    # Set for the dry run and for the run after the commit, which each use one store throughout.
    fixed_store: Store | None = None

    @property
    def store(self) -> Store:
        if self.fixed_store:
            return self.fixed_store
        store = super().store
        if blocks := OpenBlocks():
            return cast(Store, _DeferredWrites(store, blocks))
        return store

    def with_store(self, store: Store) -> Self:
        context = copy(self)
        context.fixed_store = store
        return context


def _after_commit(method: Callable[..., Any]) -> Any:
    """Wrap a method of `Admin` so that, in a block, it runs dry now and again after the commit."""

    @wraps(method)
    def change(admin: "DjangoAdmin", /, *args: Any, **options: Any) -> Any:
        context = admin._context
        if context.fixed_store or not (blocks := OpenBlocks()):
            return method(admin, *args, **options)

        def call(store: Store, args: list[Any], values: list[Any]) -> Any:
            keywords = dict(zip(options, values, strict=True))
            return method(admin._with_context(context.with_store(store)), *args, **keywords)

        store = context.handle.use()
        args_now, args_later = _two_copies(args)
        values_now, values_later = _two_copies(options.values())
        answer = call(cast(Store, _DryRunStore(store, blocks)), args_now, values_now)
        blocks.add(DeferredWrite(lambda: call(store, args_later, values_later), {}))
        return answer

    return change


def _two_copies(values: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """Return the arguments for two calls. An iterator is split, as it can be read only once."""
    pairs = [tee(each) if isinstance(each, Iterator) else (each, each) for each in values]
    return [first for first, _ in pairs], [second for _, second in pairs]


class DjangoAdmin(Admin):
    """An `Admin` whose changes, inside an `atomic()` block, are made only if the block commits."""

    _context_class = _DjangoContext
    _context: _DjangoContext

    # These run twice. The other changes, such as `run_now` and `enqueue`, have deferred writes.
    pause = _after_commit(Admin.pause)
    resume = _after_commit(Admin.resume)
    override = _after_commit(Admin.override)
    clear_override = _after_commit(Admin.clear_override)
    drain = _after_commit(Admin.drain)
    undrain = _after_commit(Admin.undrain)
    reset_cursor = _after_commit(Admin.reset_cursor)
    delete = _after_commit(Admin.delete)
    disable_shard = _after_commit(Admin.disable_shard)
    enable_shard = _after_commit(Admin.enable_shard)
    pause_schedule = _after_commit(Admin.pause_schedule)
    resume_schedule = _after_commit(Admin.resume_schedule)
    unschedule = _after_commit(Admin.unschedule)
    backfill = _after_commit(Admin.backfill)
    clear_requests = _after_commit(Admin.clear_requests)
    cancel = _after_commit(Admin.cancel)
    cancel_batch = _after_commit(Admin.cancel_batch)
    retry = _after_commit(Admin.retry)
    retry_many = _after_commit(Admin.retry_many)
    retry_failed = _after_commit(Admin.retry_failed)
    discard = _after_commit(Admin.discard)
    discard_failed = _after_commit(Admin.discard_failed)
    import_jobs = _after_commit(Admin.import_jobs)
    put_job = _after_commit(Admin.put_job)
    remove_jobs = _after_commit(Admin.remove_jobs)

"""Reads a namespace as a stream of items, while nodes and producers may be changing it.

No snapshot is to be had of every store, so the order of the reads does the work:

1. What gives rise to runs: the catalog, the cursors, the batches and the unique keys.
2. The live runs, the history, and the live runs again. So a run is found even if it finishes
   meanwhile, or an operator's retry takes it out of the history.
3. What runs leave behind: state, steps and results.

Whatever the first step's records will give rise to again after a restore is left out of the later
ones. In a namespace that nobody changes, nothing is left out.
"""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, cast

import msgspec
from msgspec.structs import replace

from onbeat._core import batches
from onbeat._core.batches import RESULTS_BUCKET, VALUES_BUCKET
from onbeat._core.errors import ConfigError
from onbeat._core.operations import Record, batched_by_size, record_size
from onbeat._core.records import (
    JOURNAL_BUCKET,
    LIVE_STATES,
    Job,
    KvEntry,
    Run,
    RunState,
    run_created_at,
)
from onbeat._policy.run_meta import read_meta
from onbeat._policy.schedule_state import RunNow, read_schedule_state
from onbeat._shared.batches import (
    KEYS_BUCKET,
    OPEN_BUCKET,
    RECORDS_BUCKET,
    list_batches,
    read_batch,
    record_key,
    then_key,
)
from onbeat._shared.restores import refuse_if_half_restored
from onbeat._transfer.stream import (
    KINDS,
    PAGE_BYTES,
    PAGE_RECORDS,
    VERSION,
    Decided,
    Declared,
    Header,
    Item,
    LastToken,
    identity,
    scanned,
    scratch,
)
from onbeat.stores.protocols import FORMAT, Reader, read_entry

if TYPE_CHECKING:
    import sqlite3

# Enough to tell a store that is too small, and quick to count.
_MOST_COUNTED = 500_000
_NEVER_DEAD_LETTERS: tuple[RunState, ...] = ("succeeded", "skipped", "cancelled")
_OF_MEMBERS = (RESULTS_BUCKET, VALUES_BUCKET)
_SCHEMA = """
    CREATE TABLE seen (identity PRIMARY KEY, is_live) WITHOUT ROWID;
    CREATE TABLE cursors (job, key, cursor, PRIMARY KEY (job, key)) WITHOUT ROWID;
    CREATE TABLE declared (job PRIMARY KEY, version, read_by, state) WITHOUT ROWID;
    CREATE TABLE requested (id PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE batches (id PRIMARY KEY, total, is_open, has_live) WITHOUT ROWID;
    CREATE TABLE keyed (job, key, state, id, run, UNIQUE (job, key, state));
    CREATE TABLE tallies (key PRIMARY KEY, successes) WITHOUT ROWID;
"""


def is_empty(store: Reader) -> bool:
    """Whether a namespace has nothing that a backup would keep."""
    return not (
        store.members().manifests
        or store.controls()
        or any(not _is_journal(record) for record in scanned(store, *KINDS))
    )


def read_header(store: Reader, namespace: str, url: object) -> Header:
    """Begin a stream, or raise if the namespace is not worth reading."""
    refuse_if_half_restored(store)
    if is_empty(store):
        used = [each for each in store.namespaces() if each != namespace][:10]
        others = f", such as {', '.join(map(repr, used))}" if used else ""
        raise ConfigError(
            f"the namespace {namespace!r} of {url} is empty; check the URL, or name another "
            f"namespace{others}"
        )
    began, pending = store.members().now, store.count(None, "pending", _MOST_COUNTED)
    finished = sum(store.count(None, state, _MOST_COUNTED) for state in _NEVER_DEAD_LETTERS)
    return Header(VERSION, FORMAT, namespace, began, pending, finished)


def read_items(store: Reader) -> Iterator[Item]:
    """Yield all that a namespace holds, each thing once."""
    catalog = store.catalog()
    yield from (
        Declared(id_, dict(sorted(jobs.items()))) for id_, jobs in catalog.manifests.items()
    )
    yield Decided(catalog.controls)
    with scratch(_SCHEMA) as notes:
        reading = _Reading(store, notes)
        yield from reading.jobs()
        yield from reading.batches()
        yield from filter(reading.is_first, scanned(store, "limits"))
        yield from reading.runs()
        # After the runs, so that the node of each running one is among them.
        yield from store.members().nodes
        yield from reading.entries()
    yield LastToken(store.last_token())


def _is_journal(record: Record) -> bool:
    return isinstance(record, KvEntry) and record.bucket == JOURNAL_BUCKET


class _Reading:
    """One pass over a namespace. `notes` has what its later steps must know of the earlier ones."""

    def __init__(self, store: Reader, notes: "sqlite3.Connection") -> None:
        self._store = store
        self._execute = notes.execute

    def is_first(self, record: Record) -> bool:
        """Note the record, and say whether this is the first time."""
        is_live = isinstance(record, Run) and record.state in LIVE_STATES
        added = self._execute(
            "INSERT OR IGNORE INTO seen VALUES (?, ?)", (identity(record), is_live)
        )
        return added.rowcount == 1

    # What gives rise to runs

    def jobs(self) -> Iterator[Job]:
        jobs = cast(Iterator[Job], filter(self.is_first, scanned(self._store, "jobs")))
        for page in batched_by_size(jobs, PAGE_RECORDS, PAGE_BYTES, record_size):
            read_by = self._store.members().now
            for job in page:
                self._note_job(job, read_by)
            yield from page

    def _note_job(self, job: Job, read_by: int) -> None:
        self._execute("INSERT INTO cursors VALUES (?, ?, ?)", (job.name, job.key, job.cursor))
        if not job.key:
            row = job.name, job.version, read_by, job.schedule_state
            self._execute("INSERT INTO declared VALUES (?, ?, ?, ?)", row)
            for request in read_schedule_state(job.schedule_state).requests:
                if isinstance(request, RunNow):
                    self._execute("INSERT OR IGNORE INTO requested VALUES (?)", (request.id,))

    def batches(self) -> Iterator[KvEntry]:
        """Yield each batch's record, and with an open one the entries that its end deletes."""
        store, after = self._store, None
        while page := list_batches(store, after, PAGE_RECORDS):
            after = page[-1].id
            for listed in page:
                places = [(OPEN_BUCKET, listed.id), (VALUES_BUCKET, then_key(listed.id))]
                places = [] if listed.state == "ended" else places
                entries = [KvEntry(*place, read_entry(store, *place)) for place in places]
                # Read again after those: if it has not changed, they belong to this very record.
                batch = listed
                while places and (again := read_batch(store, listed.id)) and again != batch:
                    batch = again
                    entries = [KvEntry(*place, read_entry(store, *place)) for place in places]
                is_open = batch.is_incomplete or batch.state == "running"
                row = batch.id, batch.total, is_open
                self._execute("INSERT INTO batches VALUES (?, ?, ?, 0)", row)
                yield from (each for each in (batch.entry, *entries) if self._is_new(each))

    def _is_new(self, entry: KvEntry) -> bool:
        """An entry that was absent is noted too, so that it is not taken from a later moment."""
        return self.is_first(entry) and entry.text is not None

    # Runs

    def runs(self) -> Iterator[Run]:
        began = self._store.members().now
        live_again = cast(Iterator[Run], scanned(self._store, "live"))
        # Newer runs are not wanted: a restored run that had enqueued one would do so again.
        retried = (run for run in live_again if run_created_at(run.id) <= began)
        for run in chain(cast(Iterator[Run], scanned(self._store, "live", "history")), retried):
            if self._admits(run):
                yield from (run,) if run.key is None else self._set_aside(run)
        for (stored,) in self._execute("SELECT run FROM keyed"):
            yield msgspec.json.decode(stored, type=Run)

    def _set_aside(self, run: Run | None) -> Iterator[Run]:
        """Keep a keyed live run until the scans end, because a key can pass to another meanwhile.

        The run that had the key and the state before is read again, and yielded if it has ended.
        """
        while run and run.state in LIVE_STATES:
            place = run.job, run.key, run.state
            query = "SELECT id FROM keyed WHERE job = ? AND key = ? AND state = ?"
            before = self._execute(query, place).fetchone()
            row = *place, run.id, msgspec.json.encode(run)
            self._execute("INSERT OR REPLACE INTO keyed VALUES (?, ?, ?, ?, ?)", row)
            run = self._store.run(before[0]) if before else None
        if run:
            self._execute("UPDATE seen SET is_live = 0 WHERE identity = ?", (identity(run),))
            yield run

    def _admits(self, run: Run) -> bool:
        """Whether the run belongs in the stream, and is not in it yet."""
        if self._will_be_made_again(run) or not self.is_first(run):
            return False
        if run.state in LIVE_STATES and (batch_id := batches.batch_of(run.id)):
            self._execute("UPDATE batches SET has_live = 1 WHERE id = ?", (batch_id,))
        return True

    def _will_be_made_again(self, run: Run) -> bool:
        """Whether the run came about after the reading of the job or the batch that it is of."""
        if batch_id := batches.batch_of(run.id):
            if saved := self._saved_batch(batch_id):
                return batches.index_of(run.id) >= saved[0]
            # A member may outlast the record of its batch.
            return read_batch(self._store, batch_id) is not None
        meta = read_meta(run.meta)
        if meta.batch:
            saved = self._saved_batch(meta.batch)
            return bool(saved[1]) if saved else read_batch(self._store, meta.batch) is not None
        if run.payload is None and self._was_planned_since(run):
            return True
        is_window = meta.request is None and (run.payload is None or meta.key is not None)
        return is_window and self._was_fired_since(run, meta.key or run.key or "")

    def _was_planned_since(self, run: Run) -> bool:
        """For runs that move no cursor: those of requests, open windows and upstreams."""
        if self._execute("SELECT 1 FROM requested WHERE id = ?", (run.id,)).fetchone():
            return True
        query = "SELECT version, read_by, state FROM declared WHERE job = ?"
        saved = self._execute(query, (run.job,)).fetchone()
        if not saved:
            return False
        (version, read_by, state), meta = saved, read_meta(run.meta)
        if run_created_at(run.id) <= read_by:
            return False
        # An upstream that ended after the reading has left no message to make its window again.
        heard_of = (each.due for each in read_schedule_state(state).upstream)
        if not (meta.request or meta.window or run.due in heard_of):
            return False
        # The store's clock may have stepped back, so the job must have changed as well.
        return any(job.version != version for job in self._store.schedules(run.job, "", 1))

    def _was_fired_since(self, window: Run, key: str) -> bool:
        query = "SELECT cursor FROM cursors WHERE job = ? AND key = ?"
        saved = self._execute(query, (window.job, key)).fetchone()
        if not saved or window.due <= saved[0]:
            return False
        # It may also be ahead of a cursor that an operator has moved back.
        now = [job for job in self._store.schedules(window.job, key, 1) if job.key == key]
        return not now or window.due <= now[0].cursor

    def _saved_batch(self, batch_id: str) -> tuple[int, int, int] | None:
        query = "SELECT total, is_open, has_live FROM batches WHERE id = ?"
        return cast(tuple[int, int, int] | None, self._execute(query, (batch_id,)).fetchone())

    # What runs leave behind

    def entries(self) -> Iterator[KvEntry]:
        for entry in cast(Iterator[KvEntry], scanned(self._store, "entries")):
            if self._is_of_a_later_batch(entry) or _is_journal(entry) or not self.is_first(entry):
                continue
            batch_id, _, rest = entry.key.partition("/")
            saved = self._saved_batch(batch_id) if entry.bucket in _OF_MEMBERS else None
            if not saved or not any(saved[1:]) or entry.key == then_key(batch_id):
                yield entry
            elif entry.bucket == VALUES_BUCKET:
                if self._has_finished(batch_id, int(rest, 16), total=saved[0]):
                    yield entry
            elif not entry.key.startswith(batches.tally_prefix(batch_id)):
                yield from self._results_of_finished(entry, batch_id, total=saved[0])
        for key, successes in self._execute("SELECT key, successes FROM tallies"):
            yield KvEntry(RESULTS_BUCKET, key, "." * successes)

    def _is_of_a_later_batch(self, entry: KvEntry) -> bool:
        owners = {RECORDS_BUCKET: record_key(entry.key), OPEN_BUCKET: entry.key}
        owner = entry.text if entry.bucket == KEYS_BUCKET else owners.get(entry.bucket)
        return owner is not None and not self._saved_batch(owner)

    def _has_finished(self, batch_id: str, index: int, total: int) -> bool:
        """Whether the stream has the member as one of its batch's, and not as a live run."""
        query = "SELECT 1 FROM seen WHERE identity = ? AND is_live"
        member = batches.member_id(batch_id, index).encode()
        return index < total and not self._execute(query, (member,)).fetchone()

    def _results_of_finished(self, chunk: KvEntry, batch_id: str, total: int) -> Iterator[KvEntry]:
        """Leave out the successes of members that the stream has as live, or they count twice."""
        kept = []
        for line in filter(None, (chunk.text or "").split("\n")):
            index = int(line.partition("\t")[0])
            if self._has_finished(batch_id, index, total):
                kept.append(f"{line}\n")
        if kept:
            self._execute(
                "INSERT INTO tallies VALUES (?, ?) "
                "ON CONFLICT (key) DO UPDATE SET successes = successes + excluded.successes",
                (batches.tally_key(batch_id, index), len(kept)),
            )
            yield replace(chunk, text="".join(kept))

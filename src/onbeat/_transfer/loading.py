"""Fills an empty namespace from a stream of items.

The namespace has a mark from before the first write until after the last, which nodes refuse.
Producers do not look at it, so a second attempt cannot simply empty the namespace. Instead each
batch's fingerprints go into a journal before the batch itself. The next attempt deletes the records
that still have one of those, and thus keeps whatever a producer has added or changed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from secrets import token_hex
from typing import TYPE_CHECKING

from msgspec.structs import replace

from onbeat._core.definitions import Manifest
from onbeat._core.errors import ConfigError, StoreError, pluralize
from onbeat._core.operations import CatalogUpdate, Record, batched, batched_by_size, record_size
from onbeat._core.records import (
    JOURNAL_BUCKET,
    RESTORE_BUCKET,
    UNFINISHED_KEY,
    Job,
    KvEntry,
    Node,
    Run,
)
from onbeat._engine.completer import Completion, write_completions
from onbeat._engine.maintenance import completion_after_death
from onbeat._policy.crashes import DeathAssessment
from onbeat._policy.run_meta import read_meta
from onbeat._policy.schedule_state import effects_of
from onbeat._shared.owned_entries import entries_under
from onbeat._shared.restores import is_half_restored
from onbeat._transfer.reading import is_empty
from onbeat._transfer.stream import (
    FINGERPRINT_BYTES,
    KINDS,
    PAGE_BYTES,
    PAGE_RECORDS,
    Decided,
    Declared,
    Header,
    Item,
    LastToken,
    OnProgress,
    RecordCounts,
    counted_as,
    fingerprint,
    identity,
    scanned,
    scratch,
)
from onbeat.stores import NamespaceHandle
from onbeat.stores.protocols import REPLACED, Reader, Store
from onbeat.stores.upgrading import refuse_if_too_old

if TYPE_CHECKING:
    import sqlite3

# Redis and ZooKeeper begin their tokens at this many for each millisecond of the clock. No store
# gives them out so fast, so this is also above those that a source gave out after its backup.
_TOKENS_IN_A_MILLISECOND = 1000
# The same, for a source whose tokens an earlier restore has put ahead of its clock.
_SPARE_TOKENS = 10**9
# No run takes less of a Redis server's memory, with its places in the indexes.
_LEAST_BYTES_A_RUN = 400
_MOST_NAMED = 5
_WAS_IN_PROGRESS = "it was in progress when its store was copied, and may have finished there"
_SCHEMA = """
    CREATE TABLE journal (fingerprint PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE loaded (identity PRIMARY KEY, counted_as, is_found) WITHOUT ROWID;
    CREATE TABLE running (id);
"""


def refuse_if_nodes(store: Reader, place: str) -> None:
    """Raise `ConfigError` if any node holds a lease."""
    members = store.members()
    alive = (node for node in members.nodes if node.state == "alive")
    if names := [node.id for node in alive if node.seen + node.timeout > members.now]:
        raise ConfigError(
            f"{place} has {pluralize(len(names), 'live node')} ({', '.join(names[:_MOST_NAMED])}); "
            "stop every node, and if one was killed, wait for its node_timeout to pass"
        )


def place_of(handle: NamespaceHandle) -> str:
    """Name a namespace for a message, without its store's password."""
    return f"the namespace {handle.namespace!r} of {handle.url}"


def load(
    target: NamespaceHandle,
    header: Header,
    items: Iterable[Item],
    on_progress: OnProgress,
    last_check: Callable[[], None] = lambda: None,
) -> RecordCounts:
    """Load the items, check that all have arrived, and open the namespace to nodes.

    `last_check` may still raise, and so keep it shut.
    """
    store, place = target.use(), place_of(target)
    # An upgrade would shut an older release out of the store's other namespaces.
    refuse_if_too_old(target.url, store.stored_format())
    _refuse_if_too_small(store, place, header)
    store.migrate()
    refuse_if_nodes(store, place)
    if not is_half_restored(store) and not is_empty(store):
        raise ConfigError(f"{place} is not empty; use a new database, or another namespace")
    # First, because an account may lack the right to it.
    store.raise_tokens(max(store.members().now, header.began) * _TOKENS_IN_A_MILLISECOND)
    with scratch(_SCHEMA) as notes:
        loading = _Loading(store, place, notes, on_progress)
        loading.begin()
        try:
            loading.remove_earlier_attempts()
            loading.add(items)
            counts = loading.compare()
            last_check()
            loading.end_interrupted_runs()
        except Exception as error:
            error.add_note(f"nodes refuse {place} until a copy or a restore into it has finished")
            raise
        loading.finish()
    return counts


def _refuse_if_too_small(store: Store, place: str, header: Header) -> None:
    info = store.server_info()
    for option, count, runs in (
        ("max_pending", header.pending, "pending run"),
        ("max_history", header.finished, "finished run"),
    ):
        if count > info.limits.get(option, count):
            raise ConfigError(
                f"{place} is too small: it has {option}={info.limits[option]}, and there are at "
                f"least {pluralize(count, runs)}; raise that in the URL, or use another store"
            )
    total, memory = header.pending + header.finished, int(info.settings.get("maxmemory", 0))
    if 0 < memory < total * _LEAST_BYTES_A_RUN:
        raise ConfigError(
            f"{place} is too small: its maxmemory is {memory:,} bytes, and {total:,} runs need "
            f"at least {total * _LEAST_BYTES_A_RUN:,}; raise maxmemory, or use another store"
        )


def _in_pages(records: Iterable[Record]) -> Iterator[list[Record]]:
    return batched_by_size(records, PAGE_RECORDS, PAGE_BYTES, record_size)


def _journal_print(record: Record) -> bytes:
    """The fingerprint by which the journal knows a record that an attempt has written."""
    if isinstance(record, Job) and not record.key:
        # It holds no producer's work. Kept for some change, its old cursor would repeat windows.
        record = Job(record.name, "", 0, 0, None)
    return fingerprint(record)


class _Loading:
    """One attempt. Its methods are its stages, in order."""

    def __init__(
        self, store: Store, place: str, notes: "sqlite3.Connection", on_progress: OnProgress
    ) -> None:
        self._store = store
        self._place = place
        self._notes = notes
        self._on_progress = on_progress
        self._mark = KvEntry(RESTORE_BUCKET, UNFINISHED_KEY, token_hex(8))
        self._manifests: dict[str, Manifest] = {}
        self._controls = ""
        # The id of each of the source's nodes' manifests.
        self._manifest_of: dict[str | None, str] = {}

    def begin(self) -> None:
        """Mark the namespace. An earlier attempt that is still going stops at its next batch."""
        was_marked = is_half_restored(self._store)
        self._store.write_kv([self._mark])
        try:
            # A node looks for the mark after it has joined, so one of the two sees the other.
            refuse_if_nodes(self._store, self._place)
        except ConfigError:
            if not was_marked:
                self._write([replace(self._mark, text=None)])
            raise

    def remove_earlier_attempts(self) -> None:
        execute, size = self._notes.execute, FINGERPRINT_BYTES
        for entry in entries_under(self._store, JOURNAL_BUCKET, ""):
            joined = bytes.fromhex(entry.text or "")
            rows = ((joined[at : at + size],) for at in range(0, len(joined), size))
            self._notes.executemany("INSERT OR IGNORE INTO journal VALUES (?)", rows)
        query, done = "SELECT 1 FROM journal WHERE fingerprint = ?", 0
        records = scanned(self._store, *KINDS)
        loaded = (each for each in records if execute(query, (_journal_print(each),)).fetchone())
        for page in _in_pages(loaded):
            self._write([])
            self._store.unload(page)
            self._on_progress("removing what an earlier attempt loaded", done := done + len(page))
        for keys in self._journal_keys():
            self._write(keys)

    def add(self, items: Iterable[Item]) -> None:
        done = 0
        for number, page in enumerate(_in_pages(self._records_among(items))):
            rows = ((identity(record), counted_as(record)) for record in page)
            try:
                self._notes.executemany("INSERT INTO loaded VALUES (?, ?, 0)", rows)
            except self._notes.IntegrityError:
                raise ConfigError("the backup is damaged: it has a record twice") from None
            if left_out := set(self._load(f"{number}", page)):
                # A producer has enqueued their keys here meanwhile.
                runs = (each for each in page if isinstance(each, Run) and each.id in left_out)
                ended = {"reason": REPLACED, "started": None, "finished": self._store.members().now}
                self._load(f"{number}+", [replace(r, state="cancelled", **ended) for r in runs])
            self._on_progress("loading", done := done + len(page))
        self._replace_catalog()

    def _replace_catalog(self) -> None:
        store = self._store
        # A lost race means that an operator has changed something, so this ends.
        while True:
            self._write([])
            revision, members = store.revision(), store.members()
            kept = {node.manifest for node in members.nodes if node.state == "alive"}
            dropped = sorted(set(members.manifests) - kept - self._manifests.keys())
            update = CatalogUpdate(revision, [], self._manifests, dropped, self._controls)
            if store.update_catalog(update):
                return

    def _records_among(self, items: Iterable[Item]) -> Iterator[Record]:
        for item in items:
            if isinstance(item, Declared):
                self._manifests[item.id] = item.jobs
            elif isinstance(item, Decided):
                self._controls = item.text
            elif isinstance(item, Node):
                self._manifest_of[item.id] = item.manifest
            elif isinstance(item, LastToken):
                self._store.raise_tokens(item.value + _SPARE_TOKENS)
            else:
                if isinstance(item, Run) and item.state == "running":
                    self._notes.execute("INSERT INTO running VALUES (?)", (item.id,))
                yield item

    def _load(self, name: str, page: Sequence[Record]) -> list[str]:
        self._add_to_journal(name, page)
        return self._store.load(page)

    def _add_to_journal(self, name: str, records: Iterable[Record]) -> None:
        self._write([KvEntry(JOURNAL_BUCKET, name, b"".join(map(_journal_print, records)).hex())])

    def compare(self) -> RecordCounts:
        """Read the namespace back, and count the records that were loaded and are there."""
        done = 0
        for page in batched(map(identity, scanned(self._store, *KINDS)), PAGE_RECORDS):
            self._notes.executemany("UPDATE loaded SET is_found = 1 WHERE identity = ?", zip(page))
            self._on_progress("counting", done := done + len(page))
        query = "SELECT counted_as, count(*), sum(is_found) FROM loaded GROUP BY counted_as"
        rows = self._notes.execute(query).fetchall()
        if short := [
            f"{kind}: {found:,} of {sent:,}" for kind, sent, found in rows if found < sent
        ]:
            raise StoreError(
                f"{self._place} has fewer records than were loaded ({'; '.join(short)}); "
                "stop whatever deletes from it, and run the command again"
            )
        return RecordCounts(**{kind: sent for kind, sent, _ in rows})

    def end_interrupted_runs(self) -> None:
        """Make the runs that were in progress pending if they have `failover`, and else lost."""
        store, now = self._store, self._store.members().now
        for (run_id,) in self._notes.execute("SELECT id FROM running"):
            if (run := store.run(run_id)) and run.state == "running":
                completion = self._completion_of(run, now)
                effects = effects_of(completion.outcome)
                self._add_to_journal(
                    run_id, [completion.outcome, *(effects.runs if effects else ())]
                )
                if write_completions(store, [completion]).unstorable:
                    raise StoreError(f"{self._place} refuses the outcome of run {run_id}")

    def _completion_of(self, run: Run, now: int) -> Completion:
        """As a reaper's, but with no blame, and no retry: the original may have finished."""
        manifest = self._manifests.get(self._manifest_of.get(run.node, ""), {})
        blameless = DeathAssessment(read_meta(run.meta).deaths, False, None, 0)
        outcome = completion_after_death(run, blameless, manifest, now, 0, may_retry=False).outcome
        if outcome.state == "lost":
            outcome = replace(outcome, reason=_WAS_IN_PROGRESS)
        return Completion(run, outcome)

    def finish(self) -> None:
        # The mark first: a journal without it is ignored, but a mark needs its whole journal.
        self._write([replace(self._mark, text=None)])
        for keys in self._journal_keys():
            self._store.write_kv(keys)

    def _journal_keys(self) -> Iterator[list[KvEntry]]:
        """Yield the writes that delete the journal."""
        entries = entries_under(self._store, JOURNAL_BUCKET, "")
        return batched((replace(entry, text=None) for entry in entries), PAGE_RECORDS)

    def _write(self, entries: Sequence[KvEntry]) -> None:
        """Write the entries, if the mark is still this attempt's."""
        if not self._store.swap_kv(self._mark, entries):
            raise StoreError(f"another copy or restore into {self._place} has taken over")

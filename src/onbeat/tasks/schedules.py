"""A task's dynamic schedules: one for each key, made at run time and kept across deploys.

Each is stored as a job record with a key, so the planner fires it as it does any job.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice, takewhile
from typing import Any, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from onbeat._core.definitions import Definition, StoredDefinition, encode, fingerprint
from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.operations import DynamicSchedule, Envelope, batched_by_size
from onbeat._core.records import Job, KvEntry, state_bucket, state_key
from onbeat._core.time import from_epoch
from onbeat._core.validation import checked_count, refuse_unknown
from onbeat._declarations.options import WindowOptions, never_fires_error, with_window_options
from onbeat._policy.deploys import stored_definition_of
from onbeat._policy.effective_definition import (
    effective_definition_of,
    schedule_in_words,
    schedule_text,
)
from onbeat._policy.planning import next_window
from onbeat._policy.schedule_state import Paused, Resumed, encode_messages, read_schedule_state
from onbeat._runner.arguments import Codec
from onbeat._shared.unscheduling import end_runs, has_unfinished_window
from onbeat.stores.protocols import Store
from onbeat.stores.transactional import DeferredStore
from onbeat.tasks.enqueueing import (
    BATCH_BYTES,
    BATCH_SIZE,
    Key,
    Producer,
    checked_key,
    checked_stream,
    count_stored,
)
from onbeat.triggers import Trigger
from onbeat.triggers.schedule import schedule_of

Triggers: TypeAlias = Trigger | Sequence[Trigger]
Arguments: TypeAlias = Sequence[Any] | Mapping[str, Any]

_PAGE_SIZE = 200
_MAX_LISTED = 10_000_000


class ScheduleRecord(Struct, frozen=True, kw_only=True):
    """One of a task's run-time schedules, as `Task.schedules` lists it.

    Attributes:
        task: The task's name.
        key: The schedule's key, as text.
        schedule: Its triggers, in short.
        in_words: Its triggers, in plain English.
        timezone: The zone that the triggers are read in.
        next: Its next window, or None if it has none or is paused.
        paused: Whether `pause_schedule` has paused it.
        arguments: The arguments of its runs, as JSON text.
        version: Differs once it has been replaced. `Admin.unschedule` takes it.
    """

    task: str
    key: str
    schedule: str
    in_words: str
    timezone: str
    next: datetime | None
    paused: bool
    # As JSON text.
    arguments: str
    version: str = ""


class TaskSchedules:
    """Reads and changes the dynamic schedules of one task."""

    def __init__(
        self,
        names: tuple[str, ...],
        codec: Codec,
        producer: Producer,
        connection: object,
        check_payload: Callable[[str, object], None],
    ) -> None:
        """`connection` is the caller's transaction, if any."""
        self._connection = connection
        self._check_payload = check_payload
        self._names = names
        self._codec = codec
        self._producer = producer

    def put(
        self, entries: Iterable[tuple[Triggers, Key, Arguments]], options: WindowOptions
    ) -> int:
        """Create or replace a schedule for each entry, in batches, and return how many."""
        refuse_unknown(options, WindowOptions.__annotations__)
        if options.get("overlap") == "allow":
            raise ConfigError('runs of one key never overlap; use overlap="skip" or "queue"')
        batches = _batches(self._checked_schedules(checked_stream(entries), options))
        return count_stored(map(self._put_batch, batches), "schedules had been stored")

    def drop(self, key: str) -> bool:
        """Do the work of `Task.unschedule`."""
        with self._producer.changing(self._connection) as store:
            return drop_schedule(store, self._names_in(store), key)

    def get(self, key: str) -> ScheduleRecord | None:
        with self._producer.changing(self._connection) as store:
            names = self._names_in(store)
            job = find_schedule(store, names, key)
        return _schedule_record(job, names[0]) if job else None

    def set_paused(self, key: str, paused: bool) -> bool:
        with self._producer.changing(self._connection) as store:
            is_found = set_paused(store, self._names_in(store), key, paused)
        self._producer.wake(store, planned=True)
        return is_found

    def page(self, after: Key | None, limit: int | None) -> list[ScheduleRecord]:
        with self._producer.changing(self._connection) as store:
            return list_schedules(store, self._names_in(store), after, limit)

    def _names_in(self, store: Store) -> tuple[str, ...]:
        """The task's name in the store, which a later release may have changed, and its others."""
        names: tuple[str | None, ...] = self._names
        found = store.schedules(self._names[0], "", 1)
        if found and (stored := stored_definition_of(found[0])):
            names = (stored.alias_of, *self._names, *stored.old_names)
        return tuple(dict.fromkeys(filter(None, names)))

    def _put_batch(self, batch: list[DynamicSchedule]) -> int:
        with self._producer.changing(self._connection) as store:
            name, *others = self._names_in(store)
            latest_by_key = {each.key: replace(each, job=name) for each in batch}
            # First, because two schedules for one key would fire each window twice.
            for alias in (each for each in others if _has_schedules(store, each)):
                for key in latest_by_key:
                    store.drop_schedule(alias, key)
            store.put_schedules(list(latest_by_key.values()))
        self._producer.wake(store, planned=True)
        return len(batch)

    def _checked_schedules(
        self, entries: Iterable[tuple[Triggers, Key, Arguments]], options: WindowOptions
    ) -> Iterator[DynamicSchedule]:
        last_triggers = None
        stored = ""
        for entry in entries:
            if not isinstance(entry, tuple | list) or len(entry) != 3:
                raise ConfigError(
                    f"{short_repr(entry)} is not a schedule; give (trigger, key, args)"
                )
            triggers, key, arguments = entry
            # Entries often share a trigger, which is encoded once. A list may have changed since.
            if triggers is not last_triggers or not isinstance(triggers, Trigger):
                stored = self._stored_definition(triggers, options)
                last_triggers = triggers
            payload = self._payload(arguments)
            self._check_payload(payload, self._connection)
            yield DynamicSchedule(self._names[0], checked_key(key), stored, payload)

    def _stored_definition(self, triggers: Triggers, options: WindowOptions) -> str:
        schedule = schedule_of(triggers, self._producer.timezone)
        # This host's clock spares a call to the store, whose own clock has the last word.
        if schedule.next_after(self._producer.clock.wall()) is None and (
            schedule.next_after(self._producer.store().members().now) is None
        ):
            raise never_fires_error(schedule)
        definition = with_window_options(Definition(schedule.data), schedule, options)
        return encode(StoredDefinition(encode(definition), ()))

    def _payload(self, arguments: Arguments) -> str:
        if isinstance(arguments, Mapping):
            return self._codec.encode((), arguments)
        if not isinstance(arguments, tuple | list):
            raise ConfigError(
                f"args={short_repr(arguments)} is not allowed; "
                "give a tuple or a list, or a mapping by parameter name"
            )
        return self._codec.encode(tuple(arguments), {})


def list_schedules(
    store: Store, names: tuple[str, ...], after: Key | None, limit: int | None, prefix: str = ""
) -> list[ScheduleRecord]:
    """The run-time schedules under any of a task's names whose keys begin so, in order of key."""
    after_key = "" if after is None else checked_key(after)
    count = None if limit is None else checked_count(limit, "limit", most=_MAX_LISTED)
    streams = [_schedules_from(store, name, max(after_key, prefix)) for name in names]
    merged = heapq.merge(*streams, key=lambda job: job.key)
    beyond = (job for job in merged if job.key not in ("", after_key))
    matching = takewhile(lambda job: job.key.startswith(prefix), beyond)
    return [_schedule_record(job, names[0]) for job in islice(matching, count)]


def find_schedule(store: Store, names: tuple[str, ...], key: str) -> Job | None:
    """The key's schedule, under any of a task's names."""
    # The present name last, where a planner may be moving the schedule.
    for name in reversed(names):
        for job in store.schedules(name, key, 1):
            if job.key == key:
                return job
    return None


def set_paused(store: Store, names: tuple[str, ...], key: str, paused: bool) -> bool:
    """Pause or resume the key's schedule, and return whether it has one."""
    if not find_schedule(store, names, key):
        return False
    # A message, and no new record, so that it undoes no other change of the schedule.
    line = encode_messages([Paused() if paused else Resumed(store.members().now)])
    store.append_messages([Envelope(name, line, key) for name in names])
    return True


def drop_schedule(store: Store, names: tuple[str, ...], key: str) -> bool:
    """Delete the key's schedule with its state, end its runs, and return whether it had one."""
    # The present name last, where a planner may be moving the schedule.
    dropped = [store.drop_schedule(name, key) for name in reversed(names)]
    if not any(dropped) and not has_unfinished_window(store, names, key):
        return False
    end_runs(store, names, key)
    if isinstance(store, DeferredStore):
        # A window can still fire until the commit.
        store.defer(lambda: end_runs(store.underlying, names, key))
    store.write_kv([KvEntry(state_bucket(name), state_key(key), None) for name in names])
    return True


def schedule_version(job: Job) -> str:
    """Differs after any change of the schedule's triggers, options or arguments."""
    return fingerprint(encode([job.stored_definition, job.payload]))


def _schedules_from(store: Store, name: str, key: str) -> Iterator[Job]:
    page = store.schedules(name, key, _PAGE_SIZE)
    while page:
        yield from page
        key = page[-1].key
        page = [job for job in store.schedules(name, key, _PAGE_SIZE) if job.key != key]


def _schedule_record(job: Job, task: str) -> ScheduleRecord:
    effective = effective_definition_of(job.stored_definition)
    following = next_window(effective, job)
    return ScheduleRecord(
        task=task,
        key=job.key,
        schedule=schedule_text(effective.definition),
        in_words=schedule_in_words(effective),
        timezone=effective.schedule.timezone if effective.schedule else "UTC",
        next=None if following is None else from_epoch(following),
        paused=read_schedule_state(job.schedule_state).is_paused,
        arguments=job.payload or "{}",
        version=schedule_version(job),
    )


def _has_schedules(store: Store, name: str) -> bool:
    return any(each.key for each in store.schedules(name, "", 2))


def _batches(schedules: Iterable[DynamicSchedule]) -> Iterator[list[DynamicSchedule]]:
    return batched_by_size(
        schedules,
        BATCH_SIZE,
        BATCH_BYTES,
        lambda each: len(each.stored_definition) + len(each.payload),
    )

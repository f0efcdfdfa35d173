"""Running the Lua scripts in `lua/`, and the form in which they take and give records.

A store's script names its keys in its first statement, `local a, b = unpack(KEYS)`, so that every
key it touches is declared, as Redis requires. Its request is one MessagePack document. A line
`--#include name` stands for the file of that name in `lua/include/`.

Indexes are sorted sets that are read in byte order. Their members are fields joined by tabs, which
no name contains, with times padded to one width.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from hashlib import sha1
from importlib.resources import files
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from redis.client import NEVER_DECODE
from redis.exceptions import NoScriptError

from onbeat._core.limits import LimitEntry
from onbeat._core.operations import (
    Effects,
    Envelope,
    Firing,
    InsertParams,
    Record,
    RecordKind,
    WaitingRun,
)
from onbeat._core.partitions import partition_queue
from onbeat._core.records import Job, KvEntry, Run, as_running
from onbeat.stores.protocols import StoreOptions
from onbeat.stores.redis.connections import RedisConnection
from onbeat.stores.redis.server import Server

_KEYS = re.compile(r"^local ([\w,\s]+?) = unpack\(KEYS\)", re.MULTILINE)
_INCLUDE = re.compile(r"^--#include (\w+)$", re.MULTILINE)
# While a slot moves, Cluster starts a script if all its keys exist, and then aborts it half done
# when it touches one that it has emptied. Declaring a key that never exists makes it wait instead.
_ABSENT_KEY = "absent"
_DROP_ABSENT_KEY = "local absent_key = table.remove(KEYS) "
# Newer servers WAIT only for what a connection has itself written. A repeat that finds its work
# done would then be acknowledged although no replica has that work. The first DEL lets a server
# that is out of memory take the SET.
_ALWAYS_WRITE = """local reply = (function() %s
end)()
redis.call('DEL', absent_key)
redis.call('SET', absent_key, '')
redis.call('DEL', absent_key)
return reply
"""
# The scripts that count as reads: they need no fit server, and wait for no replica.
_NEED_NO_REPLICA = {
    *("busy_shards", "catalog", "controls", "count", "finished", "history_groups", "is_used"),
    *("jobs", "kv_entries", "lock_read", "members", "pending_id", "queue_sizes", "revision"),
    *("run", "running", "runs", "schedules", "waiting", "expired", "fronts", "limit_entries"),
    *("count_live", "live_ids", "scan", "last_token"),
    # These write nothing that matters before a later write, which replicas get after it.
    *("migrate", "acquire_due"),
}

# See `lua/include/flow.lua`.
_TIME_DIGITS = 15

_to_json = msgspec.json.Encoder().encode
decode_run = msgspec.json.Decoder(Run).decode


class _Script(NamedTuple):
    source: str
    sha: str
    keys: list[str]


class Scripts:
    """Runs the store's scripts on the keys of one namespace."""

    def __init__(self, server: Server, options: StoreOptions) -> None:
        self._server = server
        self._clock = options.clock
        # The braces keep a namespace in one Cluster slot.
        self.prefix = f"onbeat:{{{options.namespace}}}:"
        # Stands for all of its keys, in finding their server.
        self.key = self.prefix.encode()
        self._keys: dict[str, list[bytes]] = {}

    def run(self, name: str, request: object, manifests: Sequence[str] = ()) -> Any:
        """Run a script and return its reply. The keys of `manifests` follow the script's own."""
        writes = is_write(name)
        script = _load(name, always_write=writes and self._server.wait_replicas > 0)
        if name not in self._keys:
            self._keys[name] = [self.key + key.encode() for key in script.keys]
        keys = [*self._keys[name], *(f"{self.prefix}manifest:{each}" for each in manifests)]
        keys.append(self.key + _ABSENT_KEY.encode())
        now = self._clock() if self._clock else ""
        packed = msgspec.msgpack.encode(request)
        arguments = (len(keys), *keys, packed, now, self.prefix + "signals")

        def evaluate(connection: RedisConnection) -> Any:
            try:
                return connection.ask("EVALSHA", script.sha, *arguments)
            except NoScriptError:
                return connection.ask("EVAL", script.source, *arguments)

        return self._server.call(self.key, evaluate, writes=writes)


def is_write(script: str) -> bool:
    return script not in _NEED_NO_REPLICA


def run_standalone(server: Server, name: str, keys: Sequence[bytes], *arguments: str | int) -> Any:
    """Run a script without the store's prelude. Its reply is bytes: others write these keys."""
    send = server.write if is_write(name) else server.read
    return send(keys[0], "EVAL", _read(name), len(keys), *keys, *arguments, **{NEVER_DECODE: True})


@cache
def _load(name: str, *, always_write: bool) -> _Script:
    body = _read(name)
    declared = _KEYS.search(body)
    whole = _INCLUDE.sub(lambda found: _read(found[1], is_include=True), body)
    if always_write:
        whole = _ALWAYS_WRITE % whole
    source = _DROP_ABSENT_KEY + _read("prelude", is_include=True) + whole
    sha = sha1(source.encode(), usedforsecurity=False).hexdigest()
    return _Script(source, sha, re.findall(r"\w+", declared[1]) if declared else [])


@cache
def _read(name: str, *, is_include: bool = False) -> str:
    folder = files(__package__) / "lua"
    return ((folder / "include" if is_include else folder) / f"{name}.lua").read_text("utf-8")


def job_id(job: str, key: str) -> str:
    """Return the id by which scripts know a job, or with a key a dynamic schedule."""
    return f"{job}\t{key}" if key else job


def bucket_prefix(bucket: str) -> str:
    """Return how the ids of a bucket's entries start. It may hold a tab, so its length is given."""
    return f"{len(bucket)}:{bucket}"


def encode_run(run: Run) -> tuple[object, ...]:
    """Return the row that `lua/include/write_runs.lua` takes, so that it need not parse the run."""
    key = "" if run.key is None else run.key
    if run.state == "pending":
        place: str | bool = f"{run.queue}\t{run.ready_at:015}\t{run.id}\t{run.job}\t{key}"
    else:
        place = False if run.dead_letter else str(run.finished)
    return (
        run.id,  # ID
        run.state,  # STATE
        f"={run.job}\t",  # SCOPE
        f"{str(run.due).zfill(_TIME_DIGITS)}\t{run.id}",  # POSITION
        f"{run.job}\t{run.shard}",  # SHARD
        place,  # PLACE
        _to_json(run).decode(),  # RECORD
        f"{run.token} ",  # TOKEN
        f"{run.job}\t{key}" if key else False,  # KEY
        run.finished if run.state == "pending" else None,  # EXPIRES
    )


def encode_insert(insert: InsertParams) -> tuple[object, ...]:
    """Return the row that `lua/enqueue.lua` takes."""
    return (
        encode_run(insert.run),  # RUN
        insert.when.millis,  # MILLIS
        insert.when.is_delay,  # IS_DELAY
        insert.keep,  # KEEP
        insert.expires,  # EXPIRES_AFTER
        insert.max_delay,  # MAX_DELAY
        insert.unique_for,  # UNIQUE_FOR
    )


def encode_firing(firing: Firing) -> tuple[object, ...]:
    """Return the row that `lua/fire.lua` takes."""
    version = firing.version if firing.schedule_state is None else firing.version + 1
    return (
        job_id(firing.job, firing.key),  # JOB
        f"{firing.version} {firing.expected}",  # EXPECTED
        f"{version} {firing.cursor}",  # CURSOR
        False if firing.wake_at is None else str(firing.wake_at),  # WAKE_AT
        firing.most_live,  # MOST_LIVE
        [encode_run(run) for run in firing.runs],  # RUNS
        firing.only_if_idle,  # ONLY_IF_IDLE
        firing.busy_wake_at,  # BUSY_WAKE_AT
        firing.schedule_state,  # SCHEDULE_STATE
        bool(firing.key),  # IS_SCHEDULE
        firing.last and bool(firing.key),  # LAST
        firing.spare_key or False,  # SPARE_KEY
    )


def encode_progress(run: Run) -> tuple[str, str, str]:
    """Return the row that `lua/set_progress.lua` takes."""
    return run.id, f"{run.token} ", _to_json((run.reason, run.progress, run.output)).decode()


def encode_messages(messages: Iterable[Envelope]) -> list[tuple[str, str]]:
    return [(job_id(message.job, message.key), message.line) for message in messages]


def encode_entries(entries: Iterable[KvEntry]) -> list[tuple[str, str | None]]:
    return [(f"{bucket_prefix(entry.bucket)}\t{entry.key}", entry.text) for entry in entries]


def encode_effects(effects: Effects) -> tuple[object, ...]:
    runs = [encode_run(run) for run in effects.runs]
    holds = [(f"{hold.bucket}\t{hold.key}", hold.until) for hold in effects.holds]
    return encode_messages(effects.messages), encode_entries(effects.kv_entries), runs, holds


def encode_records(records: Sequence[Record]) -> tuple[object, ...]:
    """Return the jobs, runs, key-value entries and limit entries that `lua/load.lua` takes."""
    limits = (each for each in records if isinstance(each, LimitEntry))
    return (
        [_encode_job(each) for each in records if isinstance(each, Job)],
        [_encode_with_claim(each) for each in records if isinstance(each, Run)],
        encode_entries(each for each in records if isinstance(each, KvEntry)),
        [(f"{each.bucket}\t{each.key}", each.until, each.text) for each in limits],
    )


def _encode_job(job: Job) -> tuple[object, ...]:
    return (
        job_id(job.name, job.key),
        job.stored_definition,
        f"{job.version} {job.cursor}",
        False if job.wake_at is None else str(job.wake_at),
        job.schedule_state,
        False if job.payload is None else job.payload,
    )


def _encode_with_claim(run: Run) -> tuple[object, str | bool]:
    """Return a run's row, and the claim of a running one. `_with_claim` does the opposite."""
    if run.state != "running":
        return encode_run(run), False
    owner = run.job
    if queue := partition_queue(run.queue):
        owner += f"\x1e{'k' if run.key else '-'}{'o' if queue.position else '-'}{queue.partition}"
    reason = _to_json(run.cancel_reason).decode() if run.cancel_reason else ""
    pending = replace(run, state="pending", attempt=run.attempt - 1, node=None, cancel_reason=None)
    return encode_run(pending), f"{run.token} {run.started} {run.node}\t{owner}\t{reason}\t"


def decode_records(kind: RecordKind, page: list[Any]) -> Sequence[Record]:
    """Read a page of `lua/scan.lua`."""
    if kind == "jobs":
        return decode_jobs(*page)
    if kind == "live":
        return decode_runs(*page)
    if kind == "history":
        return list(map(decode_run, page[0]))
    decode_entry = _decode_limit_entry if kind == "limits" else _decode_kv_entry
    return [decode_entry(id_, value) for id_, value in zip(*page, strict=True)]


def _decode_limit_entry(field: str, value: str) -> Record:
    _, bucket, key = field.split("\t", 2)
    return LimitEntry(bucket, key, int(value[:_TIME_DIGITS]), value[_TIME_DIGITS:])


def _decode_kv_entry(id_: str, text: str) -> Record:
    length, _, rest = id_.partition(":")
    return KvEntry(rest[: int(length)], rest[int(length) + 1 :], text)


def decode_waiting(member: str) -> WaitingRun:
    """Read a member of the queue."""
    queue, ready_at, run_id, job, key = member.split("\t")
    return WaitingRun(run_id, job, queue, int(ready_at), key or None)


def pairs(flat: list[str]) -> dict[str, str]:
    """Read a reply in which names and values alternate."""
    return dict(zip(flat[::2], flat[1::2], strict=True))


def decode_jobs(columns: list[list[str]], wakes: Iterable[int | str | None]) -> list[Job]:
    """Build jobs from the columns that `lua/include/read_jobs.lua` gives."""
    ids, definitions, positions = columns[:3]
    states, payloads = map(pairs, columns[3:])
    jobs = []
    for id_, stored, position, wake in zip(ids, definitions, positions, wakes, strict=True):
        name, _, key = id_.partition("\t")
        version, cursor = position.split()
        wake_at = None if wake is None else int(wake)
        state, payload = states.get(id_, ""), payloads.get(id_)
        jobs.append(Job(name, stored, int(version), int(cursor), wake_at, state, key, payload))
    return jobs


def decode_runs(records: list[str], claims: list[str | None]) -> list[Run]:
    """Build runs. A running one is stored as it was when pending, with its claim beside it."""
    return [
        _with_claim(decode_run(record), claim) if claim else decode_run(record)
        for record, claim in zip(records, claims, strict=True)
    ]


def _with_claim(run: Run, claim: str) -> Run:
    """`lua/include/claims.lua` describes a claim."""
    holder, _, cancel_reason, reported = claim.split("\t")
    token, started, node = holder.split(" ", 2)
    if cancel_reason:
        run = replace(run, cancel_reason=msgspec.json.decode(cancel_reason))
    if reported:
        # Format 1 has no output there.
        fields = zip(("reason", "progress", "output"), msgspec.json.decode(reported), strict=False)
        run = replace(run, **dict(fields))
    return as_running(run, int(token), int(started), node)

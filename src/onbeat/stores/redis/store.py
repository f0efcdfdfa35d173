"""The Redis store. `docs/stores.md` lists its keys.

Indexes are sorted sets read in byte order. Their members are fields joined by tabs, which no name
contains, with times padded to one width.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from onbeat.model.definitions import Manifest
from onbeat.model.operations import (
    Amendment,
    CancelResult,
    Catalog,
    Claimed,
    Fired,
    Firing,
    Head,
    HistoryGroup,
    Members,
    Position,
    Pulse,
    Submission,
    Taken,
    Topic,
    Want,
    When,
)
from onbeat.model.records import FINAL_STATES, Job, Node, NodeState, Run, RunState
from onbeat.stores import formats
from onbeat.stores.protocols import REPLACED, SUPERSEDED, WITHDRAWN, StoreOptions, highest, not_sql
from onbeat.stores.redis.scripts import Scripts
from onbeat.stores.redis.server import Server

_encode = msgspec.json.Encoder().encode
_decode_run = msgspec.json.Decoder(Run).decode
_decode_node = msgspec.json.Decoder(Node).decode


class RedisStore:
    def __init__(self, server: Server, options: StoreOptions) -> None:
        self._server = server
        self._scripts = Scripts(server, options)
        self._migrated = False

    def migrate(self) -> int:
        stamp = (formats.FORMAT, formats.OLDEST_READER)
        version, oldest_reader = map(int, self._scripts.run("migrate", stamp))
        formats.refuse_if_too_new(self._server.url, version, oldest_reader)
        self._server.warn_if_evicting()
        self._migrated = True
        return version

    def migration_script(self) -> None:
        return None

    def members(self) -> Members:
        now, nodes, manifests = self._run("members", ())
        ordered = sorted(map(_decode_node, nodes), key=lambda node: node.id)
        return Members(now, ordered, sorted(manifests))

    def catalog(self) -> Catalog:
        while True:
            ids = self.members().manifests
            # The script may only read the keys that it is given, and refuses if they have changed.
            if answer := self._run("catalog", ids, ids):
                now, revision, entries = answer
                manifests: dict[str, Manifest] = {
                    manifest: dict(zip(flat[::2], flat[1::2], strict=True))
                    for manifest, flat in zip(ids, entries, strict=True)
                }
                return Catalog(now, revision, manifests)

    def jobs(self, after: str, limit: int) -> list[Job]:
        names, plans, cursors, wakes = self._run("jobs", (after, limit))
        return _jobs(names, plans, cursors, [None if at is None else int(at) for at in wakes])

    def runs(
        self, job: str | None, state: RunState | None, before: Position | None, limit: int
    ) -> list[Run]:
        if state == "running":
            matching = (
                run
                for run in _runs(*self._run("running", [False]))
                if job in (None, run.job) and (before is None or (run.due, run.id) < before)
            )
            return highest(matching, limit)

        def span(fields: str) -> tuple[str, str]:
            top = f"{fields}\t{before[0]:015}\t{before[1]}" if before else f"{fields}\n"
            return f"({top}", f"[{fields}\t"

        scope = "*" if job is None else f"={job}"
        request = {
            "live": state in (None, "pending") and span(scope),
            "only_pending": state == "pending",
            "final": [span(f"{scope}\t{each}") for each in FINAL_STATES if state in (None, each)],
            "limit": limit,
        }
        return highest(_runs(*self._run("runs", request)), limit)

    def run(self, run_id: str) -> Run | None:
        return next(iter(_runs(*self._run("run", run_id))), None)

    def running(self, node_ids: Sequence[str]) -> list[Run]:
        return _runs(*self._run("running", [dict.fromkeys(node_ids, True)]))

    def join(self, node: Node) -> Pulse:
        # A node also joins after the server has lost its data, and the format with it.
        self.migrate()
        now, alive = self._run("join", node)
        return Pulse(now, bool(alive))

    def renew(self, node: Node) -> Pulse:
        now, alive = self._run("renew", (node.id, node.skew))
        return Pulse(now, bool(alive))

    def end_node(self, node_id: str, state: NodeState, seen: int | None) -> bool:
        return bool(self._run("end_node", (node_id, state, seen)))

    def forget_nodes(self, node_ids: Sequence[str]) -> None:
        self._run("forget_nodes", node_ids)

    def amend(self, amendment: Amendment) -> bool:
        request = {
            "revision": amendment.revision,
            "jobs": amendment.jobs,
            "drop": amendment.drop,
            "add": list(amendment.add.items()),
        }
        return bool(self._run("amend", request, [*amendment.drop, *amendment.add]))

    def take_due(self, node: Node, limit: int, hold: int) -> Taken:
        answer = self._run("take_due", (node.id, limit, hold), [node.manifest])
        now, earliest, names, plans, cursors = answer
        return Taken(now, _jobs(names, plans, cursors, [now + hold] * len(names)), earliest)

    def fire(self, node: Node, firings: Sequence[Firing], blocked_reason: str) -> Fired:
        rows = [
            (
                firing.job,
                f"{firing.version} {firing.expected}",
                f"{firing.version} {firing.cursor}",
                None if firing.wake_at is None else str(firing.wake_at),
                firing.most_live,
                [_row(run) for run in firing.runs],
                firing.only_if_idle,
            )
            for firing in firings
        ]
        return Fired(*self._run("fire", (node.id, rows, blocked_reason)))

    def claim(self, node: Node, wants: Sequence[Want]) -> Claimed:
        now, token, records, heads = self._run("claim", (node.id, wants), [node.manifest])
        runs = [_as_running(_decode_run(record), token, now, node.id) for record in records]
        return Claimed(now, runs, [Head(*head) for head in heads])

    def settle(self, runs: Sequence[Run], /) -> list[str]:
        return list(self._run("settle", ([_row(run) for run in runs], SUPERSEDED)))

    def transaction(self, limit: float) -> NoReturn:
        raise not_sql("transaction()")

    def enqueue(
        self, submissions: Sequence[Submission], wake: bool, connection: object = None
    ) -> list[str]:
        rows = [
            (_row(each.run), each.when.millis, each.when.is_delay, each.keep)
            for each in submissions
        ]
        return list(self._produce("enqueue", (rows, REPLACED, wake), connection))

    def withdraw(self, job: str, key: str, connection: object = None) -> CancelResult:
        return CancelResult(self._produce("withdraw", (f"{job}\t{key}", WITHDRAWN), connection))

    def reschedule(self, job: str, key: str, when: When, connection: object = None) -> bool:
        request = (f"{job}\t{key}", when.millis, when.is_delay)
        return bool(self._produce("reschedule", request, connection))

    def revive(self, runs: Sequence[Run], /) -> list[str]:
        return list(self._run("revive", [_row(run) for run in runs]))

    def delete_history(self, run_ids: Sequence[str]) -> int:
        return int(self._run("delete_history", run_ids))

    def prune_history(self, before: int, limit: int) -> int:
        return int(self._run("prune_history", (before, limit)))

    def trim_history(self, groups: Sequence[HistoryGroup], keep: int, limit: int) -> int:
        prefixes = [f"={group.job}\t{group.state}" for group in groups]
        return int(self._run("trim_history", (prefixes, keep, limit)))

    def compact(self) -> None:
        pass

    def listen(self) -> "_Listener":
        return _Listener(self._server, self._scripts.prefix + "signals")

    def close(self) -> None:
        self._server.close()

    def _produce(self, script: str, request: object, connection: object) -> Any:
        if connection is not None:
            raise not_sql("connection=")
        return self._run(script, request)

    def _run(self, script: str, request: object, manifests: Sequence[str] = ()) -> Any:
        if not self._migrated:
            self.migrate()
        return self._scripts.run(script, request, manifests)


class _Listener:
    def __init__(self, server: Server, channel: str) -> None:
        self._server = server
        self._pubsub = server.client.pubsub()
        try:
            with server.errors():
                self._pubsub.subscribe(channel)
                # Signals count from the server's confirmation.
                if not self._pubsub.parse_response(block=False, timeout=server.deadline):
                    raise TimeoutError(f"no answer within {server.deadline:.3g} s")
        except BaseException:
            self.close()
            raise

    def wait(self, seconds: float) -> set[Topic]:
        topics: set[Topic] = set()
        with self._server.errors():
            while message := self._pubsub.get_message(timeout=0 if topics else seconds):
                if message["type"] == "message":
                    topics.add(message["data"])
        return topics

    def close(self) -> None:
        self._pubsub.close()


def _row(run: Run) -> tuple[object, ...]:
    """A run as `lua/writing.lua` takes it. Scripts never need to parse the record itself."""
    key = "" if run.key is None else run.key
    if run.state == "pending":
        place: str | None = f"{run.lane}\t{run.ready_at:015}\t{run.id}\t{run.job}\t{key}"
    else:
        place = None if run.dead_letter else str(run.finished)
    return (
        run.id,
        run.state,
        f"={run.job}\t",
        f"{run.due:015}\t{run.id}",
        f"{run.job}\t{run.shard}",
        place or False,
        _encode(run).decode(),
        f"{run.token} ",
        bool(key) and f"{run.job}\t{key}",
    )


def _jobs(
    names: list[str], plans: list[str], cursors: list[str], wakes: list[int | None]
) -> list[Job]:
    jobs = []
    for name, plan, position, wake_at in zip(names, plans, cursors, wakes, strict=True):
        version, cursor = position.split()
        jobs.append(Job(name, plan, int(version), int(cursor), wake_at))
    return jobs


def _runs(records: list[str], claims: list[str | None]) -> list[Run]:
    """A live run is stored as it was when pending; its claim, if it has one, lies beside it."""
    runs = []
    for record, claim in zip(records, claims, strict=True):
        run = _decode_run(record)
        if claim:
            token, started, node = claim.partition("\t")[0].split(" ", 2)
            run = _as_running(run, int(token), int(started), node)
        runs.append(run)
    return runs


def _as_running(run: Run, token: int, started: int, node: str) -> Run:
    return replace(
        run, state="running", token=token, started=started, node=node, attempt=run.attempt + 1
    )

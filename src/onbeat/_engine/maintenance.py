"""Cleans up after dead nodes, past deploys and finished runs.

Every node does so. `Maintenance` is the service, and it drives a `Reaper`, an `Expirer`, a
`BatchCloser`, a `Pruner` and a `Sweeper`.

Two nodes may trim the history at once. So each deletion first swaps a key-value entry, and a node
that finds it changed since its count gives up.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from threading import Lock

from msgspec.structs import replace

from onbeat._core.definitions import Controls, Definition, Manifest, decode
from onbeat._core.errors import ConfigError, pluralize
from onbeat._core.operations import Membership
from onbeat._core.records import HISTORY_BUCKET, LAST_TRIM_KEY, KvEntry, Node, Run, node_name
from onbeat._core.time import HOUR, MINUTE, format_millis
from onbeat._engine import observers
from onbeat._engine.batches import BatchCloser, Sweeper
from onbeat._engine.completer import Completion, OnCompleted, write_completions
from onbeat._engine.crashes import CircuitBreakers
from onbeat._engine.expiry import Expirer
from onbeat._engine.listeners import CatalogWatcher, EventDispatcher
from onbeat._engine.service import IDLE, Service, log
from onbeat._engine.state import NodeLease, NodeState
from onbeat._policy import crashes, retention, transitions
from onbeat._policy.backups import Turn, backup_turns
from onbeat._policy.deploys import lapsed_manifests
from onbeat._shared import catalog
from onbeat._shared.steps import delete_steps
from onbeat.events import NodeDied
from onbeat.stores.protocols import all_jobs

_NODE_BATCH = 500
_PRUNE_BATCH = 1000
_RECORDS_BETWEEN_COMPACTIONS = 10_000

# In seconds.
_RETRY_REAPING = 0.1
_LONGEST_PRUNE_PAUSE = 30.0
_PAUSE_FOR_FIRING = 0.02
# A compaction costs in proportion to the backlog, so the pause after it is this many times as long.
_COMPACTION_PAUSE_FACTOR = 50

_NEVER_TRIMMED = KvEntry(HISTORY_BUCKET, LAST_TRIM_KEY, None)


class Maintenance(Service):
    """Reaps dead nodes, drops lapsed manifests, ends expired runs and batches, and prunes."""

    name = "maintenance"

    def __init__(
        self,
        node_state: NodeState,
        reaper: "Reaper",
        expirer: Expirer,
        batch_closer: BatchCloser,
        pruner: "Pruner",
        catalog_watcher: CatalogWatcher,
        on_punctual: Callable[[], None],
    ) -> None:
        """`on_punctual` is called when the node stops being a backup."""
        super().__init__(node_state.clock, node_state.outages)
        self._node_state = node_state
        self._reaper = reaper
        self._expirer = expirer
        self._batch_closer = batch_closer
        self._pruner = pruner
        self._sweeper = Sweeper(node_state)
        self._catalog_watcher = catalog_watcher
        self._on_punctual = on_punctual
        self._inspect_at = -math.inf
        self._reported_clock_step = -math.inf
        # The backups' turns, and what they were last worked out from.
        self._members = Membership(0, [], [])
        self._controls: Controls | None = None
        self._turns: dict[tuple[str, str], Turn] = {}

    def step(self) -> float:
        lease = self._node_state.working_lease()
        if not lease:
            return IDLE
        self._catalog_watcher.check()
        if is_routine := self._clock.monotonic() >= self._inspect_at:
            self._inspect_at = self._inspect_nodes(lease) + self._clock.monotonic()
        self._review_turn(lease)
        delay = min(
            self._expirer.sweep(lease, is_routine),
            self._batch_closer.end_batches(is_routine),
            self._pruner.prune(self._node_state.live_nodes - len(self._turns)),
            self._sweeper.sweep(),
        )
        return max(min(delay, self._inspect_at - self._clock.monotonic()), 0)

    def _inspect_nodes(self, lease: NodeLease) -> float:
        """Do all that depends on the list of nodes. Return the seconds until the next time."""
        node_state, settings = self._node_state, self._node_state.settings
        asked_at = self._clock.monotonic()
        members = node_state.store.members()
        node_state.time.observe(members.now, asked_at)
        node_state.live_nodes = sum(node.state == "alive" for node in members.nodes)
        self._members, self._controls = members, None
        reap_in = self._reaper.reap(members, lease.node.id)
        self._report_clock_step(members.now)
        if not node_state.time_until_steady():
            lapsed = lapsed_manifests(members, settings.retire_after)
            if lapsed and catalog.drop(node_state.store, lapsed):
                log.info("definitions that no node declares any more have lapsed")
            self._forget_old_nodes(members)
        half_a_timeout = settings.node_timeout / 2000
        return min(reap_in, half_a_timeout)

    def _review_turn(self, lease: NodeLease) -> None:
        """Work out whether the node is a backup. A drain or a new job counts at once."""
        node_state = self._node_state
        if node_state.controls is not self._controls:
            self._controls = node_state.controls
            self._turns = backup_turns(self._members, self._controls)
        was_backup = node_state.turn is not None
        node_state.turn = self._turns.get((lease.node.id, lease.node.manifest))
        if was_backup and not node_state.turn:
            self._on_punctual()

    def _forget_old_nodes(self, members: Membership) -> None:
        # The records also tell for how long the cluster has run without a manifest.
        before = members.now - max(HOUR, 2 * self._node_state.settings.retire_after)
        cleared = self._reaper.cleared
        if old := [node.id for node in members.nodes if node.id in cleared and node.seen < before]:
            self._node_state.store.forget_nodes(old[:_NODE_BATCH])

    def _report_clock_step(self, now: int) -> None:
        time = self._node_state.time
        if time.stepped_at == self._reported_clock_step:
            return
        jobs = all_jobs(self._node_state.store) if time.stepped_by < 0 else ()
        stuck = [job.name for job in jobs if job.cursor > now + MINUTE]
        self._reported_clock_step = time.stepped_at
        log.warning(
            "the store's clock jumped %s %s",
            format_millis(round(abs(time.stepped_by), -2)),
            "ahead" if time.stepped_by > 0 else "back",
        )
        if stuck:
            log.error(
                "%s, such as %r, fired windows that are now in the future, and will wait "
                "for the clock to pass them; `onbeat reset-cursor JOB` resumes one at once",
                pluralize(len(stuck), "job"),
                stuck[0],
            )


class Reaper:
    """Marks the nodes whose leases have run out as dead, and completes the runs that they held."""

    def __init__(
        self,
        node_state: NodeState,
        event_dispatcher: EventDispatcher,
        breakers: CircuitBreakers,
        on_completed: OnCompleted,
    ) -> None:
        self._node_state = node_state
        self._event_dispatcher = event_dispatcher
        self._breakers = breakers
        self._on_completed = on_completed
        # For each other live node: its `seen`, and since when this node has known that value.
        self._sightings: dict[str, tuple[int, float]] = {}
        # Ended nodes that are known to hold nothing.
        self.cleared: set[str] = set()

    def reap(self, members: Membership, own_id: str) -> float:
        """Reap the dead, and return the seconds until another node could next be found dead."""
        node_state, now = self._node_state, self._node_state.clock.monotonic()
        others = [node for node in members.nodes if node.state == "alive" and node.id != own_id]
        self._sightings = {node.id: self._sighting(node, now) for node in others}
        ended = [node.id for node in members.nodes if node.state != "alive"]
        delay = math.inf
        awaits_reaping = False
        for node in others:
            lease_left = self._lease_left(node, members.now, now)
            if wait := max(lease_left, node_state.time_until_steady()):
                delay = min(delay, wait)
                if not lease_left:
                    awaits_reaping = True
            elif self._mark_dead(node):
                ended.append(node.id)
            else:
                # Another reaper may have come first, and be cut off before it completes the runs.
                delay = min(delay, _RETRY_REAPING)
        self._clear(ended, members)
        node_state.awaits_reaping = awaits_reaping
        return delay

    def _sighting(self, node: Node, now: float) -> tuple[int, float]:
        seen, since = self._sightings.get(node.id, (node.seen, now))
        return node.seen, (since if seen == node.seen else now)

    def _lease_left(self, node: Node, store_now: int, now: float) -> float:
        """Seconds until the node's lease runs out, unless it is renewed."""
        by_the_store = (node.seen + node.timeout - store_now) / 1000
        # The store's clock may have stepped back since the node's last renewal.
        _, unchanged_since = self._sightings[node.id]
        by_watching = unchanged_since + node.timeout / 1000 - now
        return max(min(by_the_store, by_watching), 0)

    def _mark_dead(self, node: Node) -> bool:
        """Return whether the mark was made. It is not if the node has renewed or ended since."""
        if not self._node_state.store.end_node(node.id, "dead", node.seen):
            return False
        log.warning("node %s is dead: it has not renewed its lease", node.id)
        self._event_dispatcher.publish([NodeDied(node=node_name(node.id), node_id=node.id)])
        return True

    def _clear(self, ended: list[str], members: Membership) -> None:
        """Complete the runs of the ended nodes that may still hold any.

        Whoever marked a node dead may have died before completing its runs, so every node checks.
        """
        uncleared = [node_id for node_id in ended if node_id not in self.cleared]
        still_holding: set[str | None] = set()
        for start in range(0, len(uncleared), _NODE_BATCH):
            still_holding |= self._complete_runs(uncleared[start : start + _NODE_BATCH], members)
        left = {node.id for node in members.nodes if node.state == "left"}
        if not left.issuperset(uncleared):
            # Even with no runs to show for a death: another reaper may have counted it.
            self._breakers.invalidate()
        self.cleared = set(ended) - still_holding

    def _complete_runs(self, node_ids: list[str], members: Membership) -> set[str | None]:
        """Complete the runs that these nodes hold, and return the nodes that still hold some."""
        store = self._node_state.store
        if not (runs := store.running(node_ids)):
            return set()
        manifests = store.catalog().manifests
        runs_by_node = defaultdict(list)
        for run in runs:
            runs_by_node[run.node].append(run)
        dead = [node for node in members.nodes if node.id in runs_by_node]
        completions = []
        for node in dead:
            held, manifest = runs_by_node[node.id], manifests.get(node.manifest, {})
            blames = crashes.assess_death(node, held, members, self._node_state.random.random())
            for run, blame in zip(held, blames, strict=True):
                chance, now = self._node_state.random.random(), self._node_state.time.now()
                completions.append(completion_after_death(run, blame, manifest, now, chance))
        self._breakers.record_deaths(dead, runs)
        results = write_completions(store, completions)
        self._on_completed(results.written)
        manifest_ids = {node.id: node.manifest for node in dead}
        for run, outcome in ((each.run, each.outcome) for each in results.written):
            if observers.observers:
                manifest = manifests.get(manifest_ids[run.node or ""], {})
                observers.reaped(run, _definition_in(manifest, run.job) or Definition({}), outcome)
            fate = "will start again" if outcome.state == "pending" else f"is {outcome.state}"
            log.warning("run %s of %s %s, because its node died", outcome.id, outcome.job, fate)
        return {each.run.node for each in results.unstorable}


def completion_after_death(
    run: Run,
    blame: crashes.DeathAssessment,
    manifest: Manifest,
    now: int,
    chance: float,
    *,
    may_retry: bool = True,
) -> Completion:
    """Decide by the dead node's own manifest, since others may declare the job otherwise."""
    definition = _definition_in(manifest, run.job) or Definition({})
    run = transitions.as_declared(run, partial(_definition_in, manifest))
    retry_in = transitions.delay_after_interruption(definition, run, chance) if may_retry else None
    outcome = transitions.orphaned(run, now, retry_in, blame)
    # Its last log lines may tell why. Any other output would be that of an earlier attempt.
    return Completion(run, replace(outcome, output=run.output if definition.keep_logs else None))


def _definition_in(manifest: Manifest, job: str) -> Definition | None:
    """The job's definition. None if the node had given the job up, or is too new to be read."""
    try:
        found = decode(manifest[job], Definition)
        return decode(manifest[found.alias_of], Definition) if found.alias_of else found
    except (KeyError, ConfigError):
        return None


class Pruner:
    """Keeps the history within its age and its size, a small batch at a time.

    Old runs are pruned. To trim the history to its size takes three kinds of step: count it, pick
    a page of the runs that are too many, and delete those.
    """

    def __init__(self, node_state: NodeState) -> None:
        self._node_state = node_state
        self._lock = Lock()
        self._finished_since_compaction = 0
        self._compact_from = -math.inf
        self._prune_at = -math.inf
        # The history's runs and bytes at the last count, and when the next one is due.
        self._size = self._bytes = 0
        self._count_at = -math.inf
        self._is_count_wanted = False
        # A trim goes through the history once, from its oldest run. This is how far it has got.
        self._excess: retention.Excess = Counter()
        self._since = 0
        self._to_delete: list[str] = []
        # The entry that each deletion swaps, so that two nodes do not trim at once.
        self._last_trim = _NEVER_TRIMMED

    def on_written(self, runs: Iterable[Run]) -> bool:
        """From any thread: count runs that this node has written. True if there is now work to do.

        Each finished run has a small chance of bringing the next count forward.
        """
        node_state = self._node_state
        finished = len([run for run in runs if run.state != "pending"])
        chance = finished * retention.count_chance(self._size, node_state.settings.history_limit)
        with self._lock:
            self._finished_since_compaction += finished
            should_count = node_state.random.random() < chance
            self._is_count_wanted |= should_count
            return should_count or self._should_compact()

    def prune(self, punctual_nodes: int) -> float:
        """Do a batch of each kind of work that is due, and return the seconds until more is.

        `punctual_nodes` is how many nodes share the chores that go by the clock.
        """
        should_compact = self._should_compact()
        has_work = should_compact or not self._due_in()
        if has_work and self._must_make_way():
            return _PAUSE_FOR_FIRING
        if should_compact:
            self._finished_since_compaction = 0
            self._compact()
        # A store clock that has jumped ahead would make the whole history look old.
        if not self._node_state.time_until_steady():
            self._prune_by_age()
            self._trim(punctual_nodes)
        return self._due_in()

    def _should_compact(self) -> bool:
        is_worth_it = self._finished_since_compaction >= _RECORDS_BETWEEN_COMPACTIONS
        return is_worth_it and self._node_state.clock.monotonic() >= self._compact_from

    def _compact(self) -> None:
        clock = self._node_state.clock
        began = clock.monotonic()
        self._node_state.store.compact()
        ended = clock.monotonic()
        pause = (ended - began) * _COMPACTION_PAUSE_FACTOR
        self._compact_from = ended + min(pause, _LONGEST_PRUNE_PAUSE)

    def _due_in(self) -> float:
        is_trimming = self._excess or self._to_delete or self._is_count_wanted
        due_in = 0 if is_trimming else self._time_until(min(self._prune_at, self._count_at))
        return max(due_in, self._node_state.time_until_steady())

    def _time_until(self, chore_at: float) -> float:
        """Seconds until a chore that goes by the clock. A backup leaves those to other nodes."""
        node_state = self._node_state
        return math.inf if node_state.turn else max(chore_at - node_state.clock.monotonic(), 0)

    def _must_make_way(self) -> bool:
        """Whether a window is about to be fired, or has just been."""
        throttle, now = self._node_state.firing_throttle, self._node_state.time.now()
        return throttle.is_on(now) and not throttle.is_on_too_long(now)

    def _prune_by_age(self) -> None:
        node_state, history = self._node_state, self._node_state.settings.history
        if self._time_until(self._prune_at):
            return
        now = node_state.clock.monotonic()
        deleted = node_state.store.prune_history(node_state.time.now() - history, _PRUNE_BATCH)
        if max(deleted, node_state.store.prune_limit_entries(_PRUNE_BATCH)) < _PRUNE_BATCH:
            half_the_history = history / 2000
            self._prune_at = now + min(max(half_the_history, 1), _LONGEST_PRUNE_PAUSE)

    def _trim(self, punctual_nodes: int) -> None:
        if self._to_delete:
            self._delete()
        elif self._excess:
            self._pick()
        elif self._is_count_wanted or not self._time_until(self._count_at):
            self._count(punctual_nodes)

    def _count(self, punctual_nodes: int) -> None:
        store, settings = self._node_state.store, self._node_state.settings
        cost = max(self._size, self._bytes // retention.BYTES_PER_COUNTED_RUN)
        pause = retention.pause_between_counts(cost, punctual_nodes)
        # Set first, so that a count which the store cannot finish is not asked for without end.
        self._count_at = self._node_state.clock.monotonic() + pause
        self._is_count_wanted = False
        entries = store.kv_entries(HISTORY_BUCKET, LAST_TRIM_KEY, 1)
        self._last_trim = entries[0] if entries else _NEVER_TRIMMED
        groups = store.history_groups()
        self._size = sum(group.size for group in groups)
        self._bytes = sum(group.bytes for group in groups)
        self._since = 0
        self._excess = retention.excess(groups, settings.history_limit)
        self._excess |= retention.excess_in_bytes(groups, settings.history_bytes)

    def _pick(self) -> None:
        before = self._node_state.time.now() - retention.KEPT_AT_LEAST
        page = self._node_state.store.finished(self._since, before, _PRUNE_BATCH)
        self._to_delete = retention.pick(page, self._excess)
        if len(page) < _PRUNE_BATCH:
            self._excess.clear()
        else:
            self._since = page[-1].at + 1

    def _delete(self) -> None:
        store = self._node_state.store
        mark = replace(self._last_trim, text=f"{self._node_state.random.getrandbits(64):x}")
        if store.swap_kv(self._last_trim, [mark]):
            self._last_trim = mark
            store.delete_history(self._to_delete[:_PRUNE_BATCH])
            delete_steps(store, self._to_delete[:_PRUNE_BATCH])
            del self._to_delete[:_PRUNE_BATCH]
        else:
            # Another node has trimmed since the count, and both together would take too much.
            self._excess.clear()
            self._to_delete.clear()

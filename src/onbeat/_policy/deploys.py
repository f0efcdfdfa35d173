"""Which definition of each job is in force, given what nodes declare and operators decide.

A *manifest* is the set of jobs that a node declares. During a deploy there are several, and
`reconcile` works out each job's stored definition from all of them. A manifest that no node has had
for a while lapses, and the jobs that only it declared retire.

*Stored jobs* are defined in the store. They are the entries of one more manifest, which no node has
and which never lapses, and they give way to any job that code declares. A node that may run one
lists it in its own manifest too, but only to get its runs: that entry decides nothing.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from onbeat._core.actions import referenced_names
from onbeat._core.definitions import (
    Controls,
    Definition,
    JobControls,
    Manifest,
    PausePeriod,
    SkippedRange,
    StoredDefinition,
    decode,
    encode,
    fingerprint,
    names_in,
    read_header,
)
from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.operations import JobChange, Membership
from onbeat._core.placement import ANYWHERE
from onbeat._core.records import Job, Node
from onbeat._policy.disabled_shards import renumbered
from onbeat._policy.misfire import CHANGED, PAUSED, RETIRED
from onbeat._policy.shard_state import with_first_parameters

# Begins the id of the stored jobs' manifest.
_STORED_PREFIX = "stored-"

# How many of a job's former definitions are still known to be old when a node brings one back.
_REMEMBERED = 16


class Reconciliation(NamedTuple):
    """What must be written to the catalog: the jobs that change, and the controls as a whole."""

    changes: list[JobChange]
    controls: Controls


def reconcile(
    jobs: Mapping[str, Job],
    manifests: Iterable[Manifest],
    controls: Controls,
    chosen: Mapping[str, JobControls],
    now: int,
) -> Reconciliation:
    """Put each job under its newest declared definition, or retire it if it has none.

    `jobs` are the store's records. `chosen` replaces the controls of some jobs.
    """
    reconciler = _Reconciler(jobs, manifests, controls, chosen, now)
    definitions = {}
    changes = []
    # Thousands of jobs may have the same stored definition, and so share one copy of its text.
    texts: dict[str, str] = {}
    for name in sorted(reconciler.newest):
        stored, source = reconciler.resolve(name)
        if before := reconciler.old.get(source):
            stored = with_first_parameters(before, stored)
        definitions[name] = stored
        if stored != reconciler.old.get(name):
            text = encode(stored)
            change = JobChange(
                name,
                texts.setdefault(text, text),
                wake_at=None if stored.retired else now,
                cursor=None if name in jobs else now,
                cursor_from=None if source == name else source,
            )
            changes.append(change)
    return Reconciliation(changes, _with_digest(controls, definitions, reconciler.new_names))


class _Reconciler:
    """The view of all jobs from which `reconcile` works out each one's stored definition."""

    def __init__(
        self,
        jobs: Mapping[str, Job],
        manifests: Iterable[Manifest],
        controls: Controls,
        chosen: Mapping[str, JobControls],
        now: int,
    ) -> None:
        self._jobs = jobs
        self._controls = controls
        self._chosen = chosen
        self._now = now
        self._declared, alias_claims = _declarations(manifests)
        # What the store has now.
        self.old = {
            name: stored for name, job in jobs.items() if (stored := stored_definition_of(job))
        }
        # Each job under its newest definition, or retired, before aliases and controls apply.
        self.newest = {
            name: replace(stored, retired=True, alias_of=None) for name, stored in self.old.items()
        }
        for name, definitions in self._declared.items():
            self.newest[name] = _newest_definition(self.old.get(name), definitions, now)
        # From each alias to its job, and from each job to its aliases.
        adopted = {name: self.newest[name].adopted for name in self._declared}
        self.new_names = _resolve_aliases(alias_claims, adopted)
        self._aliases: dict[str, list[str]] = defaultdict(list)
        for alias, name in sorted(self.new_names.items()):
            self._aliases[name].append(alias)
        # From each job to those that name it in `after`.
        self._downstream: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self._declared.keys() - self.new_names.keys()):
            upstreams = names_in(read_header(self.newest[name].definition).after)
            for upstream in {self.new_names.get(each, each) for each in upstreams}:
                self._downstream[upstream].append(name)

    def resolve(self, name: str) -> tuple[StoredDefinition, str]:
        """A job's new stored definition, and the name of the record whose cursor it keeps."""
        stored = self.newest[name]
        if name in self.new_names:
            alias_of = self.new_names[name]
            return replace(stored, retired=False, alias_of=alias_of, controls=JobControls()), name
        if stored.retired:
            controls = self._chosen.get(name, stored.controls)
            return renumbered(stored, replace(stored, controls=controls)), name
        return self._resolve_declared(name, stored)

    def _resolve_declared(
        self, name: str, stored: StoredDefinition
    ) -> tuple[StoredDefinition, str]:
        predecessors = self._predecessors(name)
        source = predecessors[0] if predecessors else name
        own_controls = self._controls_of(name, predecessors, source)
        group = read_header(stored.definition).group or ""
        paused = own_controls.pause or self._controls.groups.get(group) or self._controls.everything
        stored = replace(
            stored,
            controls=own_controls,
            paused=paused,
            downstream=tuple(self._downstream[name]),
            old_names=self._old_names(name, predecessors),
        )
        if before := self.old.get(source):
            # The disabled shards may be those of another of its names, and go by that one's list.
            records = (self.old[each] for each in predecessors)
            numbering = next((each for each in records if each.controls.disabled), before)
            stored = replace(
                renumbered(before if name in self._chosen else numbering, stored),
                skipped_range=_skipped_range(before, stored, self._jobs[source].cursor, self._now),
                last_pause=_last_pause(before, stored, self._now),
            )
        return stored, source

    def _predecessors(self, name: str) -> list[str]:
        """The records that were this job until now, the one whose cursor it keeps first."""
        old, names = self.old, [name, *self._aliases[name]]
        # After a rollback, the job is under the name that it was redirected to.
        if name in old and (new_name := old[name].alias_of):
            names.append(new_name)
        # Active before retired, then its own name, then the furthest cursor.
        return sorted(
            (each for each in names if each in old and not old[each].alias_of),
            key=lambda each: (old[each].retired, each != name, -self._jobs[each].cursor),
        )

    def _controls_of(self, name: str, predecessors: list[str], source: str) -> JobControls:
        """What an operator has just chosen for the job, or else what its predecessors had."""
        if name in self._chosen:
            return self._chosen[name]
        # A rollback has passed their controls on already, and those may have changed since.
        passed_on = self.old[source].old_names if source in self.old else ()
        return _inherited_controls(
            [self.old[each].controls for each in predecessors if each not in passed_on]
        )

    def _old_names(self, name: str, predecessors: list[str]) -> tuple[str, ...]:
        """The job's old names. One stays after its alias has gone, unless another job takes it."""
        names = {*self._aliases[name], *predecessors}
        for predecessor in predecessors:
            names.update(self.old[predecessor].old_names)
        names.discard(name)
        return tuple(sorted(each for each in names if self._owner(each) in (name, None)))

    def _owner(self, name: str) -> str | None:
        """The job that has this name now, as its own or as an alias."""
        if name in self.new_names:
            return self.new_names[name]
        return name if name in self._declared else None


def stored_definition_of(job: Job) -> StoredDefinition | None:
    """A job's stored definition. An unreadable one gives None, so the next deploy repairs it."""
    with suppress(ConfigError):
        return decode(job.stored_definition, StoredDefinition)
    return None


def _declarations(
    manifests: Iterable[Manifest],
) -> tuple[dict[str, dict[str, str]], dict[str, set[str]]]:
    """Each job's definitions by fingerprint, and the jobs that call each name their alias."""
    declared: dict[str, dict[str, str]] = defaultdict(dict)
    claims: dict[str, set[str]] = defaultdict(set)
    for manifest in manifests:
        for name, definition in manifest.items():
            if target := read_header(definition).alias_of:
                claims[name].add(target)
            else:
                declared[name][fingerprint(definition)] = definition
    return dict(declared), dict(claims)


def _newest_definition(
    old: StoredDefinition | None, declared: dict[str, str], now: int
) -> StoredDefinition:
    """A job under the newest of its declared definitions, by when the store first saw each.

    So a node of an older release that restarts does not bring its definition back.
    """
    seen = list(dict.fromkeys([*(old.seen if old else ()), *declared]))
    remembered = tuple(each for each in seen if each in declared or each in seen[-_REMEMBERED:])
    newest = next(declared[each] for each in reversed(seen) if each in declared)
    adopted = old.adopted if old and old.definition == newest else now
    return StoredDefinition(newest, remembered, adopted)


def _resolve_aliases(claims: Mapping[str, set[str]], adopted: Mapping[str, int]) -> dict[str, str]:
    """From each old name to the job that has it now.

    `claims` has the jobs that call each name their alias, and `adopted` when each job's definition
    came into force. Where jobs claim each other, as while a rename is undone, the newest stays.
    """

    def recency(name: str) -> tuple[int, str]:
        return adopted.get(name, 0), name

    new_names = {}
    for name in claims:
        # Follow the claims until they end, or come round to a name for the second time.
        path = [name]
        while path[-1] in claims and path.count(path[-1]) == 1:
            path.append(max(claims[path[-1]], key=recency))
        end_or_cycle = path[path.index(path[-1]) :]
        new_name = max(end_or_cycle, key=recency)
        if new_name != name:
            new_names[name] = new_name
    return new_names


def _inherited_controls(controls: list[JobControls]) -> JobControls:
    """Each kind of control from the first of these that has it."""
    return JobControls(
        next((each.pause for each in controls if each.pause), None),
        next((each.override for each in controls if each.override), None),
        next((each.placement_override for each in controls if each.placement_override), None),
        next((each.disabled for each in controls if each.disabled), ()),
        next((each.limits_override for each in controls if each.limits_override), None),
        next((each.paused_partitions for each in controls if each.paused_partitions), {}),
        next((each.disabled_absent for each in controls if each.disabled_absent), ()),
    )


def _skipped_range(
    old: StoredDefinition, new: StoredDefinition, cursor: int, now: int
) -> SkippedRange | None:
    """The windows to pass over, as a changed, restored or resumed schedule starts from now."""
    before, after = _schedule_in_force(old), _schedule_in_force(new)
    resumed = old.paused and not new.paused
    if before is None or (before == after and not old.retired and not resumed):
        return old.skipped_range
    if old.skipped_range and cursor < old.skipped_range.until:
        return replace(old.skipped_range, until=now)
    if old.retired:
        return SkippedRange(before, now, RETIRED)
    if old.paused:
        return SkippedRange(before, now, PAUSED, old.paused.at)
    return SkippedRange(before, now, CHANGED, now)


def _last_pause(old: StoredDefinition, new: StoredDefinition, now: int) -> PausePeriod | None:
    """The pause or retirement that ends with this change, or else the one before."""
    if old.retired:
        return PausePeriod(0, now, RETIRED)
    if old.paused and not new.paused:
        return PausePeriod(old.paused.at, now, PAUSED)
    return old.last_pause


def _schedule_in_force(stored: StoredDefinition) -> dict[str, Any] | None:
    declared = read_header(stored.definition).schedule
    return declared and stored.schedule_over(declared)


def _with_digest(
    controls: Controls, definitions: dict[str, StoredDefinition], new_names: dict[str, str]
) -> Controls:
    """The controls, with their digest of the stored definitions brought up to date."""
    paused_jobs, last_pauses, hooks, placements = set(), {}, {}, {}
    limits, paused_partitions = {}, {}
    for name, stored in definitions.items():
        if stored.retired or stored.alias_of:
            continue
        declared = read_header(stored.definition)
        if stored.paused:
            paused_jobs.update([name, *stored.old_names])
        if stored.last_pause and not declared.schedule:
            last_pauses[name] = stored.last_pause
        if declared.hooks:
            hooks[name] = declared.hooks
        if (placement := stored.placement_over(declared.placement)) != ANYWHERE:
            if isinstance(placement.shards, tuple):
                placement = replace(placement, shards=placement.count)
            placements[name] = placement
        if override := stored.controls.limits_override:
            limits[name] = override.limits
        if stored.controls.paused_partitions:
            paused_partitions[name] = tuple(sorted(stored.controls.paused_partitions))
    return replace(
        controls,
        paused_jobs=frozenset(paused_jobs),
        last_pauses=last_pauses,
        hooks=hooks,
        new_names=new_names,
        placements=placements,
        limits=limits,
        paused_partitions=paused_partitions,
    )


def lapsed_manifests(membership: Membership, retire_after: int) -> list[str]:
    """The manifests that no node has had while others ran for `retire_after`.

    Downtime does not count.
    """
    return [manifest for manifest, millis in absences(membership).items() if millis >= retire_after]


def absences(membership: Membership) -> dict[str, int]:
    """For how long the cluster has run without each manifest that no live node has."""
    in_use = {node.manifest for node in membership.nodes if node.state == "alive"}
    last_seen: dict[str, int] = defaultdict(int)
    for node in membership.nodes:
        last_seen[node.manifest] = max(last_seen[node.manifest], node.seen)
    return {
        manifest: _uptime(membership.nodes, last_seen[manifest])
        for manifest in membership.manifests
        if manifest not in in_use and not is_stored(manifest)
    }


def _uptime(nodes: list[Node], since: int) -> int:
    """For how long after `since` at least one node was running."""
    total = 0
    for node in sorted(nodes, key=lambda node: node.started):
        total += max(0, node.seen - max(node.started, since))
        since = max(since, node.seen)
    return total


class StoredJob(Struct, frozen=True, omit_defaults=True):
    """A job that is defined in the store: an entry of the stored jobs' manifest.

    A stored format.
    """

    # As in a jobs file. A node goes by this alone.
    table: dict[str, Any]
    # Encoded, so that the job has a stored definition even with no node.
    definition: str
    # The file that it was imported from. The next import of that file replaces it.
    source: str | None = None

    @property
    def version(self) -> str:
        return version_of(self.table)

    @property
    def aliases(self) -> tuple[str, ...]:
        return read_header(self.definition).aliases

    @property
    def obstacle(self) -> str:
        """Why the job's runs wait, for when no node has taken it on."""
        needs = (
            " and ".join(dict.fromkeys(_permissions_needed(self.table)))
            or "the flags that allow it"
        )
        return f"no live node may run this stored job; start one with {needs}"


def version_of(table: Mapping[str, Any]) -> str:
    """The version of a stored job, which is the fingerprint of its table."""
    return fingerprint(encode(table))


def is_stored(manifest_id: str) -> bool:
    """Whether this is the id of the stored jobs' manifest."""
    return manifest_id.startswith(_STORED_PREFIX)


def stored_manifest(entries: Manifest) -> dict[str, Manifest]:
    """The stored jobs' manifest under its id, or nothing if there are no entries."""
    return {_STORED_PREFIX + fingerprint(encode(entries)): entries} if entries else {}


def stored_entries(manifests: Mapping[str, Manifest]) -> dict[str, str]:
    """Each stored job's encoded `StoredJob`, by name."""
    return {
        name: entry
        for key, manifest in manifests.items()
        if is_stored(key)
        for name, entry in sorted(manifest.items())
    }


@lru_cache(maxsize=16_384)
def read_entry(entry: str) -> StoredJob:
    """Decode a stored job. An unreadable one gets an empty table, which no node runs."""
    with suppress(ConfigError):
        return decode(entry, StoredJob)
    return StoredJob({}, "")


def names_in_code(manifests: Mapping[str, Manifest]) -> set[str]:
    """The names of the jobs that nodes declare in code or files, and their aliases."""
    return {name for manifest in _declared_in_code(manifests) for name in manifest}


def stored_jobs_in_force(manifests: Mapping[str, Manifest]) -> dict[str, StoredJob]:
    """The stored jobs none of whose names is declared in code."""
    if not (entries := stored_entries(manifests)):
        return {}
    taken = names_in_code(manifests)
    jobs = {name: read_entry(entry) for name, entry in entries.items()}
    return {name: job for name, job in jobs.items() if taken.isdisjoint((name, *job.aliases))}


def deciding_manifests(manifests: Mapping[str, Manifest]) -> list[Manifest]:
    """The manifests to give to `reconcile`: what code declares, and the stored jobs in force."""
    jobs = stored_jobs_in_force(manifests)
    aliases = {
        alias: encode(Definition({}, alias_of=name))
        for name, job in jobs.items()
        for alias in job.aliases
    }
    return [
        *_declared_in_code(manifests),
        aliases | {name: job.definition for name, job in jobs.items()},
    ]


def _declared_in_code(manifests: Mapping[str, Manifest]) -> list[Manifest]:
    return [
        {name: each for name, each in manifest.items() if not read_header(each).stored}
        for key, manifest in manifests.items()
        if not is_stored(key)
    ]


def _permissions_needed(table: Mapping[str, Any]) -> Iterator[str]:
    """What a node needs, in an operator's words, before it may run this table."""
    hooks = [table[key] for key in ("before_window", "after_window") if key in table]
    for action in (table, *hooks):
        if not isinstance(action, dict) or "command" in action:
            yield "--allow-commands"
        elif "http" in action:
            yield "--allow-http for its URL"
            yield from (f"--allow-env {name}" for name in referenced_names(encode(action["http"])))
        if isinstance(action, dict) and "user" in action:
            yield f"the right to run as {short_repr(action['user'])}"

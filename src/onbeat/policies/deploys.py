"""Which definition of each job is in force, given what the nodes declare."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from onbeat.model.definitions import Gap, Manifest, Plan, decode, encode, fingerprint
from onbeat.model.errors import ConfigError
from onbeat.model.operations import JobChange, Members
from onbeat.model.records import Job, Node

# How many of a job's former definitions are still known to be old when a node brings one back.
_REMEMBERED = 16


class _Scheduled(Struct):
    """The part of a definition that every release can read."""

    schedule: dict[str, object]


def job_changes(
    jobs: Mapping[str, Job], manifests: Iterable[Manifest], now: int
) -> list[JobChange]:
    """Put each job under the newest definition in these manifests, or retire it if it has none."""
    declared: dict[str, dict[str, str]] = defaultdict(dict)
    for manifest in manifests:
        for name, definition in manifest.items():
            declared[name][fingerprint(definition)] = definition
    changes = []
    for name in sorted(declared.keys() | jobs.keys()):
        job = jobs.get(name)
        old = _plan_of(job)
        if name in declared:
            plan = _newest(old, declared[name], job.cursor if job else now, now)
            if plan != old:
                changes.append(JobChange(name, encode(plan), now, None if job else now))
        elif old and not old.retired:
            changes.append(JobChange(name, encode(replace(old, retired=True)), None))
    return changes


def lapsed_manifests(members: Members, retire_after: int) -> list[str]:
    """Those that no node has had while others ran for `retire_after`. Downtime does not count."""
    in_use = {node.manifest for node in members.nodes if node.state == "alive"}
    last_seen: dict[str, int] = defaultdict(int)
    for node in members.nodes:
        last_seen[node.manifest] = max(last_seen[node.manifest], node.seen)
    return [
        manifest
        for manifest in members.manifests
        if manifest not in in_use and _uptime(members.nodes, last_seen[manifest]) >= retire_after
    ]


def _uptime(nodes: list[Node], since: int) -> int:
    """For how long after `since` at least one node was running."""
    total = 0
    for node in sorted(nodes, key=lambda node: node.started):
        total += max(0, node.seen - max(node.started, since))
        since = max(since, node.seen)
    return total


def _plan_of(job: Job | None) -> Plan | None:
    """An unreadable plan counts as none, so the next deploy repairs it."""
    with suppress(ConfigError):
        return decode(job.plan, Plan) if job else None
    return None


def _newest(old: Plan | None, declared: dict[str, str], cursor: int, now: int) -> Plan:
    seen = list(dict.fromkeys([*(old.seen if old else ()), *declared]))
    remembered = tuple(each for each in seen if each in declared or each in seen[-_REMEMBERED:])
    definition = declared[next(each for each in reversed(seen) if each in declared)]
    return Plan(definition, remembered, _gap(old, definition, cursor, now) if old else None)


def _gap(old: Plan, definition: str, cursor: int, now: int) -> Gap | None:
    """A changed or revived schedule starts from the present."""
    before, after = _schedule(old.definition), _schedule(definition)
    if before is None or (before == after and not old.retired):
        return old.gap
    if old.gap and cursor < old.gap.until:
        return replace(old.gap, until=now)
    return Gap(before, now, "the job was retired" if old.retired else "the schedule changed")


def _schedule(definition: str) -> dict[str, object] | None:
    with suppress(ConfigError):
        return decode(definition, _Scheduled).schedule
    return None

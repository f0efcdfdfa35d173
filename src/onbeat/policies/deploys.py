"""Which definition of each job is in force, given what nodes declare and operators decide."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from onbeat.model.controls import Choices, Controls, Lull
from onbeat.model.definitions import Gap, Manifest, Plan, decode, encode, fingerprint
from onbeat.model.errors import ConfigError
from onbeat.model.operations import JobChange
from onbeat.model.placement import ANYWHERE
from onbeat.model.records import Job
from onbeat.policies.aliases import redirects
from onbeat.policies.outlines import outline
from onbeat.policies.windows import PAUSED, RETIRED

# How many of a job's former definitions are still known to be old when a node brings one back.
_REMEMBERED = 16


class Revision(NamedTuple):
    changes: list[JobChange]
    controls: Controls


def revise(
    jobs: Mapping[str, Job],
    manifests: Iterable[Manifest],
    controls: Controls,
    chosen: Mapping[str, Choices],
    now: int,
) -> Revision:
    """Put each job under its newest declared definition, or retire it if it has none.

    `chosen` replaces the choices of some jobs.
    """
    declared, claims = _declarations(manifests)
    old = {name: plan for name, job in jobs.items() if (plan := plan_of(job))}
    plans = {name: replace(plan, retired=True, alias_of=None) for name, plan in old.items()}
    plans |= {name: _newest(old.get(name), each, now) for name, each in declared.items()}
    targets = redirects(claims, {name: plans[name].adopted for name in declared})
    former_names, downstream = defaultdict(list), defaultdict(list)
    for alias, target in sorted(targets.items()):
        former_names[target].append(alias)
    for name in sorted(declared.keys() - targets.keys()):
        if after := outline(plans[name].definition).after:
            downstream[targets.get(after, after)].append(name)

    changes = []
    # Thousands of jobs may have the same plan, and so share one copy of its text.
    texts: dict[str, str] = {}
    for name, plan in sorted(plans.items()):
        source = name
        if name in targets:
            plan = replace(plan, retired=False, alias_of=targets[name], choices=Choices())
        elif plan.retired:
            plan = replace(plan, choices=chosen.get(name, plan.choices))
        else:
            forebears = _forebears(name, former_names[name], old, jobs)
            source = forebears[0] if forebears else name
            # A rollback has passed their choices on already, and those may have changed since.
            spent = old[source].former if source in old else ()
            inherited = _inherited([old[each].choices for each in forebears if each not in spent])
            choices = chosen.get(name) or inherited
            plan = _steered(plan, choices, controls, tuple(downstream[name]))
            if source in old:
                gap = _gap(old[source], plan, jobs[source].cursor, now)
                plan = replace(plan, gap=gap, lull=_lull(old[source], plan, now))
            # A name stays former after its alias has gone, unless a job takes it again.
            names = {
                *former_names[name],
                *forebears,
                *(n for f in forebears for n in old[f].former),
            }
            former = (n for n in names if targets.get(n, n if n in declared else name) == name)
            plan = replace(plan, former=tuple(sorted(set(former) - {name})))
        plans[name] = plan
        if plan != old.get(name):
            wake_at, cursor = None if plan.retired else now, None if name in jobs else now
            heir_of = None if source == name else source
            text = encode(plan)
            changes.append(JobChange(name, texts.setdefault(text, text), wake_at, cursor, heir_of))
    return Revision(changes, _with_digest(controls, plans, targets))


def _with_digest(controls: Controls, plans: dict[str, Plan], heirs: dict[str, str]) -> Controls:
    held, lulls, hooks, placements = set(), {}, {}, {}
    for name, plan in plans.items():
        if plan.retired or plan.alias_of:
            continue
        declared = outline(plan.definition)
        if plan.paused:
            held.update([name, *plan.former])
        if plan.lull and not declared.schedule:
            lulls[name] = plan.lull
        if declared.hooks:
            hooks[name] = declared.hooks
        if (placement := plan.placement_over(declared.placement)) != ANYWHERE:
            counted = isinstance(placement.shards, tuple)
            placements[name] = replace(placement, shards=placement.count) if counted else placement
    return replace(
        controls, held=frozenset(held), lulls=lulls, hooks=hooks, heirs=heirs, placements=placements
    )


def plan_of(job: Job) -> Plan | None:
    """An unreadable plan counts as none, so the next deploy repairs it."""
    with suppress(ConfigError):
        return decode(job.plan, Plan)
    return None


def _declarations(
    manifests: Iterable[Manifest],
) -> tuple[dict[str, dict[str, str]], dict[str, set[str]]]:
    """Each job's definitions by fingerprint, and the jobs that call each name their alias."""
    declared: dict[str, dict[str, str]] = defaultdict(dict)
    claims: dict[str, set[str]] = defaultdict(set)
    for manifest in manifests:
        for name, definition in manifest.items():
            if target := outline(definition).alias_of:
                claims[name].add(target)
            else:
                declared[name][fingerprint(definition)] = definition
    return dict(declared), dict(claims)


def _newest(old: Plan | None, declared: dict[str, str], now: int) -> Plan:
    seen = list(dict.fromkeys([*(old.seen if old else ()), *declared]))
    remembered = tuple(each for each in seen if each in declared or each in seen[-_REMEMBERED:])
    definition = declared[next(each for each in reversed(seen) if each in declared)]
    return Plan(
        definition, remembered, old.adopted if old and old.definition == definition else now
    )


def _forebears(
    name: str, former_names: list[str], old: Mapping[str, Plan], jobs: Mapping[str, Job]
) -> list[str]:
    """The records that were this job until now, the one whose cursor it keeps first."""
    # After a rollback, the job is under the name that it was redirected to.
    heir = old[name].alias_of if name in old else None
    names = [name, *former_names, *([heir] if heir else [])]
    return sorted(
        (each for each in names if each in old and not old[each].alias_of),
        key=lambda each: (old[each].retired, each != name, -jobs[each].cursor),
    )


def _inherited(choices: list[Choices]) -> Choices:
    return Choices(
        next((each.pause for each in choices if each.pause), None),
        next((each.override for each in choices if each.override), None),
        next((each.relocation for each in choices if each.relocation), None),
        next((each.disabled for each in choices if each.disabled), ()),
    )


def _steered(plan: Plan, choices: Choices, controls: Controls, downstream: tuple[str, ...]) -> Plan:
    group = outline(plan.definition).group or ""
    paused = choices.pause or controls.groups.get(group) or controls.everything
    return replace(plan, choices=choices, paused=paused, downstream=downstream)


def _gap(old: Plan, new: Plan, cursor: int, now: int) -> Gap | None:
    """A schedule that was changed, revived or resumed starts from the present."""
    before, after = _schedule(old), _schedule(new)
    resumed = old.paused and not new.paused
    if before is None or (before == after and not old.retired and not resumed):
        return old.gap
    if old.gap and cursor < old.gap.until:
        return replace(old.gap, until=now)
    if old.retired:
        return Gap(before, now, RETIRED)
    if old.paused:
        return Gap(before, now, PAUSED, old.paused.at)
    return Gap(before, now, "the schedule changed", now)


def _lull(old: Plan, new: Plan, now: int) -> Lull | None:
    if old.retired:
        return Lull(0, now, RETIRED)
    return Lull(old.paused.at, now, PAUSED) if old.paused and not new.paused else old.lull


def _schedule(plan: Plan) -> dict[str, Any] | None:
    declared = outline(plan.definition).schedule
    return declared and plan.schedule_over(declared)

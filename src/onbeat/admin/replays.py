"""Making finished runs pending again, without letting a shard overlap itself."""

from collections import defaultdict

from msgspec.structs import replace

from onbeat.admin.base import AdminBase
from onbeat.model.durations import SECOND
from onbeat.model.errors import ConfigError
from onbeat.model.memos import HOOK_SLOT
from onbeat.model.operations import Post
from onbeat.model.placement import PER_NODE
from onbeat.model.records import Job, Run
from onbeat.policies import outcomes
from onbeat.policies.memos import read_memo, read_terms
from onbeat.policies.rules import Rules, read_rules

# Time to take a retry back, should a planner fire its shard at the same moment.
_SECOND_THOUGHTS = SECOND


class Replays(AdminBase):
    def _replay(self, runs: list[Run], *, explain: bool = False) -> int:
        """With `explain`, a part of a window that cannot run again raises the reason."""
        now, whole = self._store.members().now, list[Run]()
        parts: dict[str, list[Run]] = defaultdict(list)
        for run in runs:
            (parts[run.job] if read_terms(run.terms).window else whole).append(run)
        count = len(self._store.revive([outcomes.replayed(run, now) for run in whole]))
        return count + sum(self._replay_parts(each, now, explain) for each in parts.values())

    def _replay_parts(self, runs: list[Run], now: int, explain: bool) -> int:
        store, job = self._store, self._job(runs[0].job)
        rules = read_rules(job.plan)
        slots = {HOOK_SLOT, *range(rules.placement.count), *(run.shard for run in runs)}
        busy, chosen = store.busy_shards(job.name, list(slots)), list[Run]()
        # Hooks make a window one piece, so they allow only one window's runs at a time.
        occupied = bool(rules.definition.hooks and (busy or read_memo(job.memo).windows))
        for run in runs:
            rival = bool(rules.definition.hooks and chosen and chosen[0].due != run.due)
            if not (why := _objection(run, rules, occupied or rival or run.shard in busy)):
                chosen.append(run)
                busy.add(run.shard)
            elif explain:
                raise ConfigError(f"run {run.id} was not retried: {why}")
        again = [outcomes.replayed(run, now) for run in chosen]
        revived = store.revive([replace(run, ready_at=now + _SECOND_THOUGHTS) for run in again])
        if revived and rules.definition.is_exclusive and self._has_fired_since(job):
            for run_id in revived:
                store.cancel(run_id, "its job fired as it was retried; retry it again")
            return 0
        return len(revived)

    def _has_fired_since(self, job: Job) -> bool:
        # The post voids any step that was planned before the retry.
        self._store.post([Post(job.name, "")])
        after = self._job(job.name)
        return (
            after.cursor != job.cursor or read_memo(after.memo).text() != read_memo(job.memo).text()
        )


def _objection(run: Run, rules: Rules, busy: bool) -> str | None:
    terms, shards = read_terms(run.terms), rules.placement.shards
    if terms.hook == "before":
        return "its shards would not follow; use run-now or backfill for the whole window"
    if not rules.definition.is_exclusive:
        return None
    parameters = shards if isinstance(shards, tuple) else ()
    same_split = run.shards == rules.placement.count and (
        terms.parameter == (parameters[run.shard] if parameters else None)
    )
    if not (terms.hook or shards == PER_NODE or same_split):
        return "its job's shards have changed since; use run-now or backfill for the whole window"
    return "it would overlap an unfinished run; try again when that has ended" if busy else None

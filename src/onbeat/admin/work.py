"""Operators' ways to start, stop and repeat runs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice

from onbeat import producer
from onbeat.admin.base import random
from onbeat.admin.paging import LARGEST_PAGE
from onbeat.admin.payloads import checked_payload
from onbeat.admin.replays import Replays
from onbeat.model.durations import Duration
from onbeat.model.errors import ConfigError
from onbeat.model.instants import to_epoch
from onbeat.model.memos import AnyLine, Backfill, Retraction, RunNow
from onbeat.model.names import checked_name, new_run_id
from onbeat.model.operations import CancelResult, Post
from onbeat.model.records import Job, Run, RunState
from onbeat.policies import outcomes
from onbeat.policies.firings import firing_of
from onbeat.policies.memos import effects_of, lines, read_memo
from onbeat.policies.planning import run_now_step
from onbeat.policies.rules import Rules, read_rules
from onbeat.policies.windows import OVERLAP
from onbeat.producer import Key, OnConflict
from onbeat.triggers.schedule import Schedule

_DEAD: tuple[RunState, ...] = ("failed", "lost")
_LONGEST_BACKFILL = 100_000
_MOST_REQUESTS = 100


class Work(Replays):
    def enqueue(
        self,
        task: str,
        arguments: str = "{}",
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        key: Key | None = None,
        priority: int | None = None,
        on_conflict: OnConflict = "replace",
    ) -> str:
        """Enqueue a task that a node has declared, without its code, and return the run's id.

        `arguments` is JSON text: an object by name, or an array. Types are checked when it runs.
        """
        how, job = producer.delivery(delay, at, key, priority, on_conflict), self._job(task)
        definition = read_rules(job.plan).definition
        if definition.schedule:
            raise ConfigError(f"{task!r} is a scheduled job; only a task can be enqueued")
        payload = checked_payload(arguments, task, definition)
        submissions = [producer.submission(job.name, definition, payload, how)]
        return producer.submit(self._store, submissions, {job.name: definition.aliases}, None)[0]

    def run_now(self, job: str) -> str:
        """Run a job once, even if it is paused, and return the run's id.

        If `overlap` rules that out for now, the run is created when the job is idle.
        """
        (stored, rules, _), stamp = self._scheduled(job), self._stamp()
        if rules.definition.continuous and self._store.runs(stored.name, "running", None, 1):
            raise ConfigError(f"job {job!r} is continuous, and is running already")
        request = RunNow(new_run_id(stamp.at, random), stamp.at, f"run now by {stamp.by}")
        step = run_now_step(rules, stored, request)
        firing = firing_of(stored, step, rules.definition, None, stamp.at, random)
        # Only a planner looks for a run under a former name, and places the parts of a window.
        planners_work = rules.plan.former or rules.definition.is_split
        if planners_work or not self._store.fire(None, [firing], OVERLAP).applied:
            self._ask(stored, request)
        self._record(stamp, "run now", stored.name, request.id)
        return request.id

    def backfill(self, job: str, start: datetime, end: datetime | None = None) -> int:
        """Run the job's windows from `start` to before `end`, or up to now. Returns how many.

        They run one at a time, oldest first, whether or not they have run before.
        """
        (stored, rules, schedule), stamp = self._scheduled(job), self._stamp()
        if rules.definition.continuous:
            raise ConfigError(f"job {job!r} is continuous, so its next run finds whatever was left")
        after = to_epoch(start, "start") - 1 + bool(start.microsecond % 1000)
        until = stamp.at if end is None else to_epoch(end, "end") - 1
        if until < after:
            raise ConfigError(f"the backfill from {start.isoformat()} ends before it starts")
        # Later windows are still the schedule's own to fire.
        until = min(until, self._accounted_until(stored, stamp.at))
        count = schedule.count(after, until)
        if count > _LONGEST_BACKFILL:
            raise ConfigError(
                f"{count:,} windows are too many to backfill; take {_LONGEST_BACKFILL:,} or fewer"
            )
        if count:
            request = f"backfill by {stamp.by}"
            self._ask(stored, Backfill(after, until, request, schedule.data, rules.plan.paused))
            self._record(stamp, "backfill", stored.name, f"{count:,} from {start.isoformat()}")
        return count

    def clear_requests(self, job: str) -> bool:
        """Drop the rest of a backfill, and any `run_now` that waits for the job to be idle."""
        stored = self._job(job)
        if not read_memo(stored.memo).requests:
            return False
        self._store.post([Post(stored.name, lines([Retraction()]))])
        self._record(self._stamp(), "clear requests", stored.name)
        return True

    def cancel(self, run_id: str) -> bool:
        """Cancel a pending run, or tell a running one to stop. False if it had already ended."""
        run, stamp = self._run(run_id), self._stamp()
        reason = f"cancelled by {stamp.by}"
        effects = effects_of(outcomes.cancelled(run, stamp.at, reason))
        if self._store.cancel(run.id, reason, effects) is CancelResult.NOT_FOUND:
            return False
        self._record(stamp, "cancel", run.job, run.id)
        return True

    def cancel_key(self, task: str, key: Key) -> CancelResult:
        """Cancel the pending run that has this key, as the task's own `cancel` does."""
        job, text = self._job(task), producer.checked_key(key)
        rules = read_rules(job.plan)
        if rules.schedule:
            raise ConfigError(f"{task!r} is a scheduled job, whose runs have no keys; give a task")
        result = producer.withdraw(self._store, (job.name, *rules.definition.aliases), text, None)
        self._recorded(bool(result), "cancel key", job.name, text)
        return result

    def retry(self, run_id: str) -> bool:
        """Make a failed, lost or cancelled run pending again, with all its retries.

        Returns False if it is in another state, or if its key already has a pending run.
        A shard or hook that cannot safely run again is refused with the reason.
        """
        run = self._run(run_id)
        done = run.state in (*_DEAD, "cancelled") and self._replay([run], explain=True)
        return bool(self._recorded(done, "retry", run.job, run.id))

    def retry_many(self, run_ids: Iterable[str]) -> int:
        """Retry those of these runs that can be, and return how many are pending again."""
        if isinstance(run_ids, str):
            raise ConfigError("run_ids is one id; give a list of them, or use retry()")
        ids = list(islice(run_ids, LARGEST_PAGE + 1))
        if len(ids) > LARGEST_PAGE:
            raise ConfigError(f"over {LARGEST_PAGE:,} runs are too many; retry a job's failed runs")
        by_job: defaultdict[str, list[Run]] = defaultdict(list)
        for run_id in dict.fromkeys(checked_name(each, "run_id") for each in ids):
            if (run := self._store.run(run_id)) and run.state in (*_DEAD, "cancelled"):
                by_job[run.job].append(run)
        counts = ((job, self._replay(runs)) for job, runs in by_job.items())
        return sum(self._recorded(count, "retry runs", job, f"{count:,}") for job, count in counts)

    def retry_failed(self, job: str) -> int:
        """Retry every failed and lost run of a job, and return how many are pending again."""
        count = sum(map(self._replay, self._dead_pages(job)))
        return self._recorded(count, "retry failed", job, f"{count:,}")

    def discard(self, run_id: str) -> bool:
        """Delete a finished run, such as a dead letter. Returns False if it is not finished."""
        run = self._run(run_id)
        return bool(
            self._recorded(self._store.delete_history([run.id]), "discard", run.job, run.id)
        )

    def discard_failed(self, job: str) -> int:
        """Delete every failed and lost run of a job, and return how many."""
        pages = self._dead_pages(job)
        count = sum(self._store.delete_history([run.id for run in page]) for page in pages)
        return self._recorded(count, "discard failed", job, f"{count:,}")

    def _recorded(self, count: int, action: str, job: str, detail: str) -> int:
        if count:
            self._record(self._stamp(), action, job, detail)
        return count

    def _scheduled(self, job: str) -> tuple[Job, Rules, Schedule]:
        stored = self._job(job)
        rules = read_rules(stored.plan)
        if not rules.schedule:
            raise ConfigError(f"{job!r} is a task, and has no windows; enqueue it")
        if rules.plan.retired:
            raise ConfigError(f"job {job!r} is retired, so no node would run it; deploy it again")
        return stored, rules, rules.schedule

    def _accounted_until(self, job: Job, now: int) -> int:
        plan = read_rules(job.plan).plan
        return now if plan.paused else max(job.cursor, plan.gap.until if plan.gap else 0)

    def _ask(self, job: Job, request: AnyLine) -> None:
        if len(read_memo(job.memo).requests) >= _MOST_REQUESTS:
            raise ConfigError(
                f"job {job.name!r} already has {_MOST_REQUESTS} requests waiting; "
                "let them run, or clear them"
            )
        self._store.post([Post(job.name, lines([request]))])

    def _dead_pages(self, job: str) -> Iterator[list[Run]]:
        if not self._store.runs(checked_name(job, "job"), None, None, 1):
            self._job(job)
        # Lost runs last: one that is retried and then fails is not taken a second time.
        for state in _DEAD:
            yield from self._pages(job, state, math.inf)

"""A job's schedule state, and the messages with which a run's end adds to it.

The schedule state is text in the job's record, with one JSON *message* on each line. The planner
rewrites it with each firing. Anyone else may only append a message, which wakes the planner.

A run's metadata says which messages its end must append, and `effects_of` builds them.

All the Structs here are stored formats.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onbeat._core.definitions import AuditStamp, encode
from onbeat._core.limits import LimitEntry
from onbeat._core.operations import Effects, Envelope
from onbeat._core.records import LIVE_STATES, RESTARTED, STORED_NAMES, KvEntry, Run, derived_run_id
from onbeat._policy.queues import task_queue
from onbeat._policy.run_meta import RunMeta, WaitReason, encode_meta, read_meta, shard_of

# In the place of a shard, for the run of a hook.
HOOK_SLOT = -1

# How format 1 spells these fields.
_STORED_NAMES = STORED_NAMES | {"wait_reason": "turn", "shards_fingerprint": "split"}

# A fan-in stays open while a failed shard may be retried. Beyond this many, the oldest go.
_MOST_FAN_INS = 200
# One application cannot declare a cycle of `on_failure`, but two can, and it must come to an end.
_MOST_FAILURES_IN_A_ROW = 10


class ShardLayout(Struct, frozen=True, omit_defaults=True):
    """A window's shards, as they were when it was fired."""

    count: int
    # Each shard's parameter as JSON, if they have any.
    parameters: tuple[str, ...] = ()
    # For a per-node job, each shard's slot and its node's short id.
    nodes: tuple[tuple[int, str], ...] = ()
    # The shards that an operator has turned off.
    disabled: tuple[int, ...] = ()

    def slot(self, shard: int) -> int:
        """The number that the shard's overlap goes by, which is kept as `Run.shard`."""
        return self.nodes[shard][0] if self.nodes else shard


class Message(Struct, frozen=True, omit_defaults=True):
    """The base of the lines of a schedule state."""


class Bookmark(Message, frozen=True, tag="position", rename=_STORED_NAMES):
    """What the planner remembers beside the cursor."""

    # The fingerprint of the schedule that the next three are about.
    schedule: str = ""
    # Where `times` counts from.
    since: int = 0
    # For a schedule that is paced by its runs: how many it has had, and when the next is due.
    # That is None while the last one is unfinished.
    fired: int = 0
    due: int | None = None
    # Why the planner waits for a run to end, if it does.
    wait_reason: WaitReason | None = None
    # How many windows a rotating job has had.
    rotation: int = 0
    # Of the last window's shards.
    shards_fingerprint: str = ""
    # The local times that the cursor stands for, as `_policy.zone_rules` keeps them.
    offsets: tuple[tuple[str, int], ...] = ()
    # The next window of a dynamic schedule with jitter, which may be due long before it is fired.
    next_window: int | None = None


class OpenWindow(Message, frozen=True, tag="window", rename=_STORED_NAMES):
    """A window with runs that are still to be created."""

    due: int
    meta: RunMeta
    layout: ShardLayout
    # What it waits for: its shards' earlier runs, its first hook, nothing more, or its shards.
    stage: Literal["queued", "before", "prepared", "shards"]
    # The shards that have no run yet, or in the last stage, no success.
    shards: tuple[int, ...]


class ShardFinished(Message, frozen=True, tag="report"):
    """A shard or hook of the open window with this id has ended."""

    window: str
    # The shard's number, or `HOOK_SLOT`.
    shard: int
    succeeded: bool


class RunEnded(Message, frozen=True, tag="ended", rename=_STORED_NAMES):
    """A run that the planner was waiting for has ended."""

    wait_reason: WaitReason
    started: int
    finished: int


class UpstreamSucceeded(Message, frozen=True, tag="upstream"):
    """A window of the upstream job succeeded."""

    due: int
    finished: int
    # Who asked for that window, if its schedule did not.
    request: str | None = None
    # Which upstream it was. Empty once the window has the success of them all.
    job: str = ""
    # For a pack: the further windows that it stands for. See `_policy.packs`.
    later: str = ""


class UpstreamFailed(Message, frozen=True, tag="failure"):
    """A window of an upstream job ended without success, or so many `windows` from `due` on."""

    job: str
    due: int
    # Such as "failed". It quotes no error, which viewers may not see.
    outcome: str
    request: str | None = None
    windows: int = 1
    # None of them is later than this.
    last: int | None = None


class UpstreamRepeats(Message, frozen=True, tag="repeat"):
    """An upstream's windows are being backfilled, so their earlier successes no longer count."""

    job: str
    after: int
    until: int


class Join(Message, frozen=True, tag="join"):
    """A window that waits for the success of several upstreams."""

    due: int
    succeeded: tuple[str, ...] = ()
    request: str | None = None
    # Whether all the upstreams' schedules have it.
    is_shared: bool = True
    # Whether it has been recorded as skipped.
    is_recorded: bool = False
    # For a pack: the further windows that it stands for, and the last of them. See `_policy.packs`.
    later: str = ""
    last: int | None = None


class FanIn(Message, frozen=True, tag="tally"):
    """Of the `parts` runs of an upstream window, `done` have succeeded."""

    window: str
    parts: int
    # What this becomes once they all have.
    latest: UpstreamSucceeded
    done: int = 1


class RunNow(Message, frozen=True, tag="runnow"):
    """An operator asks for one run, which is to have this id. `request` says who asked."""

    id: str
    due: int
    request: str


class Backfill(Message, frozen=True, tag="backfill"):
    """An operator asks for the windows that are later than `after`, and no later than `until`."""

    after: int
    until: int
    # Who asked.
    request: str
    # The job's schedule, as it was then.
    schedule: dict[str, Any]
    # A pause that was in force then, and so does not hold it up.
    despite: AuditStamp | None = None


class ClearRequests(Message, frozen=True, tag="retraction"):
    """Drops the `RunNow` and `Backfill` messages above it."""


class Paused(Message, frozen=True, tag="paused"):
    """A dynamic schedule fires nothing, until a `Resumed` follows."""


class Resumed(Message, frozen=True, tag="resumed"):
    """Ends a `Paused`. The windows up to this time are skipped."""

    at: int


AnyMessage: TypeAlias = (
    Bookmark
    | OpenWindow
    | ShardFinished
    | RunEnded
    | UpstreamSucceeded
    | UpstreamFailed
    | UpstreamRepeats
    | Join
    | FanIn
    | RunNow
    | Backfill
    | ClearRequests
    | Paused
    | Resumed
)


_MESSAGE_DECODER: msgspec.json.Decoder[AnyMessage] = msgspec.json.Decoder(AnyMessage)


@dataclass
class ScheduleState:
    """A job's messages, sorted by kind, for the planner to change and write back."""

    bookmark: Bookmark = field(default_factory=Bookmark)
    ended: list[RunEnded] = field(default_factory=list)
    windows: list[OpenWindow] = field(default_factory=list)
    upstream: list[UpstreamSucceeded] = field(default_factory=list)
    failures: list[UpstreamFailed] = field(default_factory=list)
    repeats: list[UpstreamRepeats] = field(default_factory=list)
    # By `due`, and in the order in which they last changed.
    joins: dict[int, Join] = field(default_factory=dict)
    # The joins that are packs, in that order too. No window is in two places.
    packs: list[Join] = field(default_factory=list)
    # By the id of the upstream window.
    fan_ins: dict[str, FanIn] = field(default_factory=dict)
    requests: list[RunNow | Backfill] = field(default_factory=list)
    is_paused: bool = False
    # When the last pause ended, until the cursor has passed that time.
    resumed_at: int | None = None
    # Messages of a later release, which are left for its nodes.
    unknown: list[str] = field(default_factory=list)
    # The `next_window` of the dynamic schedule that this one has just replaced. It is not kept.
    inherited_window: int | None = None

    def text(self) -> str:
        """Encode it, without `ended`, `failures` and `repeats`, which the step has dealt with."""
        bookmarks = [] if self.bookmark == Bookmark() else [self.bookmark]
        fan_ins = list(self.fan_ins.values())[-_MOST_FAN_INS:]
        kept: list[AnyMessage] = [
            *bookmarks,
            *self.windows,
            *self.upstream,
            *self.packs,
            *self.joins.values(),
            *fan_ins,
            *self.requests,
        ]
        if self.resumed_at is not None:
            kept += [Paused(), Resumed(self.resumed_at)]
        if self.is_paused:
            kept.append(Paused())
        return encode_messages(kept) + "".join(self.unknown)


def read_schedule_state(text: str) -> ScheduleState:
    """Decode `Job.schedule_state`, and apply the appended messages to the planner's own."""
    state = ScheduleState()
    succeeded: set[tuple[str | None, int]] = set()
    for line in filter(None, text.split("\n")):
        if line == RESTARTED:
            window = state.bookmark.next_window or state.inherited_window
            state = ScheduleState(is_paused=state.is_paused, inherited_window=window)
            continue
        try:
            message = _MESSAGE_DECODER.decode(line)
        except msgspec.DecodeError:
            state.unknown.append(f"{line}\n")
            continue
        match message:
            case Bookmark():
                state.bookmark = message
            case RunEnded():
                state.ended.append(message)
            case OpenWindow():
                state.windows.append(message)
            case ShardFinished():
                if message.succeeded:
                    succeeded.add((message.window, message.shard))
            case FanIn():
                _add_fan_in(state, message)
            case UpstreamSucceeded():
                state.upstream.append(message)
            case UpstreamFailed():
                state.failures.append(message)
            case UpstreamRepeats():
                state.repeats.append(message)
            case Join() if message.last is not None:
                state.packs.append(message)
            case Join():
                state.joins[message.due] = message
            case Paused():
                state.is_paused = True
            case Resumed():
                if state.is_paused:
                    state.is_paused, state.resumed_at = False, message.at
            case ClearRequests():
                state.requests.clear()
            case _:
                state.requests.append(message)
    state.windows = [_with_successes(window, succeeded) for window in state.windows]
    return state


def _add_fan_in(state: ScheduleState, fan_in: FanIn) -> None:
    if earlier := state.fan_ins.pop(fan_in.window, None):
        fan_in = replace(fan_in, done=earlier.done + fan_in.done)
    if fan_in.done < fan_in.parts:
        state.fan_ins[fan_in.window] = fan_in
    else:
        state.upstream.append(fan_in.latest)


def _with_successes(window: OpenWindow, succeeded: set[tuple[str | None, int]]) -> OpenWindow:
    """An open window, after those of its runs that have succeeded."""
    window_id = window.meta.window
    if window.stage == "before" and (window_id, HOOK_SLOT) in succeeded:
        return replace(window, stage="prepared")
    if window.stage == "shards":
        left = tuple(shard for shard in window.shards if (window_id, shard) not in succeeded)
        return replace(window, shards=left)
    return window


def encode_messages(messages: Iterable[AnyMessage]) -> str:
    """Messages as the lines of a schedule state."""
    return "".join(f"{encode(each)}\n" for each in messages)


def effects_of(
    outcome: Run, state: KvEntry | None = None, hold: LimitEntry | None = None
) -> Effects | None:
    """What must be written together with this outcome, among it the job's new `state`."""
    has_ended = outcome.meta and outcome.state not in LIVE_STATES
    envelopes = tuple(_messages_at_end(outcome)) if has_ended else ()
    runs = _runs_at_end(outcome) if has_ended else ()
    if not (envelopes or state or runs or hold):
        return None
    return Effects(envelopes, (state,) if state else (), runs, (hold,) if hold else ())


def _runs_at_end(run: Run) -> tuple[Run, ...]:
    """The call of its `on_failure` task, for a run that has failed or is lost."""
    meta = read_meta(run.meta)
    if run.state not in ("failed", "lost") or not meta.on_failure:
        return ()
    if meta.failure_depth >= _MOST_FAILURES_IN_A_ROW:
        return ()
    (task, priority), now, payload = meta.on_failure, run.finished or 0, encode([run.id])
    # A run that an operator retries can fail again, but under another token.
    run_id = derived_run_id(now, f"{run.id} {run.token}")
    queue = task_queue(task, priority, payload)
    its_meta = encode_meta(RunMeta(failure_depth=meta.failure_depth + 1, carried=meta.carried))
    return (Run(run_id, task, now, queue, now, failover=True, payload=payload, meta=its_meta),)


def _messages_at_end(run: Run) -> Iterator[Envelope]:
    """What a finished run tells its own job's planner, and those of its downstream jobs."""
    meta = read_meta(run.meta)
    finished, window_id = run.finished or 0, meta.window or ""
    succeeded = run.state == "succeeded"
    if meta.wait_reason:
        ended = RunEnded(meta.wait_reason, meta.began or run.started or finished, finished)
        yield Envelope(run.job, encode_messages([ended]), meta.key or run.key or "")
    if meta.reports:
        shard = HOOK_SLOT if meta.hook else shard_of(run)
        yield Envelope(run.job, encode_messages([ShardFinished(window_id, shard, succeeded)]))
    if meta.downstream:
        success = UpstreamSucceeded(run.due, finished, meta.request, run.job)
        message = success if meta.parts == 1 else FanIn(window_id, meta.parts, success)
        line = encode_messages([message if succeeded else failure_of(run)])
        for job in meta.downstream:
            yield Envelope(job, line)


def failure_of(run: Run) -> UpstreamFailed:
    """What a run that has ended without success tells its downstream jobs."""
    outcome = "failed" if run.state == "failed" else f"was {run.state}"
    if run.state == "skipped":
        outcome += f": {run.reason}"
    return UpstreamFailed(run.job, run.due, outcome, read_meta(run.meta).request)

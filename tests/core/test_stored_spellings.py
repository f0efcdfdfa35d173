"""The keys and tags under which records are stored. Renaming one in Python must not change them."""

import pkgutil
from importlib import import_module

import pytest
from msgspec import Struct

from onbeat._core import actions, definitions, limits, operations, placement, records
from onbeat._policy import cluster, crashes, deploys, run_meta, schedule_state, stats
from onbeat._shared import batches, steps

# Each record's keys, in order.
OBJECTS = {
    records.Run: (
        "id job due lane ready_at state shard shards key failover attempt deaths token node "
        "started finished reason error windows failures payload result dead_letter terms progress "
        "cancel_reason output"
    ),
    records.Job: "name plan version cursor wake_at memo key payload",
    records.KvEntry: "topic key text",
    records.Node: "id manifest timeout details skew state started seen",
    records.NodeDetails: "host pid labels capacity workers async_workers leaving stalled exclusive",
    definitions.Definition: (
        "schedule failover missed overlap group description priority concurrency retries backoff "
        "parameters grace after timeout warn_after expect_success_every isolate aliases alias_of "
        "placement hooks continuous stored command timezone retry_on fail_on on_failure jitter "
        "keep_logs "
        "rate partition partition_concurrency partition_rate ordered expires"
    ),
    definitions.DefinitionHeader: (
        "schedule group after alias_of placement hooks aliases stored jitter"
    ),
    definitions.StoredDefinition: (
        "definition seen adopted gap retired choices paused downstream alias_of former lull "
        "first_parameters"
    ),
    definitions.SkippedRange: "schedule until reason owed_until",
    definitions.AuditStamp: "by at",
    definitions.ScheduleOverride: "schedule stamp",
    definitions.PlacementOverride: "stamp shards prefer require",
    definitions.PausePeriod: "since until reason",
    definitions.JobControls: (
        "pause override relocation disabled limits_override paused_partitions disabled_absent"
    ),
    definitions.Controls: (
        "everything groups standby held lulls hooks heirs placements limits paused_partitions"
    ),
    definitions.LimitsOverride: "limits stamp",
    limits.Limits: "concurrency rate partition_concurrency partition_rate",
    limits.LimitEntry: "topic key until text",
    placement.Placement: "shards strategy weight prefer require",
    operations.HistoryCut: "at runs memory",
    run_meta.RunMeta: (
        "turn downstream start_by request window parts began reports shard parameter state_slot "
        "hook failed until attempts deaths trace key spare on_failure failure_depth expires "
        "unique_for batch call user_meta carried"
    ),
    schedule_state.ShardLayout: "count parameters nodes disabled",
    stats.JobStats: "outcomes duration lateness last_success incidents touched",
    stats.LockStats: (
        "acquired skipped lost held last_acquired last_skipped holder starved starved_since taker "
        "streak rivals touched"
    ),
    stats.ClusterStats: "jobs locks",
    stats.HourStats: "minutes slowest failing slowest_by_minute failing_by_minute",
    crashes.CircuitBreaker: "deaths fresh at lasted timeout",
    cluster.ShardMap: "inputs tags owners",
    deploys.StoredJob: "table definition source",
    batches.StoredBatch: "id state changed key total checksum tasks then then_id",
    steps.StoredStep: "name attempt number started finished call result",
    # A batch keeps these for its `then`.
    operations.InsertParams: "run when keep expires max_delay unique_for",
    operations.When: "millis is_delay",
    # Stores do not keep these, but may pass them to their SQL or Lua under these keys.
    operations.JobChange: "name plan wake_at cursor cursor_from",
    operations.DynamicSchedule: "job key plan payload",
    operations.Envelope: "job line key",
    operations.Firing: (
        "job version expected cursor wake_at runs most_live only_if_idle busy_wake_at memo key "
        "last spare_key"
    ),
    operations.ClaimRequest: "lane limit job most_running aliases since rate partitions",
    operations.PartitionRules: "job is_ordered concurrency rate paused waits_for_unordered",
    operations.QueueHead: "lane first upcoming",
    operations.QueueSize: "lane first ready pending",
}

# The value of "type", and then the other keys.
TAGGED = {
    actions.Command: ("command", "command cwd env stdin shell user sharding_context pipefail"),
    actions.Http: ("http", "url method headers body accept deadline redirects sharding_context"),
    schedule_state.Bookmark: (
        "position",
        "schedule since fired due turn rotation split offsets next_window",
    ),
    schedule_state.OpenWindow: ("window", "due terms layout stage shards"),
    schedule_state.ShardFinished: ("report", "window shard succeeded"),
    schedule_state.RunEnded: ("ended", "turn started finished"),
    schedule_state.UpstreamSucceeded: ("upstream", "due finished request job later"),
    schedule_state.UpstreamFailed: ("failure", "job due outcome request windows last"),
    schedule_state.UpstreamRepeats: ("repeat", "job after until"),
    schedule_state.Join: ("join", "due succeeded request is_shared is_recorded later last"),
    schedule_state.FanIn: ("tally", "window parts latest done"),
    schedule_state.RunNow: ("runnow", "id due request"),
    schedule_state.Backfill: ("backfill", "after until request schedule despite"),
    schedule_state.ClearRequests: ("retraction", ""),
    schedule_state.Paused: ("paused", ""),
    schedule_state.Resumed: ("resumed", "at"),
}

# These are stored without keys, so it is the order of their fields that must stay.
ARRAYS = {
    limits.Rate: "starts period",
    run_meta.PastAttempt: "number node started finished reason",
    run_meta.NodeDeath: "lasted alone",
    run_meta.CarriedValue: "name text is_uuid",
    stats.Histogram: "counts total",
    stats.Incident: "count at run reason",
    stats.MinuteStats: "succeeded failed retried skipped timed lateness worst_lateness",
}

NOT_STORED = {placement.Candidate, schedule_state.Message}


def name_of(kind):
    return kind.__name__


def spelling(kind):
    config = kind.__struct_config__
    return config.array_like, config.tag_field, config.tag, " ".join(kind.__struct_encode_fields__)


@pytest.mark.parametrize("kind", OBJECTS, ids=name_of)
def test_a_record_keeps_its_keys(kind):
    assert spelling(kind) == (False, None, None, OBJECTS[kind])


@pytest.mark.parametrize("kind", TAGGED, ids=name_of)
def test_a_tagged_record_keeps_its_tag_and_keys(kind):
    assert spelling(kind) == (False, "type", *TAGGED[kind])


@pytest.mark.parametrize("kind", ARRAYS, ids=name_of)
def test_an_array_keeps_its_order(kind):
    assert spelling(kind) == (True, None, None, ARRAYS[kind])


def test_no_record_is_left_out():
    found = set()
    for package in map(import_module, ("onbeat._core", "onbeat._policy")):
        for each in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            for value in vars(import_module(each.name)).values():
                is_struct = isinstance(value, type) and issubclass(value, Struct)
                # Most arguments and results of a store's operations never leave the process.
                if is_struct and value.__module__ == each.name != operations.__name__:
                    found.add(value)
    assert found - NOT_STORED - {*OBJECTS, *TAGGED, *ARRAYS} == set()

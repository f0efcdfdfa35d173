"""Each limit in the manual: a value at it is accepted, and one beyond it is refused."""

import json
import re
from collections.abc import Callable
from contextvars import ContextVar
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from onbeat import ConfigError, Scheduler
from onbeat._jobfiles import parse_crontab, read_crontab, read_toml
from onbeat.testing import Harness, fake_run
from onbeat.triggers import At, Cron, DailyEvery, Dates, Every, Weekdays
from tests.limits.values import KIB, MIB, nested, text_within

MANUAL = Path(__file__).parents[2] / "docs/limits.md"
START = datetime(2030, 1, 7, tzinfo=UTC)
LAST_MOMENT = datetime(9999, 12, 30, 23, 59, 59, 999_000, tzinfo=UTC)


class Limit(NamedTuple):
    # As the manual has it.
    stated: str
    last: int
    # What the refusal of the next value says of that value, and then the remedy.
    refusal: str
    # The ways in, each of which takes the number.
    uses: list[Callable[[int], object]]
    step: int = 1
    slow: bool = False


def scheduler(**options):
    return Scheduler("memory://", **options)


def job(*triggers, **options):
    scheduler().job(*triggers, **{"name": "job"} | options)(lambda: None)


def dataflow(**options):
    scheduler().dataflow(fetch=list, name="job", **options)(lambda items: None)


def task(app=None):
    @(app or scheduler()).task
    def echo(value: Any = None):
        pass

    return echo


def carrying(size):
    (variable := ContextVar("tenant")).set("x" * (size - 2))
    task(scheduler(carry=[variable])).prepare()


def with_admin(action):
    app = scheduler()
    task(app)
    app.every("1s", name="job", shards=["a", "b"])(lambda: None)
    with Harness(app, start=START, nodes=1) as harness:
        action(harness.admin)


def backfill(windows):
    with_admin(lambda admin: admin.backfill("job", START - timedelta(seconds=windows), START))


def ask_for(runs):
    with_admin(lambda admin: [admin.run_now("job") for _ in range(runs)])


def limited_task(**limits):
    scheduler().task(name="task", **limits)(lambda: None)


def pause_partitions(count):
    with_admin(lambda admin: [admin.pause("echo", partition=n) for n in range(count)])


def take_steps(*names):
    with fake_run() as run:
        for name in names:
            run.step(name, int)


def progress(done):
    with fake_run() as run:
        run.progress(done)


def labels(count):
    return {f"label {number}": "value" for number in range(count)}


def excluded_dates(count):
    return Dates(date(2100, 1, 1) + timedelta(days) for days in range(count))


def nested_exclusion(levels):
    exclusion = Weekdays("SUN")
    for level in range(levels):
        exclusion = exclusion | Weekdays("SAT") if level % 2 else exclusion & Weekdays("SUN")
    return exclusion


def file_of(size):
    (path := Path("jobs")).write_text("#" * size)
    return path


def crontab_with_copies(count):
    """Each copy of the setting counts as 1 MiB, with the room that it takes in an entry."""
    parse_crontab(f"A={'x' * (MIB - 17)}\n" + "* * * * * true\n" * count, "crontab")


LIMITS = {
    "The name of a job, group, node or operator": Limit(
        "200 printable characters",
        200,
        "201 characters; use 200 or fewer",
        [
            lambda n: job(name="报" * n),
            lambda n: job(group="g" * n),
            lambda n: job(aliases=["a" * n]),
            lambda n: scheduler(node_name="n" * n),
            lambda n: scheduler().admin.acting_as("o" * n),
        ],
    ),
    "`namespace`": Limit(
        "64 letters, digits or `_.:-`",
        64,
        "'n{65}' is not allowed; use 1 to 64",
        [lambda n: scheduler(namespace="n" * n)],
    ),
    "A key": Limit(
        "200 printable characters",
        200,
        "201 characters; use 200 or fewer",
        [
            lambda n: task().using(key="k" * n).enqueue(),
            lambda n: task().schedule(Every("1h"), key="k" * n),
        ],
    ),
    "A key that is an integer": Limit(
        "511 bits",
        511,
        r"key=\d+.* give some text",
        [lambda n: task().using(key=2**n - 1).enqueue()],
    ),
    "A partition": Limit(
        "128 printable characters",
        128,
        "129 characters; use 128 or fewer",
        [
            lambda n: task().using(partition="p" * n).enqueue(),
            lambda n: with_admin(lambda admin: admin.pause("echo", partition="p" * n)),
        ],
    ),
    "Jobs in `after`": Limit(
        "100", 100, "101 jobs; give 1 to 100", [lambda n: job(after=list(map(str, range(n))))]
    ),
    "A step's name": Limit(
        "200 printable characters",
        200,
        "201 characters; use 200 or fewer",
        [lambda n: take_steps("s" * n)],
    ),
    "Steps of one attempt": Limit(
        "10,000",
        10_000,
        "one more than the 10,000 .* use a batch",
        [lambda n: take_steps(*map(str, range(n)))],
        slow=True,
    ),
    "A label, or its value": Limit(
        "200 printable characters",
        200,
        "201 characters; use 200 or fewer",
        [
            lambda n: scheduler(labels={"l" * n: "value"}),
            lambda n: scheduler(labels={"zone": "v" * n}),
            lambda n: job(prefer={"zone": "v" * n}),
        ],
    ),
    "`labels`, `prefer`, `require`": Limit(
        "1,000 values each",
        1000,
        "1,001 values; give 1,000 or fewer",
        [
            lambda n: scheduler(labels=labels(n)),
            lambda n: job(prefer=labels(n)),
            lambda n: job(require=list(labels(n))),
        ],
    ),
    "`description`": Limit(
        "1,000 characters",
        1000,
        "description='ddd.*give text of up to 1,000",
        [lambda n: job(description="d" * n)],
    ),
    "`aliases`": Limit(
        "10", 10, "11 aliases.*keep the last 10", [lambda n: job(aliases=list(labels(n)))]
    ),
    "Entries in `backoff`": Limit(
        "100", 100, "list 1 to 100 durations", [lambda n: job(retries=1, backoff=["1s"] * n)]
    ),
    "A task's arguments": Limit(
        "`max_payload` bytes",
        MIB,
        "1,048,577 bytes.*pass an id.*raise max_payload",
        [
            lambda n: task().enqueue(text_within(n, '{"value":""}')),
            lambda n: task().schedule(Every("1h"), key=1, args=[text_within(n, '{"value":""}')]),
        ],
    ),
    "Arguments from `Admin`, a command or the console": Limit(
        "1 MiB",
        MIB,
        "1,048,577 bytes.*pass an id",
        [lambda n: with_admin(lambda admin: admin.enqueue("echo", f'["{"x" * (n - 4)}"]'))],
    ),
    "`max_payload`": Limit(
        "4 MiB", 4 * MIB, "4194305.*use .* to 4,194,304", [lambda n: scheduler(max_payload=n)]
    ),
    "Nesting of an argument or a shard's parameter": Limit(
        "500 levels",
        500,
        "501 levels deep; flatten it to 500",
        [
            lambda n: task().enqueue(nested(n)),
            lambda n: task().schedule(Every("1h"), key=1, args=[nested(n)]),
            lambda n: with_admin(lambda admin: admin.enqueue("echo", json.dumps([nested(n)]))),
            lambda n: job(shards=[nested(n)]),
            lambda n: with_admin(lambda admin: admin.override("job", shards=[nested(n)])),
        ],
    ),
    "`shards`": Limit(
        "10,000",
        10_000,
        "10,?001.* 1 to 10,000",
        [lambda n: job(shards=n), lambda n: job(shards=range(n))],
    ),
    "A job's shard parameters together": Limit(
        "256 KiB",
        256 * KIB,
        "262,145 bytes; keep them within 262,144",
        [lambda n: job(shards=[1, text_within(n, '1""')])],
    ),
    "A cron expression": Limit(
        "1,000 characters",
        1000,
        "1,001 characters; shorten it to 1,000",
        [lambda n: job(Cron(("0," * 495 + "0 * * * *").ljust(n)))],
    ),
    "The year field of Quartz and AWS": Limit(
        "1970 to 2199", 2199, "2200.*1970.*2199", [lambda n: job(Cron(f"0 0 0 1 1 ? {n}"))]
    ),
    "A duration": Limit(
        "100 years",
        36_525 * 86_400_000,
        "'3155760000001ms' is too long; use 100 years or less",
        [
            lambda n: task().using(delay=f"{n}ms").enqueue(),
            lambda n: job(Every(f"{n}ms")),
            lambda n: job(timeout=f"{n}ms"),
            lambda n: scheduler().lock("lock", at_most=f"{n}ms"),
        ],
    ),
    "A duration as text": Limit(
        "100 characters",
        100,
        "timeout='000.*write it like",
        [lambda n: job(timeout="1s".zfill(n))],
    ),
    "The shortest interval": Limit(
        "10 ms", 10, "'9ms' is too short; use 10ms", [lambda n: job(Every(f"{n}ms"))], step=-1
    ),
    "The interval of `DailyEvery`": Limit(
        "24 hours", 86_400, "86401.*use", [lambda n: job(DailyEvery(n))]
    ),
    "The shortest `node_timeout`": Limit(
        "1 s",
        1000,
        "'999ms' is too short; use 1s",
        [lambda n: scheduler(node_timeout=f"{n}ms")],
        step=-1,
    ),
    "The last instant of a trigger, or `at`": Limit(
        "30 December 9999, in UTC",
        0,
        "9999.*use",
        [
            lambda n: job(At(LAST_MOMENT + timedelta(milliseconds=n))),
            lambda n: task().using(at=LAST_MOMENT + timedelta(milliseconds=n)).enqueue(),
        ],
    ),
    "`times`": Limit(
        "10¹⁵", 10**15, "1000000000000001.*(use|give)", [lambda n: job(Every("1s", times=n))]
    ),
    "Triggers in one schedule": Limit(
        "10,000",
        10_000,
        "10,001 triggers.*give 10,000 or fewer",
        [lambda n: job([At(START + timedelta(hours=hours)) for hours in range(n)])],
        slow=True,
    ),
    "A schedule with its exclusions": Limit(
        "2 MiB, or about 160,000 dates",
        161_311,
        r"2,097,1\d\d bytes, over the limit of 2,097,152; exclude fewer dates",
        [lambda n: job(Every("1h", exclude=excluded_dates(n)))],
        slow=True,
    ),
    "Nesting of exclusions": Limit(
        "20 levels", 20, "20", [lambda n: job(Every("1h", exclude=nested_exclusion(n)))]
    ),
    "A backfill": Limit("100,000 windows", 100_000, "100,001 windows.*take 100,000", [backfill]),
    "Backfills and single runs that wait for one job": Limit(
        "100", 100, "100 requests waiting; let them run, or clear them", [ask_for]
    ),
    "A jobs file or a crontab": Limit(
        "2 MiB",
        2 * MIB,
        "jobs is larger than 2 MiB; split it up",
        [lambda n: read_crontab(file_of(n)), lambda n: read_toml(file_of(n))],
    ),
    "Jobs in a file": Limit(
        "10,000",
        10_000,
        "more than 10,000 jobs; split it up",
        [lambda n: parse_crontab("".join(f"@daily job{k}\n" for k in range(n)), "crontab")],
        slow=True,
    ),
    "A crontab's settings, counted once for each line below them": Limit(
        "16 MiB", 16, "too many settings; split it up", [crontab_with_copies], slow=True
    ),
    "`priority`": Limit(
        "-1,000 to 1,000",
        1000,
        "1001 .*use .* -1,000 to 1,000",
        [lambda n: job(priority=n), lambda n: task().using(priority=-n).enqueue()],
    ),
    "`retries`, `concurrency`, `partition_concurrency`": Limit(
        "1,000,000",
        10**6,
        "1000001 .*use .* to 1,000,000",
        [
            lambda n: job(retries=n),
            lambda n: job(concurrency=n, overlap="allow"),
            lambda n: limited_task(partition_concurrency=n),
        ],
    ),
    "The starts in a rate": Limit(
        "1,000,000,000",
        10**9,
        "1000000001/s.* 1 to 1,000,000,000 starts",
        [lambda n: limited_task(rate=f"{n}/s"), lambda n: limited_task(partition_rate=f"{n}/s")],
    ),
    "The period of a rate": Limit(
        "31 days", 31, "1/32d.* up to 31 days", [lambda n: limited_task(rate=f"1/{n}d")]
    ),
    "Paused partitions of one task": Limit(
        "1,000", 1000, "1,000 paused partitions .* resume some", [pause_partitions], slow=True
    ),
    "`weight`, `capacity`, and the figures of `progress()`": Limit(
        "10¹⁸",
        10**18,
        "1000000000000000001 .*use .* to 1,000,000,000,000,000,000",
        [lambda n: job(weight=n), lambda n: scheduler(capacity=n), progress],
    ),
    "`workers`": Limit("10,000", 10_000, "10001 .* to 10,000", [lambda n: scheduler(workers=n)]),
    "`async_workers`": Limit(
        "100,000", 100_000, "100001 .* to 100,000", [lambda n: scheduler(async_workers=n)]
    ),
    "`history_limit`": Limit(
        "1,000,000,000",
        10**9,
        "1000000001 .* to 1,000,000,000",
        [lambda n: scheduler(history_limit=n)],
    ),
    "`history_bytes`": Limit(
        "10¹⁵", 10**15, "1000000000000001 .* to 1,000,", [lambda n: scheduler(history_bytes=n)]
    ),
    "A call's `meta`, or the value of a carried variable": Limit(
        "4 KiB",
        4096,
        "4,097 bytes .* keep only an id",
        [lambda n: task().using(meta={"a": "x" * (n - 8)}), carrying],
    ),
    "Variables in `carry`": Limit(
        "32", 32, "up to 32", [lambda n: scheduler(carry=[ContextVar(str(i)) for i in range(n)])]
    ),
    "`max_transactions`": Limit(
        "10,000", 10_000, "10001 .* to 10,000", [lambda n: scheduler(max_transactions=n)]
    ),
    "A dataflow job's `batch` and `max_failures`": Limit(
        "1,000,000",
        10**6,
        "1000001 .* to 1,000,000",
        [lambda n: dataflow(batch=n), lambda n: dataflow(max_failures=n)],
    ),
    "A dataflow job's `threads`": Limit(
        "1,000", 1000, "1001 .* to 1,000", [lambda n: dataflow(threads=n)]
    ),
    "A search of the audit log": Limit(
        "500 characters",
        500,
        "search=.* is not allowed; give up to 500 characters",
        [lambda n: scheduler().admin.find_changes(search="x" * n)],
    ),
}


@pytest.mark.parametrize(
    "limit",
    [
        pytest.param(limit, id=what, marks=[pytest.mark.slow] * limit.slow)
        for what, limit in LIMITS.items()
    ],
)
def test_the_last_value_is_accepted_and_the_next_refused(limit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for use in limit.uses:
        use(limit.last)
        with pytest.raises(ConfigError, match=limit.refusal) as refusal:
            use(limit.last + limit.step)
        assert len(str(refusal.value)) < 300


def test_the_manual_states_these_limits():
    first_table = MANUAL.read_text().split("\n|---|---|\n")[1].split("\n\n")[0]
    refused = re.findall(r"^\| (.*) \| (.*) \|$", first_table, re.MULTILINE)
    assert dict(refused) == {what: limit.stated for what, limit in LIMITS.items()}


@pytest.mark.parametrize("use", [lambda value: task().enqueue(value), lambda v: job(shards=[v])])
def test_nesting_that_python_itself_cannot_follow_has_the_same_remedy(use):
    with pytest.raises(ConfigError, match="flatten it to 500 levels"):
        use(nested(20_000))


def test_many_shallow_values_are_not_taken_for_a_deep_one():
    task().enqueue([nested(3)] * 1000 + ["[" * 1000])

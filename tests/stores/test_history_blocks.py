"""What is particular to the blocks in which an SQL store keeps runs that succeeded together."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec.structs import replace
from sqlalchemy import event, select

from onbeat._core.operations import Effects
from onbeat._core.records import KvEntry
from onbeat._core.time import MINUTE
from onbeat.stores.sql.borrowing import store_on
from onbeat.stores.sql.queue import SqlQueue
from onbeat.stores.sql.tables import blocks, history
from onbeat.testing.store_contract.rig import AWKWARD_NAMES, AWKWARD_TEXT, START, Rig
from tests.support.waiting import wait_for

on_sql = pytest.mark.parametrize("store_url", ["sqlite", "postgresql", "mysql"], indirect=True)
on_servers = pytest.mark.parametrize("store_url", ["postgresql", "mysql"], indirect=True)

# The start of one of the spans of time within which a block's runs lie.
SPAN = 4096
EDGE = START - START % SPAN


@pytest.fixture
def rig(store_url):
    with closing(Rig(store_url)) as rig:
        yield rig


def layout(rig):
    """The sizes of the namespace's blocks, and how many of its finished runs have a row each."""

    def read(connection):
        sizes = select(blocks.c.size).where(blocks.c.namespace == rig.namespace)
        ids = select(history.c.id).where(history.c.namespace == rig.namespace)
        return sorted(connection.scalars(sizes)), len(connection.scalars(ids).all())

    return rig.store.context.call(read)


def start(rig, runs):
    """Store and claim the runs, and return their outcomes if they succeed now, in order of id."""
    node = rig.node(*{run.job for run in runs})
    rig.fire(node, *runs)
    return by_id(rig.finished(run) for run in rig.claim(node, len(runs)))


def finish(rig, outcomes):
    assert rig.store.complete(outcomes) == []
    return outcomes


def a_block(rig, size=8):
    earlier, rows = layout(rig)
    runs = finish(rig, start(rig, [rig.run("job") for _ in range(size)]))
    assert layout(rig) == (sorted([*earlier, size]), rows)
    return runs


def by_id(runs):
    return sorted(runs, key=lambda run: run.id)


def ids(runs):
    return [run.id for run in runs]


def assert_stored(rig, runs):
    assert by_id(rig.runs()) == by_id(runs)
    assert [rig.store.run(run.id) for run in runs] == runs


def again(rig, run):
    return rig.released(run, finished=None)


def a_connection(rig):
    """As an application would have it, whose transaction is rolled back unless it commits."""
    return rig.store.context.database.handler_connection(20)


def interrupt(store, text, action, skip=0):
    """Do `action` once, just before a statement of the store that has `text`, after `skip` such."""
    seen = []

    @event.listens_for(store.context.database.engine, "before_cursor_execute")
    def listen(connection, cursor, statement, *_):
        if text in statement:
            seen.append(statement)
            if len(seen) == skip + 1:
                action()


# What goes into a block


@on_sql
def test_only_six_or_more_successes_of_one_job_make_a_block(rig):
    sizes = {"six": 6, "five": 5, "failed": 6, "dead": 6, "many": 503}
    changes = {"failed": {"state": "failed"}, "dead": {"dead_letter": True}}
    outcomes = start(rig, [rig.run(job) for job, size in sizes.items() for _ in range(size)])
    outcomes = finish(rig, [replace(run, **changes.get(run.job, {})) for run in outcomes])
    assert layout(rig) == ([3, 6, 500], 17)
    assert by_id(rig.runs()) == outcomes


@on_sql
@pytest.mark.parametrize("field", ["id", "due", "finished"])
def test_runs_at_both_ends_of_a_span_and_beyond_are_found(rig, field):
    runs = []
    for at in [EDGE - SPAN, EDGE - 1, EDGE] * 6:
        rig.now = at if field == "id" else START
        runs.append(rig.run("job", at if field == "due" else 0, payload=str(at)))
    rig.now = START
    runs = start(rig, runs)
    if field == "finished":
        runs = [replace(run, finished=int(run.payload)) for run in runs]
    finish(rig, runs)
    assert layout(rig) == ([6, 12], 0)
    assert_stored(rig, runs)
    latest_first = sorted(runs, key=lambda run: (run.due, run.id), reverse=True)
    for at, run in enumerate(latest_first, 1):
        assert rig.store.runs("job", "succeeded", (run.due, run.id), 2) == latest_first[at:][:2]
    for since in (EDGE - SPAN, EDGE - 1, EDGE):
        expected = {run.id for run in runs if run.finished >= since}
        assert set(ids(rig.store.finished(since, START + 1, 99))) == expected


@on_sql
def test_runs_with_ids_of_format_1_get_the_rows_in_which_their_producer_looks(rig):
    old = [replace(rig.run("job"), id=f"{START:011x}{number:017x}") for number in range(8)]
    finish(rig, start(rig, old))
    assert layout(rig) == ([], 8)
    a_block(rig)


@on_sql
def test_large_results_get_rows_and_one_among_small_ones_does_not(rig):
    large = start(rig, [rig.run("large") for _ in range(6)])
    large = finish(rig, [replace(run, result=run.id * 40) for run in large])
    assert layout(rig) == ([], 6)
    # Nearly the most that a block can hold: 2 MB, of which MySQL's `text` would take 64 kB.
    first, *rest = start(rig, [rig.run("mixed") for _ in range(500)])
    mixed = finish(rig, [replace(first, result="🕗" * 490_000), *rest])
    assert layout(rig) == ([500], 6)
    assert rig.store.delete_history([mixed.pop().id]) == 1
    assert by_id(rig.runs()) == by_id(large + mixed)
    assert [group.bytes for group in rig.store.history_groups()] == [6 * 29 * 40, 4 * 490_000]


@on_sql
def test_ids_are_only_text(rig):
    # They share a block's prefix, and some are parts of others, or of the JSON of the list.
    prefix = rig.namespace[-6:] + "\"'"
    ends = [*AWKWARD_NAMES, "", '","', "\\", "\uffff"]
    runs = finish(rig, start(rig, [rig.run("job", id=prefix + end) for end in ends]))
    assert layout(rig) == ([len(ends)], 0)
    assert_stored(rig, runs)
    for absent in (",", prefix[:-1], prefix + "b", prefix + "a  ", prefix + '"'):
        assert rig.store.run(absent) is None
        assert rig.store.delete_history([absent]) == 0
    while runs:
        assert rig.store.delete_history([runs.pop().id]) == 1
        assert rig.runs() == runs[::-1]
    assert layout(rig) == ([], 0)


@on_sql
def test_a_block_keeps_a_nul_even_through_a_refused_retry(rig):
    first, *rest = start(rig, [rig.run("job") for _ in range(6)])
    runs = finish(rig, [replace(first, output=f"\0{AWKWARD_TEXT}"), *rest])
    assert rig.store.retry([again(rig, replace(first, token=0))]) == []
    assert layout(rig) == ([6], 0)
    assert_stored(rig, runs)


@on_sql
@pytest.mark.parametrize("with_effects", [False, True])
def test_a_refused_run_is_in_no_block(rig, with_effects):
    stale, *held = start(rig, [rig.run("job") for _ in range(8)])
    effects = {run.id: Effects((), (KvEntry("bucket", "key", "text"),)) for run in [stale, *held]}
    batch = [replace(stale, token=0), *held]
    assert rig.store.complete(batch, effects if with_effects else None) == [stale.id]
    # PostgreSQL's one statement cannot take a run out of a block.
    has_rows = rig.url.startswith("postgresql") and not with_effects
    assert layout(rig) == (([], 7) if has_rows else ([7], 0))
    assert by_id(rig.runs(state="succeeded")) == held


@on_sql
def test_another_namespace_neither_sees_nor_changes_a_block(rig):
    runs, other = a_block(rig), rig.open(f"{rig.namespace}_other")
    assert other.run(runs[0].id) is None
    assert other.runs(None, None, None, 9) == other.runs("job", None, None, 9) == []
    assert other.count(None, "succeeded", 9) == other.count("job", "succeeded", 9) == 0
    assert other.history_groups() == other.finished(0, START + 1, 9) == []
    assert other.delete_history(ids(runs)) == other.prune_history(START + 1, 9) == 0
    assert other.retry([again(rig, runs[0])]) == []
    assert_stored(rig, runs)


# Taking runs out


@on_sql
def test_a_retried_run_may_give_its_id_to_the_key_of_a_new_block(rig):
    runs = a_block(rig, 12)
    assert rig.store.retry([again(rig, run) for run in runs[6:]]) == ids(runs[6:])
    assert layout(rig) == ([6], 0)
    anew = finish(rig, [rig.finished(run) for run in rig.claim(rig.node("job"))])
    assert layout(rig) == ([6, 6], 0)
    assert_stored(rig, runs[:6] + anew)


@on_sql
def test_a_refused_retry_hides_no_run_from_a_listing(rig):
    runs, reader = a_block(rig), rig.open()
    reader.migrate()
    stale = [again(rig, replace(run, token=0)) for run in runs]
    answers = []
    interrupt(reader, "onbeat_history_blocks", lambda: answers.append(rig.store.retry(stale)))
    assert reader.runs("job", "succeeded", None, 9) == runs[::-1]
    assert answers == [[]]


@on_sql
@pytest.mark.parametrize("taken", [0, -1], ids=["its earliest run", "its highest id"])
def test_a_block_that_changes_between_pages_is_listed_once(rig, taken):
    """The first page has four blocks, and those of their instant. All of their ids overlap."""
    runs, reader = start(rig, [rig.run("job") for _ in range(48)]), rig.open()
    reader.migrate()
    batches = [runs[at::8] for at in range(8)]
    for at, (first, *rest) in zip([0, 0, 0, 0, 0, 1, 1, 1], batches, strict=True):
        later = (replace(run, finished=START + 2) for run in rest)
        finish(rig, [replace(first, finished=START + at), *later])
    assert layout(rig) == ([6] * 8, 0)
    gone, answers = [batch[taken].id for batch in batches], []
    interrupt(reader, ".fields", lambda: answers.append(rig.store.delete_history(gone)), skip=1)
    listed = ids(reader.finished(0, START + 3, 99))
    assert answers == [8]
    assert sorted(each for each in listed if each not in gone) == sorted({*ids(runs)} - {*gone})


def delete(rig, runs):
    return rig.store.delete_history(ids(runs))


def retry(rig, runs):
    return len(rig.store.retry([again(rig, run) for run in runs]))


def prune(rig, runs):
    return rig.store.prune_history(START + 1, len(runs))


def is_waiting_for_a_lock(server, url):
    waits = (
        "SELECT 1, count(*) FROM pg_locks WHERE NOT granted"
        if url.startswith("postgresql")
        else "SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'"
    )
    with server.connect(url) as connection, connection.cursor() as cursor:
        cursor.execute(waits)
        return int(cursor.fetchone()[1])


@on_servers
@pytest.mark.parametrize(
    ("take", "theirs", "ours"),
    [
        pytest.param(delete, [0], 5, id="delete, without its lowest id"),
        pytest.param(delete, [7], 6, id="delete, under a new key"),
        pytest.param(retry, [0, 5, 6, 7], 4, id="retry, with both"),
        pytest.param(prune, [0, 5, 6, 7], 4, id="prune, with both"),
        pytest.param(retry, range(8), 0, id="retry, of nothing"),
    ],
)
def test_a_call_that_waits_for_a_block_takes_what_is_left(rig, sql_server, take, theirs, ours):
    runs = a_block(rig)
    with ThreadPoolExecutor(1) as thread, a_connection(rig) as connection:
        first = store_on(rig.store, connection)
        assert first.delete_history([runs[at].id for at in theirs]) == len(theirs)
        second = thread.submit(take, rig, runs[:6])
        wait_for(lambda: is_waiting_for_a_lock(sql_server, rig.url), "the second call to wait")
        connection.commit()
    assert second.result() == ours
    assert by_id(rig.runs(state="succeeded")) == [runs[at] for at in (6, 7) if at not in theirs]
    assert len(rig.runs(state="pending")) == (ours if take is retry else 0)


@on_servers
def test_a_deletion_holds_no_block_while_it_waits_for_another(rig, sql_server, monkeypatch):
    monkeypatch.setattr("onbeat.stores.sql.database._TRIES", 1)
    runs = start(rig, [rig.run("job") for _ in range(12)])
    lower, higher = finish(rig, runs[:6]), finish(rig, runs[6:])
    with ThreadPoolExecutor(1) as thread, a_connection(rig) as connection:
        first = store_on(rig.store, connection)
        assert first.delete_history([higher[0].id]) == 1
        second = thread.submit(delete, rig, [lower[0], higher[1]])
        wait_for(lambda: is_waiting_for_a_lock(sql_server, rig.url), "the second call to wait")
        assert first.delete_history([lower[1].id]) == 1
        connection.commit()
    assert second.result() == 2
    assert layout(rig) == ([4, 4], 0)


@on_servers
def test_a_deletion_does_not_wait_for_a_block_whose_ids_only_overlap(rig):
    runs = start(rig, [rig.run("job") for _ in range(12)])
    ours, theirs = finish(rig, runs[::2]), finish(rig, runs[1::2])
    assert layout(rig) == ([6, 6], 0)
    with a_connection(rig) as connection:
        assert store_on(rig.store, connection).delete_history([theirs[0].id]) == 1
        assert [delete(rig, ours[:2]), delete(rig, ours)] == [2, 4]
    assert_stored(rig, theirs)


@on_sql
def test_pruning_spares_a_run_that_has_succeeded_anew_since_it_was_picked(rig, monkeypatch):
    runs, anew = a_block(rig, 12), []
    find = rig.store.queue.blocks.finished

    def find_and_run_again(*arguments):
        found = find(*arguments)
        assert retry(rig, runs[:6]) == 6
        rig.now += 1
        anew.extend(finish(rig, [rig.finished(run) for run in rig.claim(rig.node("job"))]))
        return found

    monkeypatch.setattr(rig.store.queue.blocks, "finished", find_and_run_again)
    assert rig.store.prune_history(START + 1, 99) == 6
    assert_stored(rig, anew)


# Other readers of the history


@on_sql
@pytest.mark.parametrize("kind", ["SQLAlchemy", "DB-API"])
def test_a_caller_in_autocommit_does_not_add_again_a_run_that_is_over(rig, monkeypatch, kind):
    node, add, outcomes = rig.node("job"), SqlQueue._resulting_ids, []

    def finish_first(*arguments):
        outcomes.extend(finish(rig, [rig.finished(run) for run in rig.claim(node)]))
        assert len(outcomes) == 6, "the runs were added twice"
        return add(*arguments)

    monkeypatch.setattr(SqlQueue, "_resulting_ids", finish_first)
    inserts = [rig.insert_params("job", str(key)) for key in range(6)]
    database = rig.store.context.database
    with database.engine.connect() if database.name == "sqlite" else a_connection(rig) as caller:
        caller.execution_options(isolation_level="AUTOCOMMIT")
        connection = caller if kind == "SQLAlchemy" else caller.connection.dbapi_connection
        assert rig.store.enqueue(inserts, False, connection) == [each.run.id for each in inserts]
    assert layout(rig) == ([6], 0)
    assert_stored(rig, outcomes)


def test_a_block_dates_what_holds_dead_rows_back_unless_it_was_rewritten(postgres):
    url = postgres.create_database()
    with closing(Rig(url)) as rig, postgres.connect(url) as holder:
        rig.store.migrate()
        holder.execute("BEGIN; SELECT txid_current()")
        runs = a_block(rig)
        rig.now += 3 * MINUTE
        assert rig.store.server_info().vacuum_blocker.name == str(holder.info.backend_pid)
        holder.execute("ROLLBACK; BEGIN; SELECT txid_current()")
        assert rig.store.server_info().vacuum_blocker is None
        assert delete(rig, runs[:1]) == 1
        assert rig.store.server_info().vacuum_blocker is None

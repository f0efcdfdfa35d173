"""`copy`, `backup` and `restore` as commands, and the backup's file."""

import gzip
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from onbeat import Admin, Scheduler
from tests.transfer.listings import listed

OLD, NEW = "sqlite:///old.db", "sqlite:///new.db"
COMMAND = [sys.executable, "-P", "-m", "onbeat"]
SAVED = Path(__file__).parents[1] / "data/backups"


def enqueue(count, **options):
    app = Scheduler(OLD, **options)

    @app.task(name="mail")
    def mail(text: str): ...

    app.enqueue_many(mail.prepare(f"é {number}") for number in range(count))
    app.admin.close()


def contents(url, namespace=None):
    with Admin(url, namespace=namespace) as admin:
        return listed(admin._context.store)


@pytest.fixture
def backup(onbeat, folder):
    enqueue(3)
    result = onbeat("backup", "jobs.jsonl", "--store", OLD)
    assert "3  pending runs" in result.out, result.err
    return folder / "jobs.jsonl"


def test_copy_shows_progress_and_counts(onbeat):
    enqueue(3, namespace="shop")
    assert "such as" not in onbeat("copy", "--from", OLD, "--to", NEW).refusal()
    flags = "--from", OLD, "--to", NEW, "--namespace", "shop", "--to-namespace", "eu"
    result = onbeat("copy", *flags)
    assert "3  pending runs" in result.out
    assert "the counts match" in result.out
    assert "loading: 3 records" in result.err
    assert contents(NEW, "eu") == contents(OLD, "shop")
    assert "is not empty" in onbeat("copy", *flags).refusal()
    assert "ends with this" in onbeat("copy", "--from", OLD, "--to", "memory://").refusal()


def test_no_password_is_shown(onbeat, backup, unreachable_url):
    for command in (
        ("copy", "--from", OLD, "--to", unreachable_url),
        ("copy", "--from", unreachable_url, "--to", NEW),
        ("restore", backup.name, "--store", unreachable_url),
        ("backup", backup.name, "--store", unreachable_url),
    ):
        assert "hunter2" not in onbeat(*command).refusal(1)


def test_a_backup_is_private_and_replaces_only_a_backup(onbeat, backup, folder):
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    enqueue(1)
    assert "4  pending runs" in onbeat("backup", backup.name, "--store", OLD).out
    assert "is not a backup" in onbeat("backup", "old.db", "--store", OLD).refusal()
    assert "is empty" in onbeat("backup", backup.name, "--store", OLD, "--namespace", "x").refusal()
    assert "cannot write" in onbeat("backup", "no/folder", "--store", OLD).refusal(1)
    assert "4  pending runs" in onbeat("restore", backup.name, "--store", NEW).out
    assert list(folder.glob("*.partial")) == []


def test_another_namespace_must_be_named(onbeat):
    enqueue(1, namespace="shop")
    onbeat("backup", "shop.jsonl", "--store", OLD, "--namespace", "shop")
    assert "--namespace shop" in onbeat("restore", "shop.jsonl", "--store", NEW).refusal()


FAULTS = {
    "is empty": lambda data: b"",
    "cut off within line 1": lambda data: data[:9],
    "cut off within line 7": lambda data: data[:-20],
    "cut off after line 6": lambda data: data[: data.rindex(b'{"end"')],
    "checksum does not match": lambda data: data.replace("é 1".encode(), "é 9".encode()),
    "count of pending is 4, not 3": lambda data: data.replace(
        b'{"token"', data.splitlines(keepends=True)[2] + b'{"token"'
    ),
    "line 3 cannot be read": lambda data: data.replace(b'"due":', b'"due"', 1),
    "UTF-8": lambda data: data.decode().encode("latin-1"),
    "goes on after its end": lambda data: data + data,
    "version 2 of the file": lambda data: b'{"onbeat_backup":2,"else":1}\n',
    "store format 99": lambda data: data.replace(b'"format":', b'"format":99,"was":', 1),
    "not an onbeat backup: its first line": lambda data: b'{"jobs": []}\n',
    "compressed with gzip": gzip.compress,
    "UTF-16": lambda data: data.decode().encode("utf-16"),
}


def test_a_bad_file_is_refused_before_the_store_is_touched(onbeat, backup, folder):
    sound = backup.read_bytes()
    for cause, spoil in FAULTS.items():
        backup.write_bytes(spoil(sound))
        assert cause in onbeat("restore", backup.name, "--store", NEW).refusal()
    assert "cannot read absent" in onbeat("restore", "absent", "--store", NEW).refusal()
    assert not (folder / "new.db").exists()


def test_a_file_that_has_passed_through_windows_is_the_same(onbeat, backup):
    backup.write_bytes(b"\xef\xbb\xbf" + backup.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert onbeat("restore", backup.name, "--store", NEW).status == 0
    assert contents(NEW) == contents(OLD)


def test_a_backup_of_each_version_is_restored(onbeat):
    (file,) = SAVED.glob("version-*.jsonl")
    result = onbeat("restore", str(file), "--store", NEW, "--namespace", "shop")
    assert "3  runs in progress" in result.out
    with Admin(NEW, namespace="shop") as admin:
        assert {run.job for run in admin.runs(state="lost")} == {"fragile"}
        assert [each.key for each in admin.schedules("remind")] == ["customer 7"]


@pytest.mark.slow
@pytest.mark.matrix
def test_pipes_and_a_restore_that_is_killed(onbeat, write):
    enqueue(2500)
    data = subprocess.run(
        [*COMMAND, "backup", "-", "--store", OLD], capture_output=True, check=True
    )
    assert b"2,500  pending runs" in data.stderr
    restore = [*COMMAND, "restore", "-", "--store", NEW]
    with subprocess.Popen(restore, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(data.stdout[:-1000])
        process.stdin.flush()
        assert b"loading" in process.stderr.readline()
        process.kill()
    write("jobs.toml", '[jobs.a]\nevery = "1h"\ncommand = "true"\n')
    node = subprocess.run([*COMMAND, "run", "jobs.toml", "--store", NEW], capture_output=True)
    assert (node.returncode, b"has not finished" in node.stderr) == (1, True)
    cut = subprocess.run(restore, input=data.stdout[:-1000], capture_output=True)
    assert (cut.returncode, b"cut off" in cut.stderr) == (2, True)
    subprocess.run(restore, input=data.stdout, capture_output=True, check=True)
    assert contents(NEW) == contents(OLD)


@pytest.mark.slow
@pytest.mark.matrix
def test_a_killed_backup_leaves_the_earlier_one(onbeat, backup, folder):
    earlier = backup.read_bytes()
    enqueue(1500)
    script = (
        "import os, onbeat; "
        f"onbeat.Admin({OLD!r}).backup('jobs.jsonl', progress=lambda *_: os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert backup.read_bytes() == earlier
    (partial,) = folder.glob(".*.partial")
    assert "is cut off" in onbeat("restore", partial.name, "--store", NEW).refusal()

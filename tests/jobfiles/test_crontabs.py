"""Crontabs, against samples whose readings are known."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from onbeat import ConfigError
from onbeat.jobfiles import declaration, parse_crontab, read_crontab
from onbeat.model.instants import from_epoch, to_epoch

SAMPLES = Path(__file__).parent.parent / "data" / "crontabs"
NEW_YEAR = datetime(2027, 1, 1, tzinfo=UTC)


def sample(name):
    return read_crontab(SAMPLES / f"{name}.crontab", system=name == "system")


def parse(*lines, system=False):
    return parse_crontab("\n".join(lines), "crontab", system=system)


def by_line(reading):
    return {reading.lines[name]: declaration(name, table) for name, table in reading.tables.items()}


def next_of(job, after=NEW_YEAR):
    return from_epoch(job.schedule.next_after(to_epoch(after, "after")))


def nexts(jobs):
    return {line: f"{next_of(job):%m-%d %H:%M}" for line, job in jobs.items()}


def assert_found(findings, expected):
    assert [each.line for each in findings] == list(expected)
    for each in findings:
        assert expected[each.line] in each.text


def test_a_users_crontab():
    reading = sample("user-shop")
    jobs = by_line(reading)
    assert nexts(jobs) == {
        8: "01-01 08:00",
        10: "01-01 00:35",
        12: "01-03 03:15",
        13: "01-01 17:00",
        14: "01-02 00:00",
    }
    assert {line: job.action.command for line, job in jobs.items()} == {
        8: '/opt/shop/bin/report --title "$REPORT_TITLE"',
        10: "/opt/shop/bin/sync-stock # every 35 minutes?",
        12: "/opt/shop/bin/backup --name shop-$(date +%Y%m%d)",
        13: "/opt/shop/bin/notify",
        14: "MODE=full /opt/shop/bin/reindex",
    }
    assert jobs[8].action.shell == "/bin/bash"
    assert jobs[8].action.env == {
        "SHELL": "/bin/bash",
        "MAILTO": "ops@example.invalid",
        "PATH": "$HOME/bin:/usr/bin:/bin",
        "REPORT_TITLE": "Daily sales ",
        "REGION": "eu # was us",
    }
    assert jobs[12].action.env["MAILTO"] == ""
    assert jobs[13].action.stdin == "Hello team,\n\nStock is at 80% today.\n"
    assert_found(reading.warnings, {3: "MAILTO", 4: "PATH", 6: "REGION", 15: "@reboot"})
    assert not reading.mistakes


def test_each_zone_governs_the_entries_below_it():
    reading = sample("zones")
    jobs = by_line(reading)
    assert nexts(jobs) == {
        2: "01-01 06:00",
        4: "01-01 07:30",
        5: "01-01 06:30",
        8: "01-01 03:30",
        9: "01-11 03:30",
        11: "01-03 00:00",
    }
    spring, autumn = datetime(2027, 3, 14, tzinfo=UTC), datetime(2027, 11, 7, tzinfo=UTC)
    assert next_of(jobs[4], spring) == spring.replace(hour=7)
    assert next_of(jobs[5], autumn) == autumn.replace(hour=5, minute=30)
    assert next_of(jobs[5], next_of(jobs[5], autumn)).day == 8
    assert jobs[11].action.env == {"TZ": "Europe/Berlin"}
    assert_found(reading.warnings, {9: "both"})


def test_a_crontab_saved_on_windows():
    reading = sample("windows-edited")
    jobs = by_line(reading)
    assert nexts(jobs) == {4: "01-01 00:05", 5: "01-02 00:00", 6: "01-01 04:05", 7: "01-01 01:00"}
    assert jobs[4].action.command.endswith("2>&1")
    assert jobs[4].action.env == {"APP_ENV": "production"}
    assert jobs[5].action.command == '/opt/site/bin/export --day "$(date +'
    assert jobs[5].action.stdin == 'F)"\n'
    assert_found(reading.warnings, {None: "carriage returns", 5: "write \\%"})


def test_a_system_crontab_keeps_its_good_entries_beside_its_mistakes():
    reading = sample("system")
    jobs = by_line(reading)
    assert nexts(jobs) == {6: "01-01 00:17", 7: "01-01 08:05", 8: "02-01 00:00"}
    assert [job.action.user for job in jobs.values()] == ["root", "www-data", "backup"]
    assert jobs[6].action.command == "cd / && /opt/ops/bin/hourly"
    assert jobs[8].action.command == "/opt/ops/bin/archive --keep=12"
    assert_found(reading.warnings, {4: "MAILTO", 9: "@reboot"})
    assert_found(reading.mistakes, {11: "user column", 12: "hour '24'", 13: "never fires"})


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", " \t\n"),
        lambda text: text.replace("\n", "\n\n  "),
        lambda text: text.replace(" * ", "\t*  "),
        lambda text: text.replace("FRI", "fri").replace("@daily", "@Daily"),
        lambda text: text.partition("\n@reboot")[0],
    ],
)
def test_the_way_it_was_saved_changes_nothing(change, tmp_path):
    path = tmp_path / "crontab"
    path.write_bytes(change((SAMPLES / "user-shop.crontab").read_text()).encode())
    assert read_crontab(path).tables == sample("user-shop").tables


def test_names_do_not_depend_on_order_and_never_collide():
    blocks = [f"CRON_TZ={zone}\n@daily /bin/a" for zone in ("UTC", "Asia/Tokyo", "UTC")]
    blocks.append("CRON_TZ=UTC\n@hourly cd /srv && X=1 ./b.sh")
    tables = parse(*blocks).tables
    assert [name.partition("-")[0] for name in tables] == ["a", "a", "a", "b.sh"]
    assert parse(*blocks[1:], blocks[0]).tables == parse(*reversed(blocks)).tables == tables


def test_a_comment_sets_the_name_and_options_of_the_next_line_only():
    reading = parse(
        "# onbeat: name=backup retries=2 overlap=skip",
        "@daily a",
        "# onbeat: name=off",
        "# @daily b",
        "@daily c",
    )
    backup, other = by_line(reading).values()
    assert (backup.name, backup.definition.retries, backup.definition.overlap) == (
        "backup",
        2,
        "skip",
    )
    assert other.name.startswith("c-")
    assert (other.definition.overlap, other.definition.missed) == ("allow", "skip")
    assert_found(reading.warnings, {3: "ignored"})


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["# onbeat: nmae=a", "@daily a"], {1: "did you mean name?"}),
        (["0\xa08 * * * a"], {1: "use spaces or tabs"}),
        (["# onbeat: backup", "@daily a"], {1: "name=backup"}),
        (["# onbeat: name=a", "@daily a"] * 2, {4: "line 2"}),
        (["CRON_TZ=Europe/Berln", "@daily a"], {1: "Europe/Berlin", 2: "Europe/Berlin"}),
        (["export TOKEN=hunter2"], {1: "'export TOKEN=...' is neither"}),
        (["@every 5m a"], {1: 'every = "5m" in a jobs file'}),
        (["export A=1", "0 8 * * *", "@dayly a"], {1: "neither", 2: "no command", 3: "macro"}),
    ],
)
def test_mistakes_are_given_by_line(lines, expected):
    assert_found(parse(*lines).mistakes, expected)


@pytest.mark.parametrize(
    ("line", "doubt"),
    [("0 0 8 * * * a", "sixth"), ("@daily root a", "--system"), ("@daily date +%F", "bare %")],
)
def test_likely_slips_get_a_warning(line, doubt):
    assert_found(parse(line).warnings, {1: doubt})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("@daily a\n@daily café".encode("cp1252"), "not UTF-8 text: line 2"),
        ("@daily a".encode("utf-16"), "not UTF-8"),
        ("@daily a".encode("utf-16-le"), "NUL"),
        (b"#" * (2 * 1024 * 1024 + 1), "larger than 2 MiB"),
        (b"@daily a\n" * 10_001, "more than 10,000 jobs"),
        (b"A=" + b"x" * 1_000_000 + b"\n@daily a" * 100, "too many settings"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_names_the_cause(content, cause, tmp_path):
    path = tmp_path / "crontab"
    if content:
        path.write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        read_crontab(path)

"""Crontabs, against samples whose readings are known."""

import pwd
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest

from onbeat import ConfigError
from onbeat._core.time import from_epoch, to_epoch
from onbeat._jobfiles import declaration, parse_crontab, read_crontab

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
    assert_found(reading.warnings, {4: "MAILTO", 9: "@reboot", 13: "switched off"})
    assert_found(reading.mistakes, {11: "user column", 12: "hour '24'"})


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
        (
            ["@daily a\xa0--all", "A\xa0=1", "\ufeff@daily a"],
            dict.fromkeys((1, 2, 3), "-break space"),
        ),
        (["# onbeat: name=a\xa0retries=2", "@daily a"], {1: "no-break space"}),
        (["@daily \x1b[31ma\x1b[0m", "\x1b[32m# a"], {1: "colour codes", 2: "colour codes"}),
        (["```cron", "@daily a", "```"], {1: "code fence", 3: "code fence"}),
        (["@daily a \\", "  --all"], {1: "does not continue lines", 2: "neither"}),
        (["0~60 * * * * a", "1~2~3 * * * * a"], {1: "'0~60' is out of range", 2: "like 0~30"}),
        (["0 9 * JNA * a", "0 9 * * MOM a"], {1: "month 'JNA'", 2: "before 'MOM'"}),
        (["@every 1M a"], {1: "@every='1M'"}),
        (["export A=1", "0 8 * * *", "@dayly a"], {1: "neither", 2: "no command", 3: "macro"}),
    ],
)
def test_mistakes_are_given_by_line(lines, expected):
    assert_found(parse(*lines).mistakes, expected)


@pytest.mark.parametrize(
    ("line", "doubt"),
    [
        ("@daily no-such-user /bin/a", "if that is a user column, add --system"),
        ("@daily no-such-user php a.php", "if that is a user column, add --system"),
        ("@daily date +%F", "bare %"),
    ],
)
def test_likely_slips_get_a_warning(line, doubt):
    assert_found(parse(line).warnings, {1: doubt})


@pytest.mark.parametrize("user", ["", "root "], ids=["user", "system"])
@pytest.mark.parametrize(
    ("times", "cause"),
    [
        ("0 0 9 * * MON-FRI", "is 6 time fields.*remove the seconds"),
        ("0 0 9 * * mon", "is 6 time fields"),
        ("0 0 9 * * 1-5", "is 6 time fields"),
        ("0 0 0 * * *", "is 6 time fields"),
        ("*/10 * * * * *", "is 6 time fields"),
        ("0 0 9 L * ?", "is 6 time fields"),
        ("0 0 9 ? * FRIL", "is 6 time fields"),
        ("0 0 9 ? * 2#1 2030", "is 7 time fields"),
        ("0 9 * * * 2030", "remove the year"),
        ("0, 30 9 * * *", "remove the space"),
        ("* /5 * * * *", "remove the space"),
        ("0 9 * * MON - FRI", "remove the space"),
        ("0 9 * * 1 ,3", "remove the space"),
        ("0 9 * *", "only 4 time fields before"),
        ("*/5* * * *", "only 4 time fields before"),
        ("09:30", "only 1 time field before"),
        ("@daily 0 3 * * *", "'@daily' stands for all five"),
        ("0 9 * * * Europe/Berlin", "put CRON_TZ=Europe/Berlin on a line"),
        ("root 0 9 * * *", "'root' comes before the time fields"),
        ("TZ=UTC 0 9 * * *", "an entry follows the setting 'TZ'"),
        ("0 8 * * * root /bin/b 0 9 * * *", "time fields of another entry"),
    ],
)
def test_shifted_fields_are_a_mistake_that_names_the_cause(times, cause, user):
    reading = parse(f"{times} {user}/bin/a --all now", system=bool(user))
    (mistake,) = reading.mistakes
    assert re.search(cause, mistake.text)
    assert not reading.tables


@pytest.mark.parametrize(
    "rest",
    [
        "www-data php /srv/shop/cron.php",
        "root\treindex",
        "postgres vacuumdb --all",
        "deploy bin/reindex",
        "no-such-user cd /srv && ./a",
    ],
)
def test_a_user_column_needs_system(rest):
    assert_found(parse(f"0 9 * * * {rest}").mistakes, {1: "add --system"})
    (table,) = parse(f"0 9 * * * {rest}", system=True).tables.values()
    assert [table["user"], table["command"]] == rest.split(None, 1)


@pytest.mark.parametrize("command", ["cd /app && npm run a", "/usr/local/bin/node a.js"])
def test_a_user_of_another_host_may_have_a_programs_name(command):
    (table,) = parse(f"0 9 * * * node {command}", system=True).tables.values()
    assert (table["user"], table["command"]) == ("node", command)


def test_each_account_of_this_host_is_known_as_a_user(tmp_path):
    for account in pwd.getpwall()[:20]:
        reading = parse(f"PATH={tmp_path}", f"@daily {account.pw_name} /bin/a")
        assert_found(reading.mistakes, {2: "add --system"})


@pytest.mark.parametrize(
    "rest", ["php cron.php", "cd /srv && ./a", "reindex --all", "KEY=hunter2 a"]
)
def test_system_needs_a_user_column(rest):
    (mistake,) = parse(f"0 9 * * * {rest}", system=True).mistakes
    assert "is in the user column" in mistake.text
    assert "hunter2" not in mistake.text


@pytest.mark.parametrize(
    "command",
    [
        "7z a backup.7z data",
        "w > who.log",
        "~/bin/a",
        "/sun",
        "monitor sat",
        "backup --full",
        "backup shop",
        "mail ops@example.invalid",
        "php /srv/cron.php",
        "docker exec shop reindex",
        "sleep $(( 60 * 60 * 2 ))",
        "echo '0 9 * * * a\xa0b'",
        "a # was 0 9 * * * b",
    ],
)
def test_a_command_that_only_looks_shifted_is_taken_as_it_is(command):
    reading = parse("WHEN=0 9 * * *", f"0 9 * * * {command}")
    assert (reading.mistakes, reading.warnings) == ([], [])
    assert [table["command"] for table in reading.tables.values()] == [command]


def test_a_program_on_the_crontabs_path_is_no_user(tmp_path):
    (tmp_path / "deploy").touch(mode=0o755)
    reading = parse(f"PATH={tmp_path}", "@daily deploy /srv/shop")
    assert [table["command"] for table in reading.tables.values()] == ["deploy /srv/shop"]


@pytest.mark.parametrize(
    ("times", "field", "values"),
    [
        ("6~15 3 * * *", 0, range(6, 16)),
        ("~ 3 * * *", 0, range(60)),
        ("0 ~5 * * *", 1, range(6)),
        ("0 22~1 * * *", 1, [22, 23, 0, 1]),
        ("0 3 ~ * *", 2, range(1, 29)),
        ("0 3 1 10~ *", 3, [10, 11, 12]),
        ("0 3 * * ~", 4, range(7)),
        ("0 3 * * mon~fri", 4, range(1, 6)),
        ("~/20 3 * * *", 0, [f"{n},{n + 20},{n + 40}" for n in range(20)]),
        ("0,30~31 3 * * *", 0, ["0,30", "0,31"]),
    ],
)
def test_random_ranges_spread_entries_over_the_range(times, field, values):
    reading = parse(*(f"{times} /bin/a {number}" for number in range(400)))
    picked = {table["cron"].split()[field] for table in reading.tables.values()}
    assert picked == set(map(str, values))


def test_a_random_range_picks_the_same_on_every_node_and_after_an_edit():
    for command in ("/bin/a", "/bin/a --all"):
        tables = parse("# onbeat: name=backup", f"~ 1~4 * * * {command}").tables
        assert tables["backup"]["cron"] == "26 4 * * *"


@pytest.mark.parametrize(
    ("line", "plain"),
    [
        ("-*/5 * * * * root /bin/a", "*/5 * * * * root /bin/a"),
        ("-@daily root /bin/a", "@daily root /bin/a"),
        ("0 9 * * * root -n /bin/a -n", "0 9 * * * root /bin/a -n"),
        ("0 9 * * * root -q -ns /bin/a", "# onbeat: overlap=skip\n0 9 * * * root /bin/a"),
    ],
)
def test_the_flags_of_cronie_and_the_bsds(line, plain):
    reading = parse(line, system=True)
    assert len(reading.tables) == 1
    assert reading.tables == parse(plain, system=True).tables


@pytest.mark.parametrize("times", ["0 0 31 2 *", "0 5 30 feb *", "* * 31 4,6 *"])
def test_a_date_that_never_comes_switches_an_entry_off(times):
    reading = parse(f"{times} /bin/off", "0 0 29 2 * /bin/leap", "0 0 31 2 MON /bin/mondays")
    assert_found(reading.warnings, {1: "switched off"})
    assert nexts(by_line(reading)) == {2: "02-29 00:00", 3: "02-01 00:00"}
    assert not reading.mistakes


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


def test_every_takes_an_interval_before_the_command():
    parsed = parse("@every 1h30m backup --all")
    (table,) = parsed.tables.values()
    assert (table["cron"], table["command"]) == ("@every 1h30m", "backup --all")
    assert not parsed.mistakes

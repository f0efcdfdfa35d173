"""Whole cron expressions: macros, the fields of each dialect, and telling the dialects apart."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import sha256
from typing import get_args

from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.time import to_millis
from onbeat.triggers.cron.fields import (
    HOUR,
    MINUTE,
    MONTH,
    QUARTZ_LIKE,
    SECOND,
    UNIX_FIELDS,
    YEAR,
    CronDialect,
    FieldReader,
)
from onbeat.triggers.cron.foreign import advice_for
from onbeat.triggers.cron.pattern import DayRule, Pattern, TimesOfDay

LONGEST_EXPRESSION = 1000
DIALECTS = get_args(CronDialect)
_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_FIELD_COUNTS = {
    "unix": (5,),
    "spring": (6,),
    "quartz": (6, 7),
    "celery": (5,),
    "aws": (6,),
    None: (5, 6, 7),
}
_FIVE_FIELDS = "minute, hour, day of month, month, day of week"
_LAYOUTS = {
    "unix": f"Unix takes 5: {_FIVE_FIELDS}",
    "spring": f"Spring takes 6: second, {_FIVE_FIELDS}",
    "quartz": f"Quartz takes 6 or 7: second, {_FIVE_FIELDS} and an optional year",
    "celery": f"Celery takes 5: {_FIVE_FIELDS}",
    "aws": f"AWS takes 6: {_FIVE_FIELDS}, year",
    None: f"give 5 ({_FIVE_FIELDS}), 6 (a second first), 7 (also a year last) "
    "or a macro such as @daily",
}
_ZONE_PREFIX = re.compile(r"\s*(?:CRON_)?TZ=(\S*)(.*)", re.DOTALL)
_AWS_CALL = re.compile(r"(cron|rate)\((.*)\)")
_AWS_RATE = re.compile(r"([0-9]+) (minute|hour|day)s?")


@dataclass(frozen=True, slots=True)
class ParsedCron:
    """An expression as one dialect understands it."""

    expression: str
    dialect: CronDialect
    pattern: Pattern
    # Whether Spring's or Quartz's own parser takes this spelling; unused for Unix.
    strict: bool
    # The zone that a `CRON_TZ=` or `TZ=` prefix names. `expression` is without the prefix.
    timezone: str | None = None


@dataclass(frozen=True, slots=True)
class ParsedInterval:
    """An expression that gives an interval: `@every 5m`, or AWS's `rate(5 minutes)`."""

    expression: str
    dialect: CronDialect
    interval_ms: int
    timezone: str | None = None


def read_cron(expression: str, dialect: str | None) -> ParsedCron:
    """Like `read_cron_or_interval`, for where only times on the clock make sense."""
    parsed = read_cron_or_interval(expression, dialect)
    if isinstance(parsed, ParsedInterval):
        raise ConfigError(
            f"cron expression {short_repr(expression)} is an interval, and matches no time on the "
            'clock; give fields, such as "* 0-7 * * MON"'
        )
    return parsed


def read_cron_or_interval(expression: str, dialect: str | None) -> ParsedCron | ParsedInterval:
    """Parse an expression, detecting its dialect if none is given, or raise `ConfigError`."""
    if not isinstance(expression, str):
        raise ConfigError(
            f'cron expression {short_repr(expression)} is not text, such as "0 8 * * *"'
        )
    if len(expression) > LONGEST_EXPRESSION:
        raise ConfigError(
            f"cron expression {short_repr(expression)} has {len(expression):,} characters; "
            f"shorten it to {LONGEST_EXPRESSION:,} with ranges and steps"
        )
    if dialect is not None and dialect not in DIALECTS:
        raise ConfigError(
            f"dialect={short_repr(dialect)} is not a cron dialect; "
            'use "unix", "spring", "quartz", "celery" or "aws"'
        )
    prefix = _ZONE_PREFIX.fullmatch(expression)
    body = prefix[2] if prefix else expression
    try:
        parsed = _read(body, dialect)
        if prefix and dialect is None and isinstance(parsed, ParsedCron):
            _check_against_robfig(parsed)
    except ConfigError as error:
        is_aws = dialect == "aws" or body.lstrip().startswith("cron(")
        problem = error if is_aws else advice_for(body, prefix[1] if prefix else None) or error
        raise ConfigError(f"cron expression {short_repr(expression)}: {problem}") from None
    return replace(parsed, timezone=prefix[1]) if prefix else parsed


def names_a_zone(expression: object) -> bool:
    """Whether the expression starts with `CRON_TZ=` or `TZ=`."""
    return isinstance(expression, str) and bool(_ZONE_PREFIX.match(expression))


def without_random_ranges(expression: str, seed: str) -> str:
    """Five fields with a value picked for each `~`. Every node picks the same for one `seed`."""
    fields = expression.split()
    if "~" not in expression or len(fields) != 5 or len(expression) > LONGEST_EXPRESSION:
        return expression
    reader, picked = FieldReader("unix"), []
    for field, text in zip(UNIX_FIELDS, fields, strict=True):
        chance = int.from_bytes(sha256(f"{field.name} {seed}".encode()).digest())
        items = [
            reader.picked(field, item, chance) if "~" in item else item for item in text.split(",")
        ]
        picked.append(",".join(items))
    return " ".join(picked)


@lru_cache(maxsize=4096)
def _read(expression: str, dialect: CronDialect | None) -> ParsedCron | ParsedInterval:
    fields = expression.split()
    if call := _AWS_CALL.fullmatch(" ".join(fields)):
        if dialect not in (None, "aws"):
            raise ConfigError(
                f'{call[1]}(...) belongs to AWS; set the dialect to "aws", or to none'
            )
        inside = call[2].strip()
        return _aws_rate(inside) if call[1] == "rate" else _aws_cron(inside)
    if fields and fields[0].lower() == "@every":
        return _every(" ".join(fields[1:]), dialect or "unix")
    if fields and fields[0].startswith("@"):
        macro = " ".join(fields)
        parsed = _read_as(_expand(macro), "unix")
        return replace(parsed, expression=macro, dialect=dialect or "unix")
    _check_count(fields, dialect)
    if dialect is None and len(fields) == 6:
        return _spring_or_quartz(expression)
    if dialect is None:
        dialect = "unix" if len(fields) == 5 else "quartz"
    return _read_as(expression, dialect)


def _check_count(fields: list[str], dialect: CronDialect | None) -> None:
    if len(fields) not in _FIELD_COUNTS[dialect]:
        found = "1 field" if len(fields) == 1 else f"{len(fields)} fields"
        raise ConfigError(f"found {found}; {_LAYOUTS[dialect]}")


def _aws_cron(inside: str) -> ParsedCron:
    _check_count(inside.split(), "aws")
    return replace(_read_as(inside, "aws"), expression=f"cron({inside})")


def _aws_rate(inside: str) -> ParsedInterval:
    if not (rate := _AWS_RATE.fullmatch(inside)):
        raise ConfigError("a rate is a whole number of minutes, hours or days, as in rate(2 hours)")
    interval = to_millis(f"{rate[1]}{rate[2][0]}", "rate", at_least=60_000)
    return ParsedInterval(f"rate({inside})", "aws", interval)


def _every(duration: str, dialect: CronDialect) -> ParsedInterval:
    if not duration:
        raise ConfigError("@every needs an interval, as in @every 1h30m")
    # robfig/cron drops any fraction of a second, and waits for at least one.
    seconds = max(1, to_millis(duration, "@every", at_least=1) // 1000)
    return ParsedInterval(f"@every {duration}", dialect, seconds * 1000)


def _expand(macro: str) -> str:
    name = macro.lower()
    if name in _MACROS:
        return _MACROS[name]
    if name == "@reboot":
        raise ConfigError(
            "@reboot names no time, and a cluster has no single start; "
            "call the function when your application starts instead"
        )
    raise ConfigError(f"this is not a known macro; use one of {', '.join(_MACROS)}, or @every 5m")


def _spring_or_quartz(expression: str) -> ParsedCron:
    """Read six fields in the dialect whose own parser takes them, and refuse any ambiguity."""
    parses, errors = [], {}
    candidates: tuple[CronDialect, ...] = ("spring", "quartz")
    for dialect in candidates:
        try:
            parses.append(_read_as(expression, dialect))
        except ConfigError as error:
            errors[dialect] = error
    if not parses:
        raise errors["quartz" if "?" in expression else "spring"]
    first, *others = [parsed for parsed in parses if parsed.strict] or parses
    # The two dialects can differ only in how they number and step through weekdays.
    if others and not first.pattern.days.selects_same_days(others[0].pattern.days):
        raise ConfigError(
            f"day of week {short_repr(expression.split()[5])} means "
            f"{_weekdays(first.pattern.days)} in Spring "
            f"but {_weekdays(others[0].pattern.days)} in Quartz; "
            'set the dialect to "spring" or "quartz", or write the days by name'
        )
    return first


def _check_against_robfig(parsed: ParsedCron) -> None:
    """Refuse days that robfig/cron, where the zone prefix comes from, would read otherwise."""
    if parsed.dialect not in ("unix", "spring") or parsed.expression.startswith("@"):
        return
    day, _, weekday = parsed.expression.split()[-3:]
    reader, ours = FieldReader("unix"), parsed.pattern.days
    # There a star with a longer step counts as a field that is set.
    either = not {*day.split(","), *weekday.split(",")} & {"*", "?", "*/1"}
    theirs = DayRule(reader.month_days(day), reader.weekdays(weekday), either=either)
    if ours.selects_same_days(theirs):
        return
    name = parsed.dialect.title()
    if ours.either == either:
        difference = (
            f"day of week {short_repr(weekday)} means {_weekdays(ours)} in {name} "
            f"but {_weekdays(theirs)} in robfig/cron"
        )
        remedy = "write the days by name"
    else:
        rules = {True: "either", False: "both"}
        difference = (
            f"of day of month {short_repr(day)} and day of week {short_repr(weekday)}, a day must "
            f"match {rules[ours.either]} in {name}, but {rules[either]} in robfig/cron"
        )
        remedy = "give the job two triggers, one for each field" if either else "write * alone"
    raise ConfigError(
        f"{difference}, whose zone prefix this has; for {name}'s reading, set the dialect to "
        f'"{parsed.dialect}", and for robfig/cron\'s, {remedy}'
    )


def _weekdays(days: DayRule) -> str:
    return ", ".join(map(str, sorted(days.weekdays)))


def _read_as(expression: str, dialect: CronDialect) -> ParsedCron:
    reader = FieldReader(dialect)
    fields = expression.split()
    if len([part for part in expression.split(" ") if part.strip()]) != len(fields):
        reader.lenient_in("spring")  # A tab alone does not separate its fields.
    with_seconds = fields if dialect in ("spring", "quartz") else ["0", *fields]
    second, minute, hour, day, month, weekday, *year = with_seconds
    pattern = Pattern(
        times=TimesOfDay(
            seconds=reader.numbers(SECOND, second),
            minutes=reader.numbers(MINUTE, minute),
            hours=reader.numbers(HOUR, hour),
        ),
        days=_day_rule(reader, day, weekday),
        months=reader.numbers(MONTH, month),
        years=None if year in ([], ["*"]) else reader.numbers(YEAR, year[0]),
        fixed_time=not (_starts_with_star(minute) or _starts_with_star(hour)),
    )
    return ParsedCron(" ".join(fields), dialect, pattern, reader.strict)


def _day_rule(reader: FieldReader, day: str, weekday: str) -> DayRule:
    month_days, weekdays = reader.month_days(day), reader.weekdays(weekday)
    if reader.dialect in QUARTZ_LIKE and not {day, weekday} & {"*", "?"}:
        raise ConfigError(
            f"day of month {short_repr(day)} and day of week {short_repr(weekday)} "
            f"cannot both be set in {QUARTZ_LIKE[reader.dialect]}; for the days that match either, "
            'give the job two triggers. For those that match both, use the "spring" dialect, '
            "with a second first, no year, and the weekdays by name"
        )
    if [day, weekday].count("?") != 1:
        reader.lenient_in("quartz")
    either = reader.dialect == "unix" and not (_starts_with_star(day) or _starts_with_star(weekday))
    return DayRule(month_days, weekdays, either=either)


def _starts_with_star(field: str) -> bool:
    # ? stands for *, and Quartz's /5 for */5.
    return field.startswith(("*", "?", "/"))

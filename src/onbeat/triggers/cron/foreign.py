"""Recognises the schedules of other systems among refused expressions, and says what to write.

Advice about one field would mislead here: with `*` for its `?`, AWS's daily `0 10 * * ? *` is an
hourly Spring expression.
"""

import re

from onbeat.triggers.cron.fields import UNIX_FIELDS, CronField

_HASHED = re.compile(r"H(?:\((?P<start>[0-9]+)-(?P<end>[0-9]+)\))?(?P<step>/[0-9]+)?")
_SYSTEMD_WORDS = {
    "minutely": "* * * * *",
    "hourly": "0 * * * *",
    "daily": "0 0 * * *",
    "weekly": "0 0 * * MON",
    "monthly": "0 0 1 * *",
    "quarterly": "0 0 1 1,4,7,10 *",
    "semiannually": "0 0 1 1,7 *",
    "yearly": "0 0 1 1 *",
    "annually": "0 0 1 1 *",
}
_PART = r"[0-9*][0-9*,./]*"
_ZONE = r"UTC|[A-Za-z]+/[\w/+-]+"
_SYSTEMD = re.compile(
    r"(?:(?P<weekday>(?:mon|tue|wed|thu|fri|sat|sun)[a-z,.-]*) )?"
    rf"(?:(?:(?P<year>{_PART})-)?(?P<month>{_PART})(?P<direction>[-~])(?P<day>{_PART}) )?"
    rf"(?:(?P<hour>{_PART}):(?P<minute>{_PART})(?::(?P<second>{_PART}))? )?"
    rf"(?:(?P<zone>{_ZONE}) )?",
    re.ASCII | re.IGNORECASE,
)


def advice_for(expression: str, zone: str | None) -> str | None:
    """What to write for an expression of AWS, Jenkins or systemd. None for any other.

    `zone` is that of the `TZ=` prefix which the expression had, if any.
    """
    fields = expression.split()
    return _aws(fields) or _jenkins(fields, zone) or _systemd(fields, zone)


def _quoted(fields: list[str], zone: str | None) -> str:
    return repr(" ".join([f"CRON_TZ={zone}", *fields] if zone else fields))


def _aws(fields: list[str]) -> str | None:
    if fields and fields[0].startswith("at("):
        return "this is AWS's form for a single time; give that time, with its offset, to At"
    if len(fields) == 6 and ("?" in (fields[2], fields[4]) or re.match("[0-9]{4}", fields[5])):
        return (
            "these look like the fields of AWS, with the minute first and the year last; "
            'if they are, set the dialect to "aws", or put them inside cron(...)'
        )
    return None


def _jenkins(fields: list[str], zone: str | None) -> str | None:
    items = [field.split(",") for field in fields]
    if len(fields) != 5 or not any(_HASHED.fullmatch(item) for each in items for item in each):
        return None
    plain = [
        ",".join(_unhashed(field, item) for item in each)
        for field, each in zip(UNIX_FIELDS, items, strict=True)
    ]
    # Jenkins requires both day fields to match, as Celery does.
    dialect = "" if "*" in (plain[2], plain[4]) else ' with the dialect "celery"'
    return (
        "H is Jenkins's, and stands for a value picked from the job's name; "
        f"with the first value for each, it is {_quoted(plain, zone)}{dialect}. "
        "The option jitter spreads the starts of jobs"
    )


def _unhashed(field: CronField, item: str) -> str:
    if not (match := _HASHED.fullmatch(item)):
        return item
    if not match["step"]:
        return match["start"] or str(field.low)
    return (f"{match['start']}-{match['end']}" if match["start"] else "*") + match["step"]


def _systemd(fields: list[str], zone: str | None) -> str | None:
    text = " ".join(fields).removeprefix("OnCalendar=")
    lead = "this is systemd's calendar form"
    word, _, rest = text.partition(" ")
    if word.lower() in _SYSTEMD_WORDS and (not rest or re.fullmatch(_ZONE, rest)):
        fields = _SYSTEMD_WORDS[word.lower()].split()
        return f"{lead}; the equivalent is {_quoted(fields, rest or zone)}"
    match = _SYSTEMD.fullmatch(f"{text} ")
    if not match or not (match["weekday"] or match["year"] or match["hour"]):
        return None
    if equivalent := _systemd_as_cron(match, match["zone"] or zone):
        return f"{lead}; the equivalent is {equivalent}"
    return f"{lead}, and no one cron expression is its equivalent; use several, or exclusions"


def _systemd_as_cron(match: re.Match[str], zone: str | None) -> str | None:
    def part(name: str, default: str) -> str:
        text = (match[name] or default).replace("..", "-").rstrip(",").upper()
        return re.sub(r"\b0(?=[0-9])", "", text)

    second, minute, hour = (part(name, "0") for name in ("second", "minute", "hour"))
    day, month, weekday, year = (part(name, "*") for name in ("day", "month", "weekday", "year"))
    if match["direction"] == "~":
        if not day.isdigit():
            return None
        day = "L" if day == "1" else f"L-{int(day) - 1}"
    both_days = "*" not in (day, weekday)
    fields, dialect = [minute, hour, day, month, weekday], None
    if "." in second or (year != "*" and (both_days or not re.match("[0-9]{4}", year))):
        return None
    if year != "*":
        fields, dialect = [second, *fields, year], "quartz"
    elif both_days or second != "0":
        fields, dialect = [second, *fields], "spring"
    return _quoted(fields, zone) + (f' with the dialect "{dialect}"' if dialect else "")

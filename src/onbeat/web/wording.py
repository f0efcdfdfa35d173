"""Rewords onbeat's own messages for somebody who reads them in the console.

`Admin`, the doctor and the stores word a message once, with a command as its remedy and ISO 8601
for its times, which suits the commands and the REST API. Here a command becomes the page or button
that does the same, and a time is written as the pages write it.
"""

import re
from collections.abc import Callable
from datetime import datetime
from typing import TypeAlias

TimeFormat: TypeAlias = Callable[[datetime], str]

# Each phrase that names a command or a route, and what the console says in its place.
_PHRASES = {
    "`onbeat jobs` lists them": "the Jobs page lists them",
    "`onbeat export` lists them": "the Jobs page lists them",
    "GET stored-jobs lists them": "the Jobs page lists them",
    "`onbeat runs` lists them": "it may have been discarded, or have left the history",
    "`onbeat nodes` lists them": "the Nodes page lists them",
    "`onbeat batches` lists them": "the Batches page lists them",
    "/api/v1/openapi.json lists what does": "check the address",
    "log in, or send the header `Authorization: Bearer TOKEN`": "sign in",
    "run `onbeat migrate`, or the output of `onbeat migrate --sql`": "migrate the store",
    "run `onbeat migrate`": "migrate the store",
    "an `onbeat copy` or `onbeat restore`": "a copy or a restore",
    "start one with `onbeat run`": "start one",
    "`onbeat resume --all`": "Resume everything, on the overview,",
    "see its last runs with `onbeat runs --job`": "see its last runs on its page",
    "`onbeat delete --force` drops its pending runs once it is retired": (
        "cancel its pending runs, and delete it once it is retired"
    ),
    "give it up with `onbeat cancel-batch`": "cancel it on its page",
    "`onbeat runs --tracebacks --job` shows why": "the run's page shows why",
    "`onbeat retry`": "Retry",
    "`onbeat pause`": "Pause, on its page,",
    "`onbeat cancel`": "Cancel, on its page,",
    "`onbeat remove` drops it": "remove it",
    "`onbeat run-now`": "Run now",
    "run `onbeat reset-cursor`": "reset the job's cursor",
    "reset-cursor resumes": "resetting the cursor resumes",
    "`onbeat locks --force-open`": "force it open on the Locks page",
    "in `onbeat locks`": "on the Locks page",
}

_INSTANT = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d(?::\d\d)?)"
_REWORDED = re.compile(
    # What is in quotes is the user's own text, and what follows "write" is for them to type.
    r"""(?<!\w)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|; write [^;]*"""
    rf"|(?P<phrase>{'|'.join(map(re.escape, _PHRASES))})|(?<!=)(?P<instant>{_INSTANT})"
)
_INSTANT_IN_REASON = re.compile(rf"(?:(?<=the last at )|(?<= until )){_INSTANT}")
# The last line of a traceback, such as "ValueError: no paper".
_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*_*[A-Z]\w*: ")


def reword(message: str, format_time: TimeFormat) -> str:
    """Return an error, a finding or a problem without its commands, routes and raw times."""

    def replacement(found: re.Match[str]) -> str:
        if found["phrase"]:
            return _PHRASES[found["phrase"]]
        return _time_text(found[0], format_time) if found["instant"] else found[0]

    return _REWORDED.sub(replacement, message)


def reword_reason(reason: str, format_time: TimeFormat) -> str:
    """Return a run's reason without raw times. A handler's own error stays as it is."""
    if _EXCEPTION.match(reason):
        return reason
    return _INSTANT_IN_REASON.sub(lambda found: _time_text(found[0], format_time), reason)


def _time_text(text: str, format_time: TimeFormat) -> str:
    try:
        return format_time(datetime.fromisoformat(text))
    except ValueError:
        return text

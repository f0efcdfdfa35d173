"""Writes a command's results to stdout, as text, JSON or a table.

Names, reasons and output come from the store, so they are made safe to print first: passwords are
hidden, and control characters are spelled out.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

import msgspec
import typer
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from onbeat.admin import RunRecord, ScheduleRecord, StepRecord

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

_COLUMN_GAP = "  "
_INDENT = "    "
_STATE_STYLES = {
    **dict.fromkeys(["active", "alive", "succeeded"], "green"),
    **dict.fromkeys(["held", "pending", "running"], "cyan"),
    **dict.fromkeys(["cancelled", "draining", "paused", "silent", "skipped", "standby"], "yellow"),
    **dict.fromkeys(["dead", "failed", "lost"], "red"),
    **dict.fromkeys(["free", "left", "retired"], "dim"),
}

_FIELDS_WITH_JSON = ("arguments", "meta", "carried", "result")
_NOT_PRINTABLE_ASCII = re.compile(r"[^ -~]+")


def printable(text: str) -> str:
    """Return one line, with whatever a terminal would act on spelled out, such as `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> list[str]:
    """Split `text` into lines, and make each safe to print."""
    return [printable(line.expandtabs()) for line in text.rstrip("\n").split("\n")]


def write(text: str) -> None:
    """Print `text` as it is. If the reader has gone, as `head` does, end the command quietly."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit from None


def write_json(records: Sequence[object]) -> None:
    """Write records as one JSON array."""
    # The standard encoder escapes all but ASCII, which leaves nothing for a terminal to act on.
    write(json.dumps(msgspec.to_builtins(records), indent=2) + "\n")


def records_json(records: Sequence[RunRecord | ScheduleRecord | StepRecord]) -> str:
    """Return records as a JSON array, with their arguments and results as values and not as text.

    The stored JSON is spliced in, because parsing it would round a long number.
    """
    if not records:
        return "[]\n"
    return "[\n" + ",\n".join(map(_record_json, records)) + "\n]\n"


def _record_json(record: RunRecord | ScheduleRecord | StepRecord) -> str:
    fields = msgspec.to_builtins(record)
    lines = (f'    "{name}": {_field_json(name, value)}' for name, value in fields.items())
    return "  {\n" + ",\n".join(lines) + "\n  }"


def _field_json(name: str, value: object) -> str:
    if name in _FIELDS_WITH_JSON and isinstance(value, str):
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            line = msgspec.json.format(value, indent=0)
            # Leaves nothing for a terminal to act on.
            return _NOT_PRINTABLE_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], line)
    return json.dumps(value)


def write_lines(lines: Iterable[Text]) -> None:
    """Write lines, styled in a terminal and plain elsewhere, but never cut or wrapped."""
    console = Console()
    if not console.is_terminal:
        write("".join(f"{line.plain}\n" for line in lines))
        return
    with console.capture() as capture:
        for line in lines:
            console.print(line, soft_wrap=True)
    write(capture.get())


def terminal_width() -> int | None:
    """Return the terminal's width in columns, or None if stdout is not a terminal."""
    return Console().width if sys.stdout.isatty() else None


def weekday(instant: datetime) -> str:
    """Return the day's English name, whatever the locale."""
    return _WEEKDAYS[instant.weekday()]


def timestamp(instant: datetime) -> str:
    """Format an instant with its offset, and with milliseconds only if it has any."""
    precision = "milliseconds" if instant.microsecond else "seconds"
    return instant.isoformat(" ", precision)


def with_weekday(instant: datetime | None) -> str | None:
    """Format an instant like `Mon 2030-01-07 08:00:00+01:00`."""
    return f"{weekday(instant)[:3]} {timestamp(instant)}" if instant else None


class Row(NamedTuple):
    """One record of a table."""

    # Each heading, with its value.
    cells: Mapping[str, object]
    # Ends the line, or goes below it in a terminal that is too narrow.
    remark: str | None = None
    # Lines to show below it.
    detail: str | None = None


def write_table(
    rows: Sequence[Row],
    *,
    remarks: str = "",
    droppable: Sequence[str] = (),
    optional: Sequence[str] = (),
) -> None:
    """Write rows as aligned columns. Rich's own tables would cut or fold a name that does not fit.

    `remarks` is the heading of the rows' remarks. A narrow terminal loses the `droppable` columns,
    in that order. An `optional` column appears only if some row has a value for it.
    """
    widths = _column_widths(rows, optional)
    available = terminal_width()
    for heading in droppable:
        if available and _total_width(widths) - len(_COLUMN_GAP) > available:
            widths.pop(heading, None)
    longest_remark = max(cell_len(printable(row.remark or "")) for row in rows)
    inline = not available or _total_width(widths) + longest_remark <= available
    headings = Row({heading: heading for heading in widths}, remarks if longest_remark else None)
    header = next(_row_lines(headings, widths, inline))
    header.style = "bold"
    write_lines([header, *(line for row in rows for line in _row_lines(row, widths, inline))])


def _column_widths(rows: Sequence[Row], optional: Sequence[str]) -> dict[str, int]:
    widths = {}
    for heading in rows[0].cells:
        values = [row.cells[heading] for row in rows]
        if heading not in optional or any(values):
            widths[heading] = max(len(heading), *(cell_len(_cell_text(each)) for each in values))
    return widths


def _row_lines(row: Row, widths: Mapping[str, int], inline: bool) -> Iterator[Text]:
    line = Text()
    for heading, width in widths.items():
        text = _cell_text(row.cells[heading])
        line.append(text, _STATE_STYLES.get(text) if heading == "STATE" else None)
        line.append(" " * (width - cell_len(text)) + _COLUMN_GAP)
    if row.remark and inline:
        line.append(printable(row.remark))
    line.rstrip()
    yield line
    if row.remark and not inline:
        yield Text(_INDENT + printable(row.remark), "yellow")
    if row.detail:
        yield from (Text(_INDENT + text) for text in printable_lines(row.detail))


def _total_width(widths: Mapping[str, int]) -> int:
    return sum(width + len(_COLUMN_GAP) for width in widths.values())


def _cell_text(value: object) -> str:
    return "-" if value is None or value == "" else printable(str(value))

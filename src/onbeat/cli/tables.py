"""Records as aligned columns. Rich's own tables cut or fold a name that does not fit."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from onbeat.cli.output import terminal_width, write_lines
from onbeat.cli.text import inert, inert_lines

_GAP = "  "
_INDENT = "    "
_STATE_STYLES = {
    **dict.fromkeys(["active", "alive", "succeeded"], "green"),
    **dict.fromkeys(["held", "pending", "running"], "cyan"),
    **dict.fromkeys(["cancelled", "draining", "paused", "silent", "skipped", "standby"], "yellow"),
    **dict.fromkeys(["dead", "failed", "lost"], "red"),
    **dict.fromkeys(["free", "left", "retired"], "dim"),
}


class Row(NamedTuple):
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
    spare: Sequence[str] = (),
    optional: Sequence[str] = (),
) -> None:
    """`remarks` is their heading. A narrow terminal loses the `spare` columns, in that order.

    An `optional` column appears only if some row has a value for it.
    """
    widths = {
        heading: max(len(heading), *(cell_len(_shown(row.cells[heading])) for row in rows))
        for heading in rows[0].cells
        if heading not in optional or any(row.cells[heading] for row in rows)
    }
    room = terminal_width()
    for heading in spare:
        if room and _span(widths) - len(_GAP) > room:
            widths.pop(heading, None)
    longest_remark = max(cell_len(inert(row.remark or "")) for row in rows)
    inline = not room or _span(widths) + longest_remark <= room
    headings = Row({heading: heading for heading in widths}, remarks if longest_remark else None)
    header = next(_lines(headings, widths, inline))
    header.style = "bold"
    write_lines([header, *(line for row in rows for line in _lines(row, widths, inline))])


def _lines(row: Row, widths: Mapping[str, int], inline: bool) -> Iterator[Text]:
    line = Text()
    for heading, width in widths.items():
        text = _shown(row.cells[heading])
        line.append(text, _STATE_STYLES.get(text) if heading == "STATE" else None)
        line.append(" " * (width - cell_len(text)) + _GAP)
    if row.remark and inline:
        line.append(inert(row.remark))
    line.rstrip()
    yield line
    if row.remark and not inline:
        yield Text(_INDENT + inert(row.remark), "yellow")
    if row.detail:
        yield from (Text(_INDENT + text) for text in inert_lines(row.detail))


def _span(widths: Mapping[str, int]) -> int:
    return sum(width + len(_GAP) for width in widths.values())


def _shown(value: object) -> str:
    return "-" if value is None or value == "" else inert(str(value))

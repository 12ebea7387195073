"""Traces of traffic: a CSV row of lengths for each request, as in the Azure LLM inference trace."""

import csv
import io
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

_COLUMNS = ("ContextTokens", "GeneratedTokens")
_COUNT = re.compile(r"([0-9]{1,12})(?:[.,]0{1,2})?")  # a spreadsheet may add decimals


class TraceRow(NamedTuple):
    num_prompt_tokens: int
    num_generated_tokens: int


def format_trace(arrivals: Iterable[tuple[float, TraceRow]], clock_offset_s: float) -> str:
    """`clock_offset_s` turns the times of arrival into Unix times."""
    lines = [",".join(("TIMESTAMP", *_COLUMNS))]
    for arrived_at, (prompt, generated) in sorted(arrivals):
        moment = datetime.fromtimestamp(arrived_at + clock_offset_s, UTC).replace(tzinfo=None)
        lines.append(f"{moment.isoformat(' ', 'microseconds')},{prompt},{generated}")
    return "\n".join(lines) + "\n"


def parse_trace(text: str) -> list[TraceRow]:
    """Read a trace, also as a spreadsheet saves it. Lines above the header are skipped."""
    lines = io.StringIO(text, newline=None).readlines()
    header_line, delimiter, columns = _find_header(lines)
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True)
    try:
        return [
            TraceRow(*(_count(cells, *column) for column in zip(columns, _COLUMNS, strict=True)))
            for cells in reader
            if any(cell.strip() for cell in cells)
        ]
    except (ValueError, csv.Error) as error:
        raise ValueError(f"line {header_line + reader.line_num}: {error}") from None


def _find_header(lines: list[str]) -> tuple[int, str, list[int]]:
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t":
            names = [re.sub("[^a-z]", "", cell.lower()) for cell in line.split(delimiter)]
            if all(column.lower() in names for column in _COLUMNS):
                return number, delimiter, [names.index(column.lower()) for column in _COLUMNS]
    raise ValueError(f"no line names the columns {' and '.join(_COLUMNS)} (read as UTF-8 CSV)")


def _count(cells: list[str], column: int, name: str) -> int:
    cell = cells[column].strip() if column < len(cells) else ""
    if match := _COUNT.fullmatch(cell):
        return int(match[1])
    raise ValueError(f"{name} must be a whole number of tokens, not {cell[:40]!r}")

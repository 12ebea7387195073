"""Traces of traffic: a CSV row of lengths for each request, as in the Azure LLM inference trace."""

import csv
import io
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import product
from pathlib import Path
from typing import NamedTuple

from gaudi_serve.errors import StartupError

_COLUMNS = ("ContextTokens", "GeneratedTokens")
# A spreadsheet may group thousands, or add decimals. 1.000 could be either.
_COUNT = re.compile(r"(?!\d+\.000$)(\d{1,12}|[1-9]\d{0,2}(?:[,.'\s]\d{3}){1,3})(?:[.,]00?)?")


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


def read_trace(path: Path) -> list[TraceRow]:
    try:
        return parse_trace(path.read_text("utf-8-sig", errors="replace"))
    except OSError as error:
        raise StartupError(f"cannot read the trace {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"trace {path}: {error}") from None


def parse_trace(text: str) -> list[TraceRow]:
    """Read a trace, also as a spreadsheet saves it. Lines above the header are skipped."""
    lines = io.StringIO(text, newline=None).readlines()
    header_line, delimiter, names = _find_header(lines)
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True)
    try:
        return [_parse_row(cells, names) for cells in reader if any(map(str.strip, cells))]
    except (ValueError, csv.Error) as error:
        raise ValueError(f"line {header_line + reader.line_num}: {error}") from None


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    for (number, line), delimiter in product(enumerate(lines, 1), ",;\t"):
        names = [re.sub("[^a-z]", "", cell.lower()) for cell in line.split(delimiter)]
        if all(column.lower() in names for column in _COLUMNS):
            return number, delimiter, names
    raise ValueError(f"no line names the columns {' and '.join(_COLUMNS)} (read as UTF-8 CSV)")


def _parse_row(cells: list[str], names: list[str]) -> TraceRow:
    if any(map(str.strip, cells[len(names) :])):
        raise ValueError(f"{len(cells)} cells, under a header of {len(names)}")
    if cells[0].strip().lower() in ("total", "sum"):
        raise ValueError("a row of totals is no request: remove it")
    by_name = dict(zip(names, cells, strict=False))
    return TraceRow(*(_count(by_name.get(name.lower(), "").strip(), name) for name in _COLUMNS))


def _count(cell: str, name: str) -> int:
    if match := _COUNT.fullmatch(cell):
        return int(re.sub(r"\D", "", match[1]))
    raise ValueError(f"{name} must be a whole number in plain digits, not {cell[:40]!r}")

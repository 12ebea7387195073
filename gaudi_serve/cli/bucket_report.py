"""What `gaudi-serve buckets` prints."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from rich.bar import Bar
from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Column, Table

from gaudi_serve.buckets.shapes import Buckets
from gaudi_serve.scheduler.replay import Replay

Figures = dict[str, float | None]

_PADDINGS = {
    "token": "Token rows",
    "block": "Decode block references",
    "attention": "Prefill query-key pairs",
}


def figures(buckets: Buckets, outcome: Replay | None, num_rows: int, num_skipped: int) -> Figures:
    """Those that need a replay are None without one."""
    return {
        "graphs": buckets.num_graphs,
        "forwards": outcome.num_forwards if outcome else None,
        "misses": outcome.num_misses if outcome else None,
        **{f"{kind}_padding": outcome.padding[kind] if outcome else None for kind in _PADDINGS},
        "requests": num_rows,
        "skipped": num_skipped,
    }


def show(buckets: Buckets, outcome: Replay | None, totals: Figures) -> None:
    console = Console(highlight=False)
    prefills, decodes = (outcome.prefills, outcome.decodes) if outcome else (None, None)
    console.print(_listing("Prefill tokens", "Context blocks", buckets.prefill, prefills))
    console.print(_listing("Decode rows", "Blocks", buckets.decode, decodes))
    console.print(
        f"{buckets.num_graphs} graphs: {len(buckets.prefill)} prefill, {len(buckets.decode)} decode"
    )
    if outcome:
        summary = "{requests:,} requests, {forwards:,} forward passes, {misses:,} misses"
        console.print(summary.format_map(totals))
        console.print(_chart(outcome.padding))


def _listing(
    size_name: str,
    blocks_name: str,
    buckets: Sequence[tuple[int, int]],
    passes: Mapping[Any, int] | None,
) -> Table:
    table = Table(Column(size_name, justify="right"), blocks_name, box=SIMPLE_HEAD)
    if passes is not None:
        table.add_column("Passes", justify="right")
    for size, members in groupby(buckets, key=lambda bucket: bucket[0]):
        group = list(members)
        cells = [str(size), " ".join(str(blocks) for _, blocks in group)]
        if passes is not None:
            cells.append(f"{sum(passes[bucket] for bucket in group):,}")
        table.add_row(*cells)
    return table


def _chart(padding: dict[str, float]) -> Table:
    columns = ("Work", Column("Padding", justify="right"), "Its share of what is paid")
    table = Table(*columns, box=SIMPLE_HEAD)
    for kind, name in _PADDINGS.items():
        bar = Bar(1 + padding[kind], 0, padding[kind], width=32, color="red", bgcolor="green")
        table.add_row(name, f"{padding[kind]:.1%}", bar)
    return table

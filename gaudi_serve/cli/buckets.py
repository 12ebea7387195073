"""`gaudi-serve buckets`: list a worker's buckets, and see what they waste on a trace."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import Field, PositiveInt

from gaudi_serve.buckets.shapes import ShapeLimits
from gaudi_serve.cli.flags import setting_flags
from gaudi_serve.config.scheduling import BucketSettings
from gaudi_serve.errors import StartupError

if TYPE_CHECKING:
    from gaudi_serve.scheduler.trace import TraceRow

_DEFAULT_FITTED_GRAPHS = 64


class Strategy(StrEnum):
    BALANCED = "balanced"
    EXPONENTIAL = "exponential"
    LINEAR = "linear"
    FITTED = "fitted"


class CardSettings(BucketSettings):
    """The sizes of `serve`, with a Gaudi worker's defaults."""

    max_model_len: int = Field(default=8192, ge=2, le=2**24)
    """The most tokens in a request, prompt and output together."""

    max_num_seqs: PositiveInt = Field(default=128, le=2**16)
    """The most requests that the worker runs at a time."""

    max_num_batched_tokens: PositiveInt = Field(default=2048, le=2**24)
    """The most tokens in one forward pass."""

    block_size: PositiveInt = 128
    """Tokens in a block of the KV cache."""

    num_blocks: PositiveInt = Field(default=4096, le=2**24)
    """Blocks in the KV cache."""


@setting_flags(CardSettings, only=CardSettings.model_fields.keys() - {"bucket_strategy"})
def buckets(
    trace: Annotated[
        Path | None, typer.Option(help="A CSV with ContextTokens and GeneratedTokens, to replay.")
    ] = None,
    clients: Annotated[
        int | None,
        typer.Option(min=1, show_default="max-num-seqs", help="Requests at a time in the replay."),
    ] = None,
    strategy: Annotated[
        Strategy,
        typer.Option(
            "--strategy",
            "--bucket-strategy",
            help=f"fitted needs --trace, and takes {_DEFAULT_FITTED_GRAPHS} graphs by default.",
        ),
    ] = Strategy.BALANCED,
    output: Annotated[Path | None, typer.Option(help="Write the buckets to this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    **flags: Any,
) -> None:
    """List a Gaudi worker's buckets, and replay a trace to see their padding. Needs no model."""
    from gaudi_serve.buckets import build_buckets
    from gaudi_serve.buckets.file import write_buckets
    from gaudi_serve.cli import bucket_report
    from gaudi_serve.scheduler.replay import fit_to_trace, replay

    if trace is None and (clients or strategy is Strategy.FITTED):
        raise StartupError("--clients and --strategy fitted need --trace")
    if "bucket_file" in flags and strategy is not Strategy.BALANCED:
        raise StartupError("give either --bucket-file or --strategy, not both")
    if output and trace and output.resolve() == trace.resolve():
        raise StartupError("--output would overwrite the trace")
    is_fitted = strategy is Strategy.FITTED
    settings = CardSettings.parse(
        flags if is_fitted else {**flags, "bucket_strategy": strategy.value}
    )
    limits = _limits(settings)
    rows, num_skipped = _usable_rows(trace, limits) if trace else ([], 0)
    num_clients = clients or limits.max_num_seqs

    chosen = build_buckets(settings, limits)  # which also checks max_graphs
    if is_fitted:
        chosen = fit_to_trace(
            rows, num_clients, limits, settings.max_graphs or _DEFAULT_FITTED_GRAPHS
        )
    if output:
        write_buckets(output, chosen, limits.block_size)
    outcome = replay(rows, num_clients, limits, chosen) if trace else None

    figures = bucket_report.figures(chosen, outcome, len(rows), num_skipped)
    if as_json:
        print(json.dumps(figures))
    else:
        bucket_report.show(chosen, outcome, figures)


def _limits(settings: CardSettings) -> ShapeLimits:
    limits = ShapeLimits(*(getattr(settings, name) for name in ShapeLimits._fields))
    if limits.num_blocks < limits.max_request_blocks:
        raise StartupError(
            f"a request of {limits.max_model_len} tokens needs {limits.max_request_blocks} blocks: "
            "raise --num-blocks or lower --max-model-len"
        )
    return limits


def _usable_rows(path: Path, limits: ShapeLimits) -> tuple[list["TraceRow"], int]:
    """The rows that can be served, and how many cannot."""
    from gaudi_serve.scheduler.trace import read_trace

    rows = read_trace(path)
    usable = [row for row in rows if row.num_prompt_tokens and sum(row) <= limits.max_model_len]
    num_skipped = len(rows) - len(usable)
    unusable = f"an empty prompt or more than {limits.max_model_len} tokens"
    if not usable:
        raise StartupError(f"trace {path}: " + (f"every row has {unusable}" if rows else "no rows"))
    if num_skipped:
        print(f"Skipped {num_skipped} of {len(rows)} rows, for {unusable}.", file=sys.stderr)
    return usable, num_skipped

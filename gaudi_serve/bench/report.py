"""A run's figures. A failed request adds to the time, and to nothing else."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from rich.table import Table
from rich.text import Text

from gaudi_serve.bench.client import Reply

_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Report:
    workload: str
    requests: int
    failures: dict[str, int]  # by cause
    seconds: float
    prompt_tokens: int
    output_tokens: int
    tokens_per_second: float  # of output
    first_token_ms: dict[str, float]  # by percentile
    inter_token_ms: dict[str, float]  # between a stream's chunks


def summarize(workload: str, replies: list[Reply], seconds: float) -> Report:
    whole = [reply for reply in replies if not reply.failure]
    output_tokens = sum(reply.num_output_tokens for reply in whole)
    return Report(
        workload=workload,
        requests=len(replies),
        failures=dict(Counter(reply.failure for reply in replies if reply.failure)),
        seconds=seconds,
        prompt_tokens=sum(reply.num_prompt_tokens for reply in whole),
        output_tokens=output_tokens,
        tokens_per_second=output_tokens / seconds,
        first_token_ms=_percentiles_ms(
            [reply.chunk_times[0] - reply.sent_at for reply in whole if reply.chunk_times]
        ),
        inter_token_ms=_percentiles_ms(
            [later - earlier for reply in whole for earlier, later in pairwise(reply.chunk_times)]
        ),
    )


def _percentiles_ms(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}": float(np.percentile(seconds, p)) * 1000 for p in _PERCENTILES if seconds}


def as_table(reports: list[Report]) -> Table:
    percentiles = " / ".join(f"p{p}" for p in _PERCENTILES)
    table = Table("workload", box=None)
    for title in ("failed", "tokens/s", "first token, ms", "between tokens, ms"):
        table.add_column(f"{title}\n{percentiles}" if "ms" in title else title, justify="right")
    for report in reports:
        table.add_row(
            Text(report.workload),
            f"{sum(report.failures.values())} of {report.requests}",
            f"{report.tokens_per_second:,.1f}",
            *(
                " / ".join(f"{ms:.1f}" for ms in times.values())
                for times in (report.first_token_ms, report.inter_token_ms)
            ),
        )
    return table

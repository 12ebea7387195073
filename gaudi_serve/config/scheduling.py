"""Settings of the queue and of the buckets."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from gaudi_serve.config.base import SettingsGroup


class BucketSettings(SettingsGroup):
    bucket_strategy: Literal["balanced", "exponential", "linear"] = "balanced"
    """How to choose the shapes that a worker warms up."""

    max_graphs: int | None = Field(default=None, ge=1, le=50_000)
    """The most buckets that a worker warms up. Default: 130 for `balanced`, else no limit."""

    bucket_file: Path | None = None
    """Buckets to use in place of a strategy's, from `gaudi-serve buckets` or vllm-gaudi."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.bucket_file and self.bucket_strategy != "balanced":
            raise ValueError("give either bucket_file or bucket_strategy, not both")
        return self


class QueueSettings(SettingsGroup):
    max_num_queued_reqs: PositiveInt = 2048
    """The queue is full when this many requests wait. Running ones do not count."""

    max_num_queued_tokens: PositiveInt = 2_000_000
    """The queue is full when the waiting requests hold this many tokens."""

    worker_wait_timeout_s: PositiveFloat = 120
    """How long a request waits while no worker is ready, before it fails with HTTP 503."""

    stall_timeout_s: PositiveFloat = 10
    """A worker that finishes no step for this long is replaced. One with slow steps gets longer."""

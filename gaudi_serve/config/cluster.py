"""Settings of the Ray Serve application."""

from pathlib import Path
from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from gaudi_serve.config.base import SettingsGroup


class ClusterSettings(SettingsGroup):
    workers: PositiveInt = 1
    """How many copies of the model to run. With `max_workers`, the fewest."""

    max_workers: PositiveInt | None = None
    """Add workers up to this number while requests queue or the KV cache is full."""

    scale_up_delay_s: NonNegativeFloat = 30
    """With `max_workers`: how long the load must stay high before workers are added."""

    scale_down_delay_s: NonNegativeFloat = 600
    """With `max_workers`: how long the load must stay low before a worker is removed."""

    wait_for_cards: bool = False
    """Start although the Ray cluster lacks cards for `workers`, since more nodes will join."""

    ingress_replicas: PositiveInt = 1
    """How many processes answer HTTP requests."""

    api_key_file: Path | None = None
    """A file with one API key on each line. Clients must then send one of them."""

    drain_timeout_s: PositiveFloat = 30
    """How long open requests get to finish when the server, or a part of it, is stopped."""

    log_format: Literal["text", "json"] = "text"
    """The form of log lines."""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe lines to log. info has a line for each request."""

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.max_workers and self.max_workers < self.workers:
            raise ValueError(
                f"'max_workers' is {self.max_workers}, below 'workers' ({self.workers})"
            )
        for name in "scale_up_delay_s", "scale_down_delay_s":
            if name in self.model_fields_set and not self.max_workers:
                raise ValueError(f"{name!r} has no effect without 'max_workers'")
        return self

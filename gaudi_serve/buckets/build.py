"""From settings to a worker's buckets."""

import logging

from gaudi_serve.buckets import strategies
from gaudi_serve.buckets.cover import clamp, complete, missing
from gaudi_serve.buckets.file import read_buckets
from gaudi_serve.buckets.shapes import Buckets, ShapeLimits
from gaudi_serve.config.scheduling import BucketSettings
from gaudi_serve.errors import StartupError

logger = logging.getLogger(__name__)


def build_buckets(settings: BucketSettings, limits: ShapeLimits) -> Buckets:
    """Sorted, and complete: they cover every shape that the scheduler can plan."""
    if settings.bucket_file:
        buckets = clamp(read_buckets(settings.bucket_file, limits.block_size), limits)
        _name_additions(settings, missing(buckets, limits))
    elif settings.bucket_strategy == "exponential":
        buckets = strategies.exponential(limits)
    elif settings.bucket_strategy == "linear":
        buckets = strategies.linear(limits)
    else:
        buckets = strategies.balanced(limits, settings.max_graphs)

    buckets = complete(buckets, limits)
    if settings.max_graphs and buckets.num_graphs > settings.max_graphs:
        source = settings.bucket_file or f"the {settings.bucket_strategy} strategy"
        raise StartupError(
            f"max_graphs is {settings.max_graphs}, but {source} needs {buckets.num_graphs}"
        )
    return buckets


def _name_additions(settings: BucketSettings, added: Buckets) -> None:
    names = [
        *(f"prefill of {tokens} tokens with {blocks} blocks" for tokens, blocks in added.prefill),
        *(f"decode of {rows} rows with {blocks} blocks" for rows, blocks in added.decode),
    ]
    if names:
        logger.warning(
            "%s leaves shapes uncovered; added %s", settings.bucket_file, ", ".join(names)
        )

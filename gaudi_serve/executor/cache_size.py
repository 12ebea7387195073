"""Decides how many blocks the KV cache holds."""

from gaudi_serve.errors import StartupError
from gaudi_serve.kernels.interface import DeviceOptions

# Blocks past those that running requests can hold only keep prefixes. Without this bound, a small
# model would get millions, and the scheduler would pay for each.
_MAX_FULL_BATCHES = 4


def count_blocks(
    options: DeviceOptions,
    num_values_per_token: int,
    *,
    spare_bytes: int,
    asked_bytes: int | None,
    default_bytes: int | None,
) -> int:
    """As many as were asked for, or else as fit. At least one full-length request must."""
    block_bytes = num_values_per_token * options.block_size * options.cache_dtype.itemsize
    num_request_blocks = -(-options.max_model_len // options.block_size)
    if asked_bytes and asked_bytes > spare_bytes:
        raise StartupError(
            f"kv_cache_memory_bytes is {_size(asked_bytes)}, but only {_size(spare_bytes)} of "
            "memory is left beside the model: lower it"
        )
    needed_bytes = num_request_blocks * block_bytes
    useful_bytes = _MAX_FULL_BATCHES * options.max_num_seqs * needed_bytes
    wanted_bytes = max(default_bytes or spare_bytes, needed_bytes)
    cache_bytes = asked_bytes or min(spare_bytes, useful_bytes, wanted_bytes)
    num_blocks = max(cache_bytes, 0) // block_bytes
    if num_blocks < num_request_blocks:
        cures = [f"lower max_model_len to {num_blocks * options.block_size}"] if num_blocks else []
        if needed_bytes <= spare_bytes:
            cures.append(f"raise kv_cache_memory_bytes to {needed_bytes}")
        raise StartupError(
            f"too little memory for the KV cache: a request of {options.max_model_len} tokens "
            f"needs {_size(needed_bytes)}, and the cache has {_size(cache_bytes)}; "
            + (", or ".join(cures) or "free some memory, or use a smaller model")
        )
    return num_blocks


def _size(num_bytes: int) -> str:
    return f"{max(num_bytes, 0) / 2**20:,.1f} MiB"

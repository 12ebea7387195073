"""Settings that say where a worker runs and how much it holds."""

from typing import Literal

from pydantic import PositiveInt

from gaudi_serve.config.base import SettingsGroup


class WorkerSettings(SettingsGroup):
    device: str = "auto"
    """auto, hpu, cuda, cpu, portable, or a device that another package installed."""

    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The precision of the weights. auto is bfloat16."""

    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """The precision of the KV cache. auto is `dtype`."""

    tensor_parallel_size: PositiveInt = 1
    """How many cards share each worker's weights."""

    max_num_seqs: PositiveInt = 128
    """The most requests that one worker runs at a time."""

    max_num_batched_tokens: PositiveInt | None = None
    """The most tokens in one forward pass. Default: the device's own."""

    block_size: PositiveInt | None = None
    """Tokens in a block of the KV cache. Default: the device's own."""

    kv_cache_memory_bytes: PositiveInt | None = None
    """The size of the KV cache on each card. Default: what is free. On the cpu device it is 512 MiB
    for each core, up to 4 GiB, or what one request of `max_model_len` needs if that is more."""

    prompt_lookup: bool | None = None
    """Speculative decoding, with guesses from a request's own text. It changes no output. Default:
    on where it works, which is the cpu device with a model that has no experts."""

    @property
    def dtype_name(self) -> str:
        """`dtype` with auto resolved, as torch spells it."""
        return "bfloat16" if self.dtype == "auto" else self.dtype

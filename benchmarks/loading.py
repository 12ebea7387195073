"""The time and the peak memory of loading one rank's weights, on Linux.

python benchmarks/loading.py MODEL [--device cpu] [--quantization int8] [--num-ranks 2]
"""

import re
import time
from pathlib import Path

import typer

from gaudi_serve.config.model import ModelSettings
from gaudi_serve.kernels.registry import find_device


def memory_mib(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


def main(
    model: str, device: str = "auto", quantization: str | None = None, num_ranks: int = 1
) -> None:
    _, plugin = find_device(device)
    plugin.prepare()
    import torch

    from gaudi_serve.kernels.interface import DeviceOptions
    from gaudi_serve.models.checkpoint import Checkpoint
    from gaudi_serve.models.decoder import Decoder

    settings = ModelSettings.parse({"model": model, "quantization": quantization})
    checkpoint, device_type = Checkpoint.open(settings), plugin.load()
    options = DeviceOptions(
        dtype=torch.bfloat16,
        cache_dtype=torch.bfloat16,
        block_size=device_type.default_block_size,
        max_model_len=checkpoint.max_model_len,
        max_num_seqs=1,
        max_num_batched_tokens=device_type.default_max_num_batched_tokens,
        fingerprint=checkpoint.fingerprint,
        num_ranks=num_ranks,
    )
    kernels = device_type(options).kernels

    before, started = memory_mib("VmRSS"), time.perf_counter()
    decoder = Decoder(checkpoint, kernels, num_ranks=num_ranks)
    seconds = time.perf_counter() - started
    stored = sum(path.stat().st_size for path in checkpoint.files.folder.glob("*.safetensors"))
    print(
        f"{len(decoder.attentions)} layers, {stored >> 20} MiB on disk: loaded in {seconds:.1f} s, "
        f"peak {memory_mib('VmHWM') - before} MiB, kept {memory_mib('VmRSS') - before} MiB"
    )


if __name__ == "__main__":
    typer.run(main)

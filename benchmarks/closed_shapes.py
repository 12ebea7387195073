"""Counts the compiles in 10,000 random steps on the HPU device, under the double of the bridge.

    python -m benchmarks.closed_shapes [STEPS]

The model is tiny, with two adapters and FP8 weights. The buckets are the default strategy's.
"""

import sys
import tempfile
import time
from pathlib import Path

from gaudi_serve.config import EngineSettings
from gaudi_serve.doctor.traffic import run_traffic
from gaudi_serve.executor import open_executor
from tests.support.checkpoints import save_adapter, save_checkpoint
from tests.support.gaudi import gaudi_machine


def main(num_steps: int = 10_000) -> None:
    with tempfile.TemporaryDirectory() as name, gaudi_machine(Path(name, "gaudi")) as card:
        model = save_checkpoint(Path(name, "model"), max_position_embeddings=1024)
        settings = EngineSettings(
            model=str(model),
            device="hpu",
            quantization="fp8",
            lora_modules={a: str(save_adapter(Path(name, a), model)) for a in ("one", "two")},
            max_num_seqs=48,
            max_num_batched_tokens=512,
            kv_cache_memory_bytes=160 * 128 * 256,  # 160 blocks, so requests are preempted too
        )
        started = time.monotonic()
        executor = open_executor(settings)
        num_buckets = sum(map(len, executor.spec.buckets))
        seconds = time.monotonic() - started
        print(f"warm-up: {num_buckets} buckets, {card.num_compiles} graphs, {seconds:.0f} s")

        num_waits = card.num_waits
        tally = run_traffic(executor, num_steps)
        executor.close()
        print(f"{num_steps} steps: {tally.num_requests} requests in {len(tally.shapes)} buckets")
        print(f"waits for the card per step: {(card.num_waits - num_waits) / num_steps:g}")
        print(f"failures: {len(tally.failures)}, compiles: {tally.num_compiles}")
    sys.exit(bool(tally.failures or tally.num_compiles))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

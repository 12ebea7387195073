"""The device under a real model and the real executor."""

from functools import cache

import numpy as np
import torch

from gaudi_serve.config import EngineSettings
from gaudi_serve.config.model import ModelSettings
from gaudi_serve.executor import open_executor
from gaudi_serve.kernels.cpu import device as device_module
from gaudi_serve.kernels.cpu.device import CpuDevice
from gaudi_serve.kernels.cpu.native import compiler, threads
from gaudi_serve.messages import Request, Sampling
from gaudi_serve.models.checkpoint import Checkpoint
from gaudi_serve.models.decoder import Decoder
from gaudi_serve.scheduler import Scheduler
from tests.support import device_check
from tests.support.checkpoints import load_reference, reference_logits, save_checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_bfloat16_is_closer_to_float32_than_transformers_bfloat16():
    checkpoint, dtype = Checkpoint.open(ModelSettings(model=MODEL)), torch.bfloat16
    device = device_check.open_device(checkpoint, CpuDevice, dtype=dtype, cache_dtype=dtype)
    decoder = Decoder(checkpoint, device.kernels)
    sequence, *_ = device_check.run_sequences(
        checkpoint, device, decoder, decoder.attentions, decoder.head
    )
    top_ids, ours = (torch.tensor(np.stack(column)) for column in zip(*sequence.top, strict=True))

    def logprobs(reference):
        logits = reference_logits(reference, sequence.token_ids[:-1]).float()
        return logits.log_softmax(-1).gather(1, top_ids.long())

    reference = load_reference(MODEL)
    exact = logprobs(reference)
    assert (ours - exact).abs().mean() < (logprobs(reference.to(dtype)) - exact).abs().mean()


def test_nothing_compiles_after_warm_up(tmp_path, monkeypatch):
    # With an empty table, what other tests have loaded counts again.
    fresh = cache(compiler.compiled.__wrapped__)
    monkeypatch.setattr(threads, "compiled", fresh)
    monkeypatch.setattr(device_module, "compiled", fresh)
    settings = {"model": str(save_checkpoint(tmp_path)), "device": "cpu"}
    executor, scheduler = open_executor(EngineSettings.parse(settings)), Scheduler()
    scheduler.add_worker("worker", executor.spec)
    features = [{}, {"top_k": 3}, {"prompt_logprobs": 2}, {"logit_bias": {5: 1.0}, "logprobs": 1}]
    for index in range(40):
        sampling, length = Sampling(max_tokens=3, seed=0, **features[index % 4]), 1 + 7 * index
        scheduler.submit(Request(str(index), [index + 3] * length, length, sampling))
    results = []
    while not scheduler.is_idle:
        results.append(executor.step(scheduler.plan("worker")))
        scheduler.commit("worker", results[-1])
    assert sum(len(result.tokens) for result in results) > 100
    assert not any(result.num_compiles for result in results)

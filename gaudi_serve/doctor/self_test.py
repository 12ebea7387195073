"""Compares a device with the portable one: kernel by kernel, and then in each bucket of a model."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

from gaudi_serve.config import EngineSettings
from gaudi_serve.doctor import rig
from gaudi_serve.doctor.probes import FP8, PROBES, Probe, run_probe, run_sampler
from gaudi_serve.doctor.traffic import run_traffic
from gaudi_serve.executor.executor import Executor
from gaudi_serve.executor.runner import Runner
from gaudi_serve.kernels.interface import Device, DeviceOptions, Shape
from gaudi_serve.kernels.portable.device import PortableDevice
from gaudi_serve.kernels.registry import DeviceError, Finding

TOLERANCES = {"float32": 0.005, "bfloat16": 0.05}  # in logprobs, whose spread is about 1
FP8_TOLERANCE = 0.2
MAX_DIFFERENT_DRAWS = 0.02  # rounding may move a token across top-p's boundary
NUM_GRAPHS = 8
NUM_STEPS = 200


def self_test(device_type: type[Device], dtype: str) -> Iterator[Finding]:
    for name, probe in PROBES.items():
        yield from _guarded(name, _check_kernel(probe, name, device_type, dtype))
    yield from _guarded("sampler", _check_sampler(device_type, dtype))
    yield from _guarded("tiny model", _check_model(device_type, dtype))


def _guarded(name: str, check: Iterator[Finding]) -> Iterator[Finding]:
    """A kernel that fails is part of the report, and the others are still tried."""
    try:
        yield from check
    except DeviceError:
        raise
    except Exception as error:
        yield Finding(name, "failed", f"{type(error).__name__}: {str(error).strip()[:1000]}")


def _open_pair(
    device_type: type[Device], dtype: str, cache_dtype: torch.dtype | None = None
) -> tuple[Device, Device]:
    options = DeviceOptions(
        dtype=getattr(torch, dtype),
        cache_dtype=cache_dtype or getattr(torch, dtype),
        block_size=device_type.default_block_size,
        max_model_len=rig.MAX_TOKENS,
        max_num_seqs=rig.MAX_SEQUENCES,
        max_num_batched_tokens=rig.MAX_TOKENS,
        fingerprint="self-test",
    )
    exact = replace(options, dtype=torch.float32, cache_dtype=cache_dtype or torch.float32)
    return device_type(options), PortableDevice(exact)


def _check_kernel(
    probe: Probe, name: str, device_type: type[Device], dtype: str
) -> Iterator[Finding]:
    pair = _open_pair(device_type, dtype, FP8 if probe.has_fp8_cache else None)
    results = (run_probe(probe, device, device_type.default_block_size) for device in pair)
    tolerance = FP8_TOLERANCE if probe.rounds_to_fp8 else TOLERANCES[dtype]
    yield _judge(name, "error", rig.worst_row_error(*results), tolerance, pair[0])


def _check_sampler(device_type: type[Device], dtype: str) -> Iterator[Finding]:
    pair = _open_pair(device_type, dtype)
    actual, expected = (run_sampler(device, device_type.default_block_size) for device in pair)
    share = (actual != expected).mean()
    yield _judge("sampler", "draws that differ", share, MAX_DIFFERENT_DRAWS, pair[0])


def _judge(name: str, measure: str, value: float, limit: float, device: Device) -> Finding:
    problem = None
    if num_fallbacks := device.counters().num_cpu_fallbacks:
        problem = f"{num_fallbacks} ops fell back to the CPU"
    if not value <= limit:
        problem = "it does not compute what the portable kernels do"
    return Finding(name, f"{measure} {value:.2g}, limit {limit}", problem)


def _check_model(device_type: type[Device], dtype: str) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        _save_model(Path(folder))
        started = time.monotonic()
        runner = _open_runner(folder, device_type, dtype)
        seconds, counters = time.monotonic() - started, runner.device.counters()
        yield Finding("warm-up", f"{seconds:.0f} s, {counters.num_compiles} compiles")

        buckets = runner.spec.buckets
        shapes = [Shape("prefill", *bucket) for bucket in buckets.prefill]
        shapes += [Shape("decode", *bucket) for bucket in buckets.decode]
        reference = _open_runner(folder, PortableDevice, "float32", runner.spec.block_size)
        error = max(
            rig.worst_row_error(_run_bucket(runner, shape), _run_bucket(reference, shape))
            for shape in shapes
        )
        yield _judge(f"{len(shapes)} buckets", "error", error, TOLERANCES[dtype], runner.device)

        executor = Executor(runner)
        tally = run_traffic(executor, NUM_STEPS)
        executor.close()
    after = runner.device.counters()
    num_compiles = after.num_compiles - counters.num_compiles
    yield Finding(
        f"{NUM_STEPS} random steps",
        f"{tally.num_requests} requests, {len(tally.failures)} failed",
        next(iter(tally.failures), None),
    )
    yield _expect_none("compiles after warm-up", num_compiles, "warm-up missed a shape")
    yield _expect_none("CPU fallbacks", after.num_cpu_fallbacks, "the device lacks an op")


def _expect_none(name: str, count: int, problem: str) -> Finding:
    return Finding(name, str(count), problem if count else None)


def _run_bucket(runner: Runner, shape: Shape) -> NDArray:
    """One sequence: its start, or what follows the first token that an earlier bucket cached."""
    start = min(shape.num_blocks, 1)
    length = 1 if shape.phase == "decode" else min(shape.num_tokens, rig.MAX_TOKENS - start)
    batch = rig.make_batch([range(start, start + length)], runner.spec.block_size)
    return rig.read_logprobs(runner.device, runner.model, runner.model.head, batch, shape)


def _open_runner(
    folder: str, device_type: type[Device], dtype: str, block_size: int | None = None
) -> Runner:
    settings = {
        "model": folder,
        "dtype": dtype,
        "block_size": block_size,
        "max_num_seqs": rig.MAX_SEQUENCES,
        "max_num_batched_tokens": rig.MAX_TOKENS,
        "max_graphs": NUM_GRAPHS,
    }
    return Runner(EngineSettings.parse(settings), device_type, 0, None, lambda _: None)


def _save_model(folder: Path) -> None:
    """A random Llama, with a token for each byte."""
    vocabulary = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=rig.VOCAB_SIZE,
        hidden_size=rig.NUM_FEATURES,
        intermediate_size=rig.NUM_FEATURES,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=2 * rig.MAX_TOKENS,
        initializer_range=rig.NUM_FEATURES**-0.5,
        eos_token_id=0,
    )
    disable_progress_bar()
    torch.manual_seed(0)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)

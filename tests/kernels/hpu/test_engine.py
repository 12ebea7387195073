"""The real scheduler and executor on the HPU device, under the double."""

import pytest

from gaudi_serve.config import EngineSettings
from gaudi_serve.doctor.traffic import run_traffic
from gaudi_serve.executor import open_executor
from gaudi_serve.messages import Request, Sampling
from gaudi_serve.scheduler import Scheduler
from tests.support.checkpoints import save_adapter, save_checkpoint
from tests.support.gaudi import gaudi_machine

MEMORY_BYTES = 8 * 2**20  # less than the cache could use
NUM_LAYERS = 4


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    with gaudi_machine(tmp_path_factory.mktemp("gaudi"), memory_bytes=MEMORY_BYTES) as card:
        yield card


@pytest.fixture(scope="module")
def executor(card, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = save_checkpoint(folder / "base", num_hidden_layers=NUM_LAYERS)
    adapters = {f"a{i}": str(save_adapter(folder / f"a{i}", model, seed=i)) for i in range(2)}
    settings = EngineSettings(
        model=str(model),
        device="hpu",
        quantization="fp8",
        lora_modules=adapters,
        max_num_seqs=12,
        max_num_batched_tokens=160,
        max_graphs=6,
    )
    executor = open_executor(settings)
    card.is_warm = True
    yield executor
    executor.close()


def test_random_steps_compile_nothing_and_wait_once_each(card, executor):
    waits_before = card.num_waits
    tally = run_traffic(executor, num_steps=300)
    assert (tally.num_compiles, tally.failures) == (0, [])
    assert card.num_waits - waits_before == 300
    assert len(tally.shapes) == sum(map(len, executor.spec.buckets))


def test_the_cache_takes_the_memory_that_scratch_leaves(card, executor):
    assert card.workspace_bytes > 0.1 * MEMORY_BYTES
    assert 0.5 * MEMORY_BYTES < card.peak_bytes < MEMORY_BYTES
    assert executor.spec.block_size == 128


def test_merged_prompts_look_their_bucket_up_as_one_row(executor):
    scheduler = Scheduler()
    scheduler.add_worker("worker", executor.spec)
    for i in range(5):
        scheduler.submit(Request(str(i), [10 + i] * 4, 4, Sampling(max_tokens=1, seed=i)))
    plan = scheduler.plan("worker")
    assert len(plan.chunks) == 5
    assert plan.prefill_bucket == min(
        b for b in executor.spec.buckets.prefill if b.num_tokens >= 20
    )
    assert len(executor.step(plan).tokens) == 5


def test_a_step_reports_the_bridges_counters(card, executor, monkeypatch):
    def fall_back_and_compile(wait=card.synchronize):
        card.num_cpu_fallbacks += 2
        card.num_compiles += 1
        wait()

    monkeypatch.setattr(card, "synchronize", fall_back_and_compile)
    tally = run_traffic(executor, num_steps=1)
    assert (tally.num_compiles, tally.num_cpu_fallbacks) == (1, 2)

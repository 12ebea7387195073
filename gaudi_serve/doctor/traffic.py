"""Random requests through the real scheduler, to meet any shape that warm-up has missed."""

from collections import deque
from dataclasses import dataclass, field
from random import Random

from llguidance import LLMatcher

from gaudi_serve.executor.executor import Executor
from gaudi_serve.kernels.interface import Shape
from gaudi_serve.messages import Failed, Request, Sampling, StepPlan, is_last
from gaudi_serve.scheduler import Scheduler

_WORKER = "worker"
_STEPS_PER_MOOD = 40


@dataclass
class Tally:
    num_requests: int = 0
    num_compiles: int = 0
    num_cpu_fallbacks: int = 0
    failures: list[str] = field(default_factory=list)
    shapes: set[Shape] = field(default_factory=set)


def run_traffic(executor: Executor, num_steps: int, seed: int = 0) -> Tally:
    """The load swings between one request and a queue, and two plans are in flight."""
    random, tally = Random(seed), Tally()
    scheduler = Scheduler(adapter_names=executor.checkpoint.adapter_names)
    scheduler.add_worker(_WORKER, executor.spec)
    running: list[str] = []
    plans: deque[StepPlan] = deque()
    for step in range(num_steps):
        if step % _STEPS_PER_MOOD == 0:
            num_clients = round((2 * executor.spec.max_num_seqs) ** random.random())
        if len(running) > num_clients or (running and random.random() < 0.02):
            scheduler.abort(running.pop(random.randrange(len(running))))
        while len(running) < num_clients:
            tally.num_requests += 1
            running.append(str(tally.num_requests))
            scheduler.submit(_random_request(running[-1], random, executor))
        plans.extend(iter(lambda: scheduler.plan(_WORKER), None))
        _run_step(plans.popleft(), scheduler, executor, tally)
        for event in scheduler.take_events():
            if isinstance(event, Failed):
                tally.failures.append(event.message)
            if is_last(event):
                running.remove(event.request_id)
    return tally


def _run_step(plan: StepPlan, scheduler: Scheduler, executor: Executor, tally: Tally) -> None:
    result = executor.step(plan)
    scheduler.commit(_WORKER, result)
    tally.num_compiles += result.num_compiles
    tally.num_cpu_fallbacks += result.num_cpu_fallbacks
    if plan.prefill_bucket:
        tally.shapes.add(Shape("prefill", *plan.prefill_bucket))
    if plan.decode_bucket:
        tally.shapes.add(Shape("decode", *plan.decode_bucket))


def _random_request(request_id: str, random: Random, executor: Executor) -> Request:
    checkpoint, max_model_len = executor.checkpoint, executor.spec.max_model_len
    length = max(1, int((max_model_len - 1) * random.random() ** 2))
    words = Random(random.choice([0, 1, random.getrandbits(32)]))  # 0 and 1 share their prefixes
    prompt = words.choices(range(checkpoint.vocab_size), k=length)
    features = {
        "temperature": random.choice([0.0, 0.7]),
        "top_k": 20,
        "top_p": 0.9,
        "min_p": 0.05,
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.5,
        "logit_bias": {5: 3.0},
        "min_tokens": 1,
        "logprobs": 3,
        "prompt_logprobs": 1,
        "grammar": LLMatcher.grammar_from_regex("[a-z]{4,20}"),
        "adapter": random.choice([None, *range(len(checkpoint.adapter_names))]),
    }
    sampling = Sampling(
        max_tokens=random.randint(1, min(40, max_model_len - length)),
        seed=random.getrandbits(32),
        end_token_ids=checkpoint.end_token_ids,
        **{name: value for name, value in features.items() if random.random() < 0.25},  # type: ignore[arg-type]
    )
    return Request(request_id, prompt, length, sampling)

from random import Random

from gaudi_serve.buckets import build_buckets
from gaudi_serve.buckets.shapes import ShapeLimits
from gaudi_serve.config.scheduling import BucketSettings
from gaudi_serve.scheduler.replay import replay
from gaudi_serve.scheduler.trace import TraceRow


def test_long_prompts_with_answers_of_a_few_tokens_pad_few_blocks():
    random, limits = Random(0), ShapeLimits(128, 4096, 8192, 128, 2048)
    rows = [TraceRow(random.randint(2000, 6000), random.randint(1, 5)) for _ in range(300)]
    outcome = replay(rows, 24, limits, build_buckets(BucketSettings(), limits))
    assert outcome.num_misses == 0
    assert outcome.padding["block"] <= 0.2

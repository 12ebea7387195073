"""What to send: how many requests, how long, and how many at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from random import Random
from typing import NamedTuple, Self

from gaudi_serve.bench.prose import prose


class Lengths(NamedTuple):
    num_prompt_tokens: int
    num_output_tokens: int


@dataclass(frozen=True)
class Workload:
    name: str
    num_clients: int
    requests: Sequence[Lengths]
    num_shared_tokens: int = 0  # every prompt starts with these, before its own
    rate: float | None = None  # Poisson arrivals a second; None is a closed loop
    write: Callable[[int, Random], str] = prose  # a new text of so many tokens

    def resized(
        self, num_requests: int | None, num_clients: int | None, rate: float | None
    ) -> Self:
        """With more requests than it has, the lengths repeat."""
        requests = list(islice(cycle(self.requests), num_requests or len(self.requests)))
        return replace(
            self, requests=requests, num_clients=num_clients or self.num_clients, rate=rate
        )

    def prompts(self, random: Random) -> list[str]:
        shared = self.write(self.num_shared_tokens, random)
        return [shared + self.write(each.num_prompt_tokens, random) for each in self.requests]


def _mixed_lengths(count: int) -> list[Lengths]:
    random = Random(0)  # the same for every server

    def log_normal(median: int, low: int, high: int) -> int:
        return min(max(round(random.lognormvariate(math.log(median), 0.8)), low), high)

    return [Lengths(log_normal(200, 16, 1024), log_normal(64, 8, 256)) for _ in range(count)]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", 1, [Lengths(128, 128)] * 3),
        Workload("batch", 32, [Lengths(128, 128)] * 64),
        Workload("mixed", 16, _mixed_lengths(48)),
        Workload("long", 4, [Lengths(1536, 32)] * 8),
        Workload("shared", 16, [Lengths(32, 64)] * 48, num_shared_tokens=1024),
    )
}

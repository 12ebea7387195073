"""A request, as the scheduler sees it from its arrival to its end."""

from array import array
from hashlib import sha256

from gaudi_serve.messages import Request

_DEATHS_TO_RUN_ALONE = 2
_DEATHS_TO_FAIL = 3


class Job:
    def __init__(self, request: Request, arrival: int, now: float) -> None:
        self.id = request.id
        self.request = request
        self.token_ids = list(request.token_ids)  # only what a worker has confirmed
        self.rank = (request.priority, arrival)  # lower goes first, and is preempted last

        self.arrived_at = now
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self.num_cached_tokens = 0  # when it first started

        self.num_deaths = 0
        self._fatal_position = 0
        self._chains: dict[tuple[int, bool], list[bytes]] = {}

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.request.num_prompt_tokens

    @property
    def is_resumed(self) -> bool:
        """Whether another scheduler gave it its first tokens."""
        return len(self.request.token_ids) > self.request.num_prompt_tokens

    @property
    def runs_alone(self) -> bool:
        return self.num_deaths >= _DEATHS_TO_RUN_ALONE

    @property
    def is_fatal(self) -> bool:
        return self.num_deaths >= _DEATHS_TO_FAIL

    @property
    def may_skip_prefix(self) -> bool:
        scores_prompt = self.request.sampling.prompt_logprobs is not None and not self.num_generated
        # A job that runs alone cannot wait for a neighbour to compute their common prefix.
        return not (scores_prompt or self.runs_alone)

    def count_death(self, position: int) -> None:
        """Its worker was lost while computing its tokens up to `position`."""
        self.num_deaths += 1
        self._fatal_position = max(self._fatal_position, position)

    def reach(self, position: int) -> None:
        """A worker computed its tokens up to `position`, and lives."""
        if position >= self._fatal_position:
            self.num_deaths = self._fatal_position = 0

    def block_hashes(self, block_size: int, is_long: bool) -> list[bytes]:
        """For each full block, a hash of all that its KV depends on."""
        hashes = self._chains.setdefault((block_size, is_long), [])
        first = len(hashes) * block_size
        if first + block_size > len(self.token_ids):
            return hashes
        parent = hashes[-1] if hashes else self._root_hash(is_long)
        tokens = array("I", self.token_ids[first:])
        for end in range(block_size, len(tokens) + 1, block_size):
            parent = sha256(parent + tokens[end - block_size : end].tobytes()).digest()
            hashes.append(parent)
        return hashes

    def _root_hash(self, is_long: bool) -> bytes:
        salt = (self.request.cache_salt, self.request.sampling.adapter, is_long)
        return sha256(repr(salt).encode()).digest()

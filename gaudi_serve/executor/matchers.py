"""Compiles grammars beside the step loop, so that one request's grammar stalls no other."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from llguidance import LLMatcher

from gaudi_serve.grammar import Grammars, TokenizerSpec
from gaudi_serve.models.checkpoint import Checkpoint

_NUM_KEPT = 256
_NUM_THREADS = 4  # so that a slow grammar does not hold up a quick one


class Matchers:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "grammar")
        self._grammars = self._threads.submit(lambda: Grammars(TokenizerSpec.of(checkpoint)))
        self.compile = lru_cache(_NUM_KEPT)(self._compile)

    def _compile(self, grammar: str) -> Future[LLMatcher]:
        """The matcher is shared: advance only a copy."""
        return self._threads.submit(lambda: self._grammars.result().compile(grammar))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

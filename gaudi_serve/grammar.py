"""Compiles llguidance grammars for one tokenizer."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from llguidance import LLMatcher

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class Grammars:
    """Building this and compiling can each take a second: keep both off any shared thread."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerFast", vocab_size: int, end_token_ids: Collection[int]
    ) -> None:
        from llguidance.hf import from_tokenizer  # which imports transformers

        self._tokenizer = from_tokenizer(
            tokenizer, max(vocab_size, len(tokenizer)), sorted(end_token_ids) or None
        )

    def compile(self, grammar: str) -> LLMatcher:
        """A matcher at the grammar's start, or in its error state if the grammar is unusable."""
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # some grammars prove too complex only here
        return matcher

    def check(self, grammar: str) -> None:
        """Raise ValueError, with llguidance's reason, if the grammar is unusable."""
        if error := self.compile(grammar).get_error():
            raise ValueError(error)

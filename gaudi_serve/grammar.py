"""Compiles llguidance grammars for one tokenizer."""

from typing import TYPE_CHECKING, NamedTuple, Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

if TYPE_CHECKING:
    from gaudi_serve.models.checkpoint import Checkpoint


class TokenizerSpec(NamedTuple):
    """All that llguidance needs to know of a model, as plain values."""

    definition: str  # in the format of tokenizer.json
    num_tokens: int
    end_token_ids: list[int]

    @classmethod
    def of(cls, checkpoint: "Checkpoint") -> Self:
        tokenizer = checkpoint.tokenizer
        num_tokens = max(checkpoint.vocab_size, len(tokenizer))
        return cls(
            tokenizer.backend_tokenizer.to_str(), num_tokens, sorted(checkpoint.end_token_ids)
        )


class Grammars:
    """Building this and compiling can each take a second: keep both off any shared thread."""

    def __init__(self, spec: TokenizerSpec) -> None:
        self._tokenizer = LLTokenizer(spec.definition, spec.num_tokens, spec.end_token_ids or None)
        self._limits = LLParserLimits(verbose_errors=False)  # they would quote the reply

    def compile(self, grammar: str) -> LLMatcher:
        """A matcher at the grammar's start, or in its error state if the grammar is unusable."""
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=self._limits)
        matcher.compute_bitmask()  # some grammars prove too complex only here
        return matcher

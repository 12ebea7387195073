"""Writes logprobs in each of the API's three forms."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gaudi_serve.frontend.vocabulary import Vocabulary
from gaudi_serve.messages import Logprobs

Json = dict[str, Any]

_FLOOR = -9999.0  # JSON has no infinity, and this is what OpenAI writes


class LogprobsWriter:
    def __init__(self, vocabulary: Vocabulary, spells_ids: bool) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._spells_ids = spells_ids

    def for_completion(
        self, token_ids: Sequence[int], scores: Sequence[Logprobs | None], offsets: list[int]
    ) -> Json:
        return {
            "tokens": [self._spell(token_id) for token_id in token_ids],
            "token_logprobs": [score and max(score.logprob, _FLOOR) for score in scores],
            "top_logprobs": [
                score and self._by_spelling(_with_chosen(token_id, score))
                for token_id, score in zip(token_ids, scores, strict=True)
            ],
            "text_offset": offsets,
        }

    def for_chat(self, token_ids: Sequence[int], scores: Sequence[Logprobs]) -> list[Json]:
        return [
            self._entry(token_id, score.logprob)
            | {"top_logprobs": list(map(self._entry, score.top_token_ids, score.top_logprobs))}
            for token_id, score in zip(token_ids, scores, strict=True)
        ]

    def for_prompt(self, token_ids: Sequence[int], scores: Sequence[Logprobs]) -> list[Json | None]:
        """vLLM's `prompt_logprobs`. A rank is known only for the likeliest tokens."""
        entries: list[Json | None] = [None]
        for token_id, score in zip(token_ids[1:], scores, strict=True):
            ranked = {
                str(one): {
                    "logprob": max(logprob, _FLOOR),
                    "rank": rank if rank <= len(score.top_token_ids) else None,
                    "decoded_token": self._spell(one),
                }
                for rank, (one, logprob) in enumerate(_with_chosen(token_id, score), 1)
            }
            entries.append({str(token_id): None} | ranked)  # the prompt's own token comes first
        return entries

    def _entry(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self._spell(token_id),
            "logprob": max(logprob, _FLOOR),
            "bytes": list(self._token_bytes[token_id]),
        }

    def _by_spelling(self, pairs: Iterable[tuple[int, float]]) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in pairs:  # of two tokens that are spelt alike, the likelier stays
            top.setdefault(self._spell(token_id), max(logprob, _FLOOR))
        return top

    def _spell(self, token_id: int) -> str:
        if self._spells_ids:
            return f"token_id:{token_id}"
        data = self._token_bytes[token_id]
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character, which OpenAI writes like this
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _with_chosen(token_id: int, score: Logprobs) -> Iterator[tuple[int, float]]:
    yield from zip(score.top_token_ids, score.top_logprobs, strict=True)
    if token_id not in score.top_token_ids:
        yield token_id, score.logprob

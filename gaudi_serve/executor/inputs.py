"""The inputs of one forward pass over spans of seats: its batch, and its rows to sample."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gaudi_serve.executor.edits import join_edits
from gaudi_serve.executor.seat import Seat
from gaudi_serve.kernels.interface import Batch
from gaudi_serve.kernels.sampling import NO_TOKEN, SampleRows

_GREEDY = (0.0, 0, 1.0, 0.0)


class Span(NamedTuple):
    """Consecutive known tokens of one seat. A decode is the span of the last one."""

    seat: Seat
    start: int
    end: int
    guesses: Sequence[int] = ()  # of the tokens after a decode's

    @property
    def draws(self) -> bool:
        """Whether its last token's logits pick a new token."""
        return self.end == len(self.seat.token_ids) and self.seat.sampling.max_tokens > 0

    @property
    def num_rows(self) -> int:
        """How many of its last tokens are sampled. One always is, to reveal a non-finite value."""
        return self.end - self.start if self.seat.scores_prompt else 1 + len(self.guesses)

    @property
    def scored_token_ids(self) -> list[int]:
        """The prompt tokens that its first rows predict."""
        return self.seat.token_ids[self.start + 1 : self.end + 1] if self.seat.scores_prompt else []


def build_batch(spans: list[Span], block_tables: NDArray[np.int32]) -> Batch:
    # In plain lists: a pass leaves the caches cold, so each kind of NumPy call costs 10 µs or more.
    token_ids: list[int] = []
    positions: list[int] = []
    rotary_rows: list[int] = []
    adapters: list[int] = []
    starts, output_tokens = [0], list[int]()
    for span in spans:
        seat, start, end = span.seat, span.start, span.end + len(span.guesses)
        token_ids += seat.token_ids[start : span.end]
        token_ids += span.guesses
        positions += range(start, end)
        rotary_rows += range(seat.first_rotary_row + start, seat.first_rotary_row + end)
        adapters += [seat.adapter] * (end - start)
        starts.append(len(token_ids))
        output_tokens += range(len(token_ids) - span.num_rows, len(token_ids))
    width = max([span.seat.num_blocks for span in spans])
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        rotary_rows=np.array(rotary_rows, np.int32),
        adapters=np.array(adapters, np.int32),
        starts=np.array(starts, np.int32),
        block_tables=block_tables[[span.seat.number for span in spans], :width],
        output_tokens=np.array(output_tokens, np.int32),
    )


def build_sample_rows(spans: list[Span], vocab_size: int) -> SampleRows:
    """A row for each of the batch's `output_tokens`."""
    draws: list[tuple[float, int, float, float]] = []
    keys: list[int] = []
    forced: list[int] = []
    wants_logprobs: list[bool] = []
    masks, edits = {}, {}
    for span in spans:
        seat = span.seat
        if scored := span.scored_token_ids:
            draws += [_GREEDY] * len(scored)
            keys += [0] * len(scored)
            wants_logprobs += [True] * len(scored)
            forced += scored
            if len(scored) == span.num_rows:
                continue
        row, is_drawn = len(draws), span.draws
        for position in range(span.end, span.end + len(span.guesses) + 1):
            draws.append(seat.draw if is_drawn else _GREEDY)
            keys.append(seat.noise_key(position))
            wants_logprobs.append(is_drawn and seat.sampling.logprobs is not None)
            forced.append(NO_TOKEN)
        if is_drawn and (mask := seat.next_mask()):
            masks[row] = mask
        if is_drawn and (seat_edits := seat.next_edits()):
            edits[row] = seat_edits

    temperatures, top_ks, top_ps, min_ps = zip(*draws, strict=True)
    return SampleRows(
        keys=np.array(keys, np.uint32),
        temperatures=np.array(temperatures, np.float32),
        top_ks=np.array([min(top_k, vocab_size) for top_k in top_ks], np.int32),
        top_ps=np.array(top_ps, np.float32),
        min_ps=np.array(min_ps, np.float32),
        edits=join_edits(edits),
        allowed=_join_masks(masks, len(draws), vocab_size) if masks else None,
        wants_logprobs=np.array(wants_logprobs) if any(wants_logprobs) else None,
        forced_token_ids=np.array(forced, np.int32) if max(forced) != NO_TOKEN else None,
    )


def _join_masks(by_row: dict[int, bytes], num_rows: int, vocab_size: int) -> NDArray[np.int32]:
    num_words = -(-vocab_size // 32)
    allowed = np.full((num_rows, num_words), -1, np.int32)
    for row, mask in by_row.items():
        allowed[row] = np.frombuffer(mask, np.int32, num_words)
    return allowed

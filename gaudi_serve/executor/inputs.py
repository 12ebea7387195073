"""The inputs of one forward pass over spans of seats: its batch, and its rows to sample."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gaudi_serve.executor.edits import join_edits
from gaudi_serve.executor.seat import Seat
from gaudi_serve.kernels.interface import Batch
from gaudi_serve.kernels.sampling import NO_TOKEN, SampleRows, noise_keys

_GREEDY = (0.0, 0, 1.0, 0.0)


class Span(NamedTuple):
    """Consecutive known tokens of one seat. A decode is the span of the last one."""

    seat: Seat
    start: int
    end: int

    @property
    def draws(self) -> bool:
        """Whether its last token's logits pick a new token."""
        return self.end == len(self.seat.token_ids) and self.seat.sampling.max_tokens > 0

    @property
    def num_rows(self) -> int:
        """How many of its last tokens are sampled. One always is, to reveal a non-finite value."""
        return self.end - self.start if self.seat.scores_prompt else 1

    @property
    def scored_token_ids(self) -> list[int]:
        """The prompt tokens that its first rows predict."""
        return self.seat.token_ids[self.start + 1 : self.end + 1] if self.seat.scores_prompt else []


def build_batch(spans: list[Span], block_tables: NDArray[np.int32]) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    output_tokens: list[int] = []
    for span in spans:
        token_ids += span.seat.token_ids[span.start : span.end]
        positions += range(span.start, span.end)
        output_tokens += range(len(token_ids) - span.num_rows, len(token_ids))
    lengths, numbers, widths, adapters, first_rotary_rows = np.array(
        [
            (end - start, seat.number, seat.num_blocks, seat.adapter, seat.first_rotary_row)
            for seat, start, end in spans
        ],
        np.int32,
    ).T
    position_array = np.array(positions, np.int32)
    starts = np.zeros(len(spans) + 1, np.int32)
    lengths.cumsum(out=starts[1:])
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=position_array,
        rotary_rows=position_array + first_rotary_rows.repeat(lengths),
        adapters=adapters.repeat(lengths),
        starts=starts,
        block_tables=block_tables[numbers, : widths.max()],
        output_tokens=np.array(output_tokens, np.int32),
    )


def build_sample_rows(spans: list[Span], vocab_size: int) -> SampleRows:
    """A row for each of the batch's `output_tokens`."""
    draws: list[tuple[float, int, float, float]] = []
    origins: list[tuple[int, int]] = []  # seed and position
    forced: list[int] = []
    wants_logprobs: list[bool] = []
    masks, edits = {}, {}
    for span in spans:
        seat = span.seat
        if scored := span.scored_token_ids:
            draws += [_GREEDY] * len(scored)
            origins += [(0, 0)] * len(scored)
            wants_logprobs += [True] * len(scored)
            forced += scored
            if len(scored) == span.num_rows:
                continue
        row, is_drawn = len(draws), span.draws
        draws.append(seat.draw if is_drawn else _GREEDY)
        origins.append((seat.sampling.seed, span.end))
        wants_logprobs.append(is_drawn and seat.sampling.logprobs is not None)
        forced.append(NO_TOKEN)
        if is_drawn and (mask := seat.next_mask()):
            masks[row] = mask
        if is_drawn and (seat_edits := seat.next_edits()):
            edits[row] = seat_edits

    temperatures, top_ks, top_ps, min_ps = np.array(draws, np.float32).T.copy()
    return SampleRows(
        keys=noise_keys(*np.array(origins, np.uint32).T),
        temperatures=temperatures,
        top_ks=top_ks.clip(max=vocab_size).astype(np.int32),
        top_ps=top_ps,
        min_ps=min_ps,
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

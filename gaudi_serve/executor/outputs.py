"""Turns the samples of a forward pass into its seats' tokens, scores and failures."""

from gaudi_serve.executor.inputs import Span
from gaudi_serve.executor.seat import Seat
from gaudi_serve.kernels.sampling import NO_TOKEN, Samples
from gaudi_serve.messages import Logprobs, SeatFailure, SeatScores, SeatToken, StepResult


def record_samples(spans: list[Span], samples: Samples, result: StepResult) -> None:
    """Advance each seat, and add what became of it to the result."""
    token_ids = samples.token_ids.tolist()
    end_row = 0
    for span in spans:
        seat = span.seat
        first_row, end_row = end_row, end_row + span.num_rows
        last_row = end_row - len(span.guesses) - 1  # of those that count
        for guess in span.guesses:
            if token_ids[last_row] != guess or guess in seat.sampling.end_token_ids:
                break
            _record_token(seat, guess, samples, last_row, result)
            last_row += 1
        if NO_TOKEN in token_ids[first_row : last_row + 1]:
            _fail(seat, "the model produced a non-finite value", result)
            continue
        if scored := span.scored_token_ids:
            rows = range(first_row, first_row + len(scored))
            scores = [_logprobs(samples, row, seat.sampling.prompt_logprobs or 0) for row in rows]
            result.scores.append(SeatScores(seat.number, span.start + 1, scores))
        if span.guesses or span.draws:
            _record_token(seat, token_ids[last_row], samples, last_row, result)
        elif span.end == len(seat.token_ids):
            seat.has_ended = True


def _record_token(
    seat: Seat, token_id: int, samples: Samples, row: int, result: StepResult
) -> None:
    if seat.grammar and not seat.matcher:
        seat.has_ended = True
        result.deferred.append(seat.number)
        return
    finish_reason = seat.append(token_id)
    if seat.matcher and seat.matcher.is_error():
        # The lines after the first quote the text so far, which must stay out of logs.
        reason = seat.matcher.get_error().partition("\n")[0]
        _fail(seat, f"the grammar cannot be followed: {reason}", result)
        return
    num_top = seat.sampling.logprobs
    logprobs = None if num_top is None else _logprobs(samples, row, num_top)
    seat.scores_prompt = False
    seat.has_ended = finish_reason is not None
    result.tokens.append(SeatToken(seat.number, token_id, logprobs, finish_reason))


def _fail(seat: Seat, message: str, result: StepResult) -> None:
    seat.has_ended = True
    result.failures.append(SeatFailure(seat.number, message))


def _logprobs(samples: Samples, row: int, num_top: int) -> Logprobs:
    assert samples.logprobs
    chosen, top_token_ids, top = samples.logprobs
    return Logprobs(
        float(chosen[row]), top_token_ids[row, :num_top].tolist(), top[row, :num_top].tolist()
    )

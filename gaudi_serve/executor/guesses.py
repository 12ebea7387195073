"""Guesses a request's next tokens from its own text: speculative decoding, by prompt lookup.

A pass of few rows waits for the weights, so more rows cost next to nothing. They compute what would
follow each guess. A draw depends only on the seed and the position, so if a row draws the guessed
token, the next row's draw is the one that the next step would have made.
"""

from typing import NamedTuple

_LONGEST_MATCH = 8


class Guess(NamedTuple):
    num_matched: int
    token_ids: list[int]


class History:
    """A request's tokens, as one character each, so that a search is `str.rfind`."""

    def __init__(self) -> None:
        self._text = ""

    def guess(self, token_ids: list[int], most: int) -> Guess:
        """What followed the last time that the text ended as it does now."""
        self._text = text = self._text + "".join(map(chr, token_ids[len(self._text) :]))
        num_matched, end = 0, len(text) - 1
        while num_matched < _LONGEST_MATCH:
            start = text.rfind(text[-num_matched - 1 :], 0, end)
            if start < 0:
                break
            num_matched += 1
            end = start + num_matched
        # A match that runs into the end of the text goes on repeating.
        following = token_ids[end : end + most] if num_matched else []
        return Guess(num_matched, (following * most)[:most])


def share_rows(guesses: list[Guess], num_rows: int) -> list[list[int]]:
    """Cuts guesses to so many tokens in all. Those that are likeliest to be right stay.

    A token's odds about double with each one matched, and halve with each one guessed before it.
    It saves a request's share of a step, so twice the requests need twice the odds.
    """
    least_lead = len(guesses).bit_length() - 1
    ranked = sorted(
        (depth - guess.num_matched, index)
        for index, guess in enumerate(guesses)
        for depth in range(len(guess.token_ids))
        if guess.num_matched - depth >= least_lead
    )
    kept = [index for _, index in ranked[:num_rows]]
    return [guess.token_ids[: kept.count(index)] for index, guess in enumerate(guesses)]

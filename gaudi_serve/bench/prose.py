"""English-like prompts of a given length, with no tokenizer.

Each word and full stop here is one token in the common vocabularies.
"""

from collections.abc import Iterator
from itertools import islice
from random import Random

_WORDS = {
    "article": "the a one every another that this each",
    "adjective": "old young small large quiet bright dark strange early local heavy careful",
    "noun": "river house teacher garden city letter market doctor ship window road story "
    "child engine forest table village friend mountain school",
    "verb": "found left saw followed reached built crossed changed passed opened moved watched",
    "preposition": "near behind under beside after before inside without",
    "conjunction": "and but while because although when",
}
_CLAUSE = "article adjective noun verb article noun preposition article adjective noun"
_SENTENCE = [_WORDS[part].split() for part in f"{_CLAUSE} conjunction {_CLAUSE}".split()]


def prose(num_tokens: int, random: Random) -> str:
    return "".join(islice(_tokens(random), num_tokens))


def _tokens(random: Random) -> Iterator[str]:
    while True:
        yield from (f" {random.choice(words)}" for words in _SENTENCE)
        yield "."

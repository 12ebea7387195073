"""Streamed text against the tokenizer's own decoding."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from gaudi_serve.frontend.stops import StopStrings
from gaudi_serve.frontend.vocabulary import Detokenizer, Vocabulary
from tests.support.checkpoints import CORPUS, build_tokenizer

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
TEXTS = st.lists(st.sampled_from([*CORPUS.split(), *"  \n.é東🦩\ufffd", "<s>"])).map("".join)


def sentencepiece_style():
    """As Llama 2's: a space is ▁, the first is dropped, and rare characters fall back to bytes."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator([CORPUS], trainers.BpeTrainer(show_progress=False))
    model = json.loads(tokenizer.to_str())["model"]
    pieces = [*model["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, [*map(tuple, model["merges"])], byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


BYTE_LEVEL = build_tokenizer().backend_tokenizer
STYLES = {"byte-level": BYTE_LEVEL, "sentencepiece": sentencepiece_style()}


@pytest.mark.parametrize("style", STYLES)
@seeded
@given(text=TEXTS, skips_special=st.booleans())
def test_streamed_text_is_the_tokenizers_and_no_character_is_split(style, text, skips_special):
    tokenizer = STYLES[style]
    vocabulary, token_ids = Vocabulary(tokenizer), tokenizer.encode(text).ids
    hidden = vocabulary.special_token_ids if skips_special else ()
    detokenizer, streamed = Detokenizer(vocabulary, hidden, starts_text=True), ""
    for count, token_id in enumerate(token_ids, 1):
        streamed += detokenizer.add(token_id)
        so_far = tokenizer.decode(token_ids[:count], skips_special)
        assert streamed == so_far or so_far.endswith("\ufffd")  # nothing whole is held
    assert streamed + detokenizer.flush() == streamed == tokenizer.decode(token_ids, skips_special)


@seeded
@given(st.lists(st.integers(0, BYTE_LEVEL.get_vocab_size() + 9)))
def test_any_tokens_at_all_decode_as_the_tokenizer_does(token_ids):
    assert Vocabulary(BYTE_LEVEL).decode(token_ids) == BYTE_LEVEL.decode(token_ids, False)


def test_a_continuation_keeps_its_first_space():
    vocabulary = Vocabulary(STYLES["sentencepiece"])
    token_ids = vocabulary.encode("fox é", add_special_tokens=False)
    assert vocabulary.decode(token_ids, starts_text=False) == " fox é"
    assert b"".join(vocabulary.token_bytes[one] for one in token_ids) == " fox é".encode()


@seeded
@given(
    pieces=st.lists(st.text("abc", max_size=4)),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
    include_stop=st.booleans(),
)
def test_stop_strings_hold_back_only_what_could_become_one(pieces, stops, include_stop):
    matcher, text, released = StopStrings(stops, include_stop), "", ""
    for piece in pieces:
        new, met = matcher.add(piece)
        text, released = text + piece, released + new
        if found := [(text.index(s) + len(s), text.index(s), s) for s in stops if s in text]:
            end, start, stop = min(found)
            assert (released, met) == (text[: end if include_stop else start], stop)
            return
        held = max(n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n]))
        assert (released, met) == (text if include_stop else text[: len(text) - held], None)
    assert released + matcher.flush() == text

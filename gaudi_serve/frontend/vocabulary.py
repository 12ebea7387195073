"""Text to tokens, and tokens back to text, one at a time."""

import codecs
import re
from collections.abc import Callable, Collection
from functools import cached_property

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level BPE spells a printable byte as itself, and the others from U+0100 up.
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.added_token_ids = {token.content: id_ for id_, token in added.items()}
        self.special_token_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self.token_bytes = _Table(self._read_bytes)
        # Some decoders drop a text's first space, so a token is read as it would follow another.
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._decode(self._anchor))

    @cached_property
    def max_token_length(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        token_ids: list[int] = encoding.ids
        return token_ids

    def decode(
        self, token_ids: list[int], hidden: Collection[int] = (), starts_text: bool = True
    ) -> str:
        detokenizer = Detokenizer(self, hidden, starts_text)
        return "".join(map(detokenizer.add, token_ids)) + detokenizer.flush()

    def opening_bytes(self, token_id: int) -> bytes:
        """A token's bytes at the start of a text."""
        data = self.token_bytes[token_id]
        drops_space = data.startswith(b" ") and self._decode([token_id]).encode() == data[1:]
        return data[1:] if drops_space else data

    def _read_bytes(self, token_id: int) -> bytes:
        text = self._decode([*self._anchor, token_id])[self._anchor_length :]
        if "\ufffd" in text:  # part of a character, which only the token's spelling gives
            spelling = self._tokenizer.id_to_token(token_id) or ""
            if byte := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(byte[1])
            if "\ufffd" not in spelling:
                return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        return text.encode()

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return text


class _Table(dict[int, bytes]):
    """Filled as tokens are met, so that it costs nothing at start-up."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def __missing__(self, token_id: int) -> bytes:
        return self.setdefault(token_id, self._read(token_id))


class Detokenizer:
    """Gives each token's text at once, holding back only the bytes of an unfinished character."""

    __slots__ = ("_held", "_hidden", "_starts_text", "_vocabulary")

    def __init__(self, vocabulary: Vocabulary, hidden: Collection[int], starts_text: bool) -> None:
        self._vocabulary = vocabulary
        self._hidden = hidden
        self._starts_text = starts_text
        self._held = b""

    def add(self, token_id: int) -> str:
        if token_id in self._hidden:
            return ""
        if self._starts_text:
            self._starts_text = False
            data = self._vocabulary.opening_bytes(token_id)
        else:
            data = self._held + self._vocabulary.token_bytes[token_id]
        text, num_read = codecs.utf_8_decode(data, "replace", False)
        self._held = data[num_read:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")

"""Prompts of real prose. `bench`'s own have few words, so a model's answer is easy to guess."""

from pathlib import Path
from random import Random

from transformers import AutoTokenizer


class Book:
    def __init__(self, path: Path, model: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        text = " ".join(path.read_text(encoding="utf-8-sig").split())
        self._token_ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def passage(self, num_tokens: int, random: Random) -> str:
        while True:
            start = random.randrange(len(self._token_ids) - num_tokens)
            text = self._tokenizer.decode(self._token_ids[start : start + num_tokens])
            if text[:1] in ("", " "):  # or it could merge with the last token of a shared prefix
                return text

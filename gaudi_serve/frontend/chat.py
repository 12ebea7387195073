"""The history of one of `Pipeline`'s conversations."""

from typing import Any

from gaudi_serve.frontend.generation import Prompt
from gaudi_serve.frontend.results import Result
from gaudi_serve.frontend.vocabulary import Vocabulary


class Chat:
    def __init__(self, system_message: str = "") -> None:
        self.messages: list[dict[str, Any]] = []
        if system_message:
            self.messages.append({"role": "system", "content": system_message})
        # As the model saw and wrote it. Its own tokens are not always the tokenizer's for that
        # text, and only its own are in the cache.
        self.transcript: Prompt | None = None

    def followed_by(self, question: str) -> list[dict[str, Any]]:
        return [*self.messages, {"role": "user", "content": question}]

    def record(self, question: str, prompt: Prompt, result: Result, vocabulary: Vocabulary) -> None:
        answer = {"role": "assistant", "content": result.text}
        self.messages = [*self.followed_by(question), answer]
        reply_ids = list(result.token_ids)
        while reply_ids and reply_ids[-1] in vocabulary.special_token_ids:
            reply_ids.pop()  # the template writes the end of the turn
        self.transcript = None
        if prompt.text:
            text = prompt.text + vocabulary.decode(reply_ids, starts_text=False)
            self.transcript = Prompt(prompt.token_ids + reply_ids, text)

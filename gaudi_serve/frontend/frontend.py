"""Turns what a user wrote into requests that no worker can stumble over."""

import hashlib
import secrets
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from msgspec import structs

from gaudi_serve.config.frontend import TextSettings
from gaudi_serve.frontend.checked import invalid
from gaudi_serve.frontend.constraints import write_grammar
from gaudi_serve.frontend.conversation import Conversation
from gaudi_serve.frontend.formats import ReplyFormat
from gaudi_serve.frontend.generation import Generation, Prompt
from gaudi_serve.frontend.job import Job
from gaudi_serve.frontend.params import SamplingParams
from gaudi_serve.frontend.resolve import ContextLengthError, Resolver
from gaudi_serve.frontend.template import ChatTemplate
from gaudi_serve.frontend.trial import GrammarTrials
from gaudi_serve.frontend.vocabulary import Detokenizer, Vocabulary
from gaudi_serve.grammar import TokenizerSpec
from gaudi_serve.messages import Request

if TYPE_CHECKING:
    from gaudi_serve.models.checkpoint import Checkpoint


class Frontend:
    """Any thread may use it. Its methods raise InvalidRequestError, and nothing is submitted."""

    def __init__(self, checkpoint: "Checkpoint", settings: TextSettings) -> None:
        self.checkpoint = checkpoint
        self.vocabulary = Vocabulary(checkpoint.tokenizer.backend_tokenizer)
        self.template = ChatTemplate(checkpoint.tokenizer, settings.chat_template)
        self.resolver = Resolver(checkpoint)
        self._trials = GrammarTrials(partial(TokenizerSpec.of, checkpoint))

    def encode(self, text: str, add_special_tokens: bool, field: str) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise invalid(field, "it holds half a surrogate pair") from None
        return self.vocabulary.encode(text, add_special_tokens)

    def find_adapter(self, name: str | None) -> int | None:
        names = self.checkpoint.adapter_names
        if name is not None and name not in names:
            raise invalid("adapter", f"{name!r} is not among the lora_modules, {list(names)}")
        return None if name is None else names.index(name)

    def text_prompt(
        self, prompt: str | list[int], params: SamplingParams, add_special_tokens: bool = True
    ) -> Prompt:
        if isinstance(prompt, str):
            self._refuse_huge(prompt, params, "prompt")
            return Prompt(self.encode(prompt, add_special_tokens, "prompt"), prompt)
        return Prompt(prompt)

    def chat_prompt(
        self, conversation: Conversation, params: SamplingParams, earlier: Prompt | None = None
    ) -> Prompt:
        """If the text goes on from an `earlier` one, so do the tokens, and their KV is reused."""
        text, reply = self.template.render(conversation)
        self._refuse_huge(text, params, "messages")
        if earlier and earlier.text and text.startswith(earlier.text):
            new = self.encode(text[len(earlier.text) :], False, "messages")
            if new and new[0] in self.vocabulary.special_token_ids:  # no token spans the joint
                return Prompt(earlier.token_ids + new, text, reply)
        return Prompt(self.encode(text, conversation.add_special_tokens, "messages"), text, reply)

    def job(
        self,
        prompts: list[Prompt],
        params: SamplingParams,
        *,
        name: str | None = None,
        account: str = "",
        user: str = "",
        adapter: int | None = None,
        default_max_tokens: int | None = None,
    ) -> Job:
        """`params.n` generations for each prompt. The prompts are all text, or one chat."""
        name = name or secrets.token_hex(16)
        reply = prompts[0].reply or ReplyFormat()
        shared = structs.replace(
            self.resolver.sampling(params), grammar=self._grammar(params, reply), adapter=adapter
        )
        salt = hashlib.sha256(f"{account}\0{params.cache_salt}".encode()).digest()
        hidden = self._hidden_tokens(params, reply)
        job = Job([self._fit(prompt, params) for prompt in prompts])
        for prompt in job.prompts:
            length = len(prompt.token_ids)
            max_tokens = self.resolver.max_tokens(params, length, default_max_tokens)
            for choice in range(params.n):
                index = len(job.generations)
                sampling = structs.replace(
                    shared, max_tokens=max_tokens, seed=_seed(params.seed, choice)
                )
                request = Request(
                    f"{name}-{index}",
                    prompt.token_ids,
                    length,
                    sampling,
                    cache_salt=salt,
                    account=account,
                    user=user,
                    priority=params.priority,
                )
                text = Detokenizer(self.vocabulary, hidden, reply.starts_message)
                job.generations.append(Generation(job, index, prompt, request, params, text))
        return job

    def _refuse_huge(self, text: str, params: SamplingParams, field: str) -> None:
        """Spare the tokenizer a text that even the longest tokens could not fit."""
        limit = self.checkpoint.max_model_len
        if len(text) <= 8 * limit or params.truncate_prompt_tokens is not None:
            return
        if len(text) > limit * self.vocabulary.max_token_length:
            reason = f"{len(text)} characters exceed the maximum context length of {limit} tokens"
            raise ContextLengthError(f"{field}: {reason}", field)

    def _fit(self, prompt: Prompt, params: SamplingParams) -> Prompt:
        token_ids = self.resolver.prompt(
            prompt.token_ids, params, "messages" if prompt.reply else "prompt"
        )
        is_whole = len(token_ids) == len(prompt.token_ids)
        return prompt if is_whole else replace(prompt, token_ids=token_ids, text=None)

    def _hidden_tokens(self, params: SamplingParams, reply: ReplyFormat) -> frozenset[int]:
        if not params.skip_special_tokens:
            return frozenset()
        special = self.vocabulary.special_token_ids
        shown = set(map(self.vocabulary.added_token_ids.get, reply.markers))
        return special - shown if shown else special

    def _grammar(self, params: SamplingParams, reply: ReplyFormat) -> str | None:
        structure = params.structured_outputs
        if not (structure or reply.constrains_calls):
            return None
        try:
            grammar = write_grammar(structure, reply, self.vocabulary.added_token_ids)
            if reason := self._trials.find_error(grammar):
                raise ValueError(reason)
        except (ValueError, RecursionError) as error:
            field = structure.field if structure and not reply.must_call else "tools"
            raise invalid(field, f"this cannot be enforced: {error!s:.400}") from None
        return grammar


def _seed(asked: int | None, choice: int) -> int:
    """A worker's 32 bits, which differ between choices and depend on all of the user's."""
    if asked is None:
        return secrets.randbits(32)
    return int.from_bytes(hashlib.blake2s(b"%d %d" % (asked, choice), digest_size=4).digest())

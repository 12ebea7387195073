"""`/v1/chat/completions`."""

from typing import Self

from msgspec.json import encode
from pydantic import Field, model_validator

from gaudi_serve.cluster.api.fields import GenerationBody
from gaudi_serve.cluster.api.reply import ChoicesReply, Json, Service
from gaudi_serve.errors import InvalidRequestError
from gaudi_serve.frontend.conversation import Conversation
from gaudi_serve.frontend.frontend import Frontend
from gaudi_serve.frontend.generation import Generation, Output, Prompt
from gaudi_serve.frontend.params import NumLogprobs, SamplingParams
from gaudi_serve.frontend.reply_parser import Kind, Part, ReplyParser, new_call
from gaudi_serve.messages import FinishReason


class ChatBody(GenerationBody, Conversation):
    unsupported = GenerationBody.unsupported | {
        "audio": (),
        "chat_template": (),  # it would run a client's program on the server
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "media_io_kwargs": ({},),
        "mm_processor_kwargs": ({},),
        "modalities": (["text"],),
        "store": (False,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    max_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    """The most tokens to generate, reasoning included. It outranks `max_tokens`."""

    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    include_reasoning: bool = True

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("it needs `logprobs` to be true", "top_logprobs")
        return self

    def chat_params(self) -> SamplingParams:
        return self.params(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )


class ChatReply(ChoicesReply):
    """The next message of a conversation."""

    body_type = ChatBody
    id_prefix = "chatcmpl-"
    object_name = "chat.completion"
    chunk_name = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, account: str) -> None:
        self._body = body
        super().__init__(service, body, account)
        self._owes_prompt_ids = body.return_token_ids  # to the first chunk
        self._parsers = [ReplyParser(one.prompt.reply) for one in self.job.generations]

    def _params(self) -> SamplingParams:
        return self._body.chat_params()

    def _prompts(self, frontend: Frontend) -> list[Prompt]:
        return [frontend.chat_prompt(self._body, self.params)]

    def whole(self) -> Json:
        answer, first = super().whole(), self.job.generations[0]
        if self._returns_ids:
            answer["prompt_token_ids"] = first.prompt.token_ids
        if self._body.prompt_logprobs is not None:
            scores = first.prompt_logprobs
            answer["prompt_logprobs"] = self._logprobs.for_prompt(first.prompt.token_ids, scores)
        return answer

    def events(self) -> bytes:
        events = super().events()
        if self._owes_prompt_ids and events:
            self._owes_prompt_ids = False
            opening = b'{"prompt_token_ids":%b,' % encode(self.job.prompts[0].token_ids)
            return events.replace(b"{", opening, 1)
        return events

    def _choice(self, generation: Generation, output: Output) -> Json | None:
        parser = self._parsers[generation.index]
        num_earlier_calls = parser.num_calls
        parts = parser.feed(output.text, is_last=generation.finish_reason is not None)
        message = self._message(parts, num_earlier_calls)
        if output.is_first:
            content = None if "tool_calls" in message else ""
            message = {"role": "assistant", "content": content, "refusal": None} | message
        key = "delta" if self.is_streamed else "message"
        choice: Json = {"index": generation.index, key: message, "logprobs": None}
        if self._body.logprobs:
            new = generation.token_ids[output.start :], generation.logprobs[output.start :]
            choice["logprobs"] = {"content": self._logprobs.for_chat(*new), "refusal": None}
        elif not (message or generation.finish_reason or self._returns_ids):
            return None
        self._add_ending(choice, generation, output)
        if parser.num_calls and generation.finish_reason is FinishReason.STOP:
            choice["finish_reason"] = "length" if parser.is_in_call else "tool_calls"
        return choice

    def _message(self, parts: list[Part], num_earlier_calls: int) -> Json:
        message: Json = {}
        calls: list[Json] = []
        index = num_earlier_calls - 1
        for kind, text in parts:
            if kind is Kind.CONTENT:
                message["content"] = message.get("content", "") + text
            elif kind is Kind.REASONING and self._body.include_reasoning:
                # Clients are split between the two names.
                thought = message.get("reasoning", "") + text
                message["reasoning"] = message["reasoning_content"] = thought
            elif kind is Kind.CALL:
                index += 1
                calls.append(new_call(text) | ({"index": index} if self.is_streamed else {}))
            elif kind is Kind.ARGUMENTS:
                calls = calls or [{"index": index, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
        return message | {"tool_calls": calls} if calls else message

"""What `Pipeline` gives back."""

from dataclasses import dataclass
from typing import Any

from gaudi_serve.frontend.generation import Generation
from gaudi_serve.frontend.reply_parser import Kind, Part, joined, tool_calls_of
from gaudi_serve.messages import FinishReason, Logprobs


@dataclass(frozen=True)
class Choice:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprobs]  # one for each token, if they were asked for
    reasoning: str
    tool_calls: list[dict[str, Any]]
    error: str | None  # when the finish reason is "error"

    @classmethod
    def of(cls, generation: Generation, parts: list[Part]) -> "Choice":
        assert generation.finish_reason
        return cls(
            text=joined(parts, Kind.CONTENT),
            token_ids=generation.token_ids,
            finish_reason=generation.finish_reason,
            logprobs=generation.logprobs,
            reasoning=joined(parts, Kind.REASONING),
            tool_calls=tool_calls_of(parts),
            error=generation.failure.message if generation.failure else None,
        )


@dataclass(frozen=True)
class Result(Choice):
    """A prompt's first choice, and what all its choices share."""

    choices: list[Choice]
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs]  # from the second token on, if they were asked for
    num_cached_tokens: int  # of the prompt's

    @classmethod
    def gather(cls, first: Generation, choices: list[Choice]) -> "Result":
        return cls(
            **vars(choices[0]),
            choices=choices,
            prompt_token_ids=first.prompt.token_ids,
            prompt_logprobs=first.prompt_logprobs,
            num_cached_tokens=first.num_cached_tokens or 0,
        )

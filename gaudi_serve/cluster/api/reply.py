"""What the three generating endpoints share: a job, and the two ways to answer from it."""

import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from msgspec.json import encode

from gaudi_serve.cluster.api.errors import ApiError
from gaudi_serve.cluster.api.fields import GenerationBody
from gaudi_serve.cluster.api.logprobs import LogprobsWriter
from gaudi_serve.errors import StartupError
from gaudi_serve.frontend.checked import Checked, invalid
from gaudi_serve.frontend.frontend import Frontend
from gaudi_serve.frontend.generation import Generation, Output, Prompt, Usage
from gaudi_serve.frontend.params import SamplingParams
from gaudi_serve.messages import Request

Json = dict[str, Any]

# Of all choices together.
MAX_PROMPT_TOKENS = 2**22
MAX_SCORES = 2**22


@dataclass(frozen=True)
class Service:
    """A model under its served name."""

    frontend: Frontend
    model_name: str

    def __post_init__(self) -> None:
        if self.model_name in self.frontend.checkpoint.adapter_names:
            raise StartupError(f"an adapter has the served model's name, {self.model_name!r}")

    @property
    def names(self) -> list[str]:
        return [self.model_name, *self.frontend.checkpoint.adapter_names]

    def find_adapter(self, model: str | None) -> int | None:
        if not model or model == self.model_name:
            return None
        if model not in self.names:
            message = f"the model {model!r:.200} does not exist; this server has {self.names}"
            raise ApiError(404, message, code="model_not_found", field="model")
        return self.frontend.find_adapter(model)


class Reply(ABC):
    """Making one checks the request and tokenizes it, and so may take a while."""

    body_type: ClassVar[type[Checked]]
    id_prefix: ClassVar[str]
    default_max_tokens: ClassVar[int | None] = None

    def __init__(self, service: Service, body: GenerationBody, account: str) -> None:
        adapter = service.find_adapter(body.model)
        name = secrets.token_hex(16)
        self.id = self.id_prefix + (body.request_id or name)
        self.created = int(time.time())
        self.model = body.model or service.model_name
        self.is_streamed = body.stream
        self.params = self._params()
        prompts = self._prompts(service.frontend)
        self.job = service.frontend.job(
            prompts,
            self.params,
            name=f"{self.id}-{name}" if body.request_id else self.id,  # a client may repeat its id
            account=account,
            user=body.user,
            adapter=adapter,
            default_max_tokens=self.default_max_tokens,
        )
        _check_size([generation.request for generation in self.job.generations])
        self._logprobs = LogprobsWriter(
            service.frontend.vocabulary, body.return_tokens_as_token_ids
        )

    @abstractmethod
    def _params(self) -> SamplingParams: ...

    @abstractmethod
    def _prompts(self, frontend: Frontend) -> list[Prompt]: ...

    @abstractmethod
    def whole(self) -> Json:
        """The unstreamed answer, once the job has ended."""

    @abstractmethod
    def events(self) -> bytes:
        """The events for all that is new since the last call."""

    @abstractmethod
    def last_events(self, error: ApiError | None) -> bytes: ...

    @property
    def num_scores(self) -> int:
        """How many logprobs the answer holds so far, which is what makes one slow to write."""
        per_token = 1 + max(self.params.logprobs or 0, self.params.prompt_logprobs or 0)
        generations = self.job.generations
        return per_token * sum(len(one.logprobs) + len(one.prompt_logprobs) for one in generations)


class ChoicesReply(Reply):
    """An answer with a list of choices, each of which is streamed in parts."""

    object_name: ClassVar[str]
    chunk_name: ClassVar[str]

    def __init__(self, service: Service, body: GenerationBody, account: str) -> None:
        super().__init__(service, body, account)
        self._returns_ids = body.return_token_ids
        self._ends_with_usage = body.stream_options.include_usage
        self._repeats_usage = self._ends_with_usage and body.stream_options.continuous_usage_stats
        # Every chunk starts alike, so this much is encoded once.
        self._head = b'data: %b,"choices":' % encode(self._envelope(self.chunk_name))[:-1]

    @abstractmethod
    def _choice(self, generation: Generation, output: Output) -> Json | None:
        """A choice, or its next part. None if a part would say nothing."""

    def whole(self) -> Json:
        choices = [self._choice(one, one.take()) for one in self.job.generations]
        return self._envelope(self.object_name) | {"choices": choices, "usage": self._usage()}

    def events(self) -> bytes:
        events = []
        for generation in self.job.take_changed():
            if choice := self._choice(generation, generation.take()):
                events.append(self._chunk(choice, generation))
        return b"".join(events)

    def last_events(self, error: ApiError | None) -> bytes:
        event = b""
        if error:
            event = b"data: %b\n\n" % encode(error.as_json())
        elif self._ends_with_usage:
            event = b'%b[],"usage":%b}\n\n' % (self._head, encode(self._usage()))
        return event + b"data: [DONE]\n\n"

    def _chunk(self, choice: Json, generation: Generation) -> bytes:
        if not self._repeats_usage:
            return b"%b[%b]}\n\n" % (self._head, encode(choice))
        usage = _usage(generation.usage())
        return b'%b[%b],"usage":%b}\n\n' % (self._head, encode(choice), encode(usage))

    def _add_ending(self, choice: Json, generation: Generation, output: Output) -> None:
        """Add the fields that both kinds of choice have."""
        # A stream that fails ends with an error event, and never with a finish reason.
        choice["finish_reason"] = None if generation.failure else generation.finish_reason
        if generation.finish_reason:
            choice["stop_reason"] = generation.stop_reason
        if self._returns_ids:
            choice["token_ids"] = generation.token_ids[output.start :]

    def _envelope(self, object_name: str) -> Json:
        return {"id": self.id, "object": object_name, "created": self.created, "model": self.model}

    def _usage(self) -> Json:
        return _usage(self.job.usage())


def _check_size(requests: list[Request]) -> None:
    num_prompt_tokens = sum(request.num_prompt_tokens for request in requests)
    if num_prompt_tokens > MAX_PROMPT_TOKENS:
        raise invalid("n", f"the prompts' tokens, times n, are more than {MAX_PROMPT_TOKENS}")
    sampling, num_scores = requests[0].sampling, 0
    if sampling.prompt_logprobs is not None:
        num_scores += num_prompt_tokens * (1 + sampling.prompt_logprobs)
    if sampling.logprobs is not None:
        num_scores += sum(one.sampling.max_tokens for one in requests) * (1 + sampling.logprobs)
    if num_scores > MAX_SCORES:
        reason = f"the answer could hold more than {MAX_SCORES}; lower max_tokens or n"
        raise invalid("logprobs", reason)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.num_prompt_tokens,
        "completion_tokens": usage.num_output_tokens,
        "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
    }

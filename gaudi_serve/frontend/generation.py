"""One choice of one prompt: what it has received so far, and its text."""

import weakref
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from msgspec import Struct, structs

from gaudi_serve.frontend.formats import ReplyFormat
from gaudi_serve.frontend.params import SamplingParams
from gaudi_serve.frontend.stops import StopStrings
from gaudi_serve.frontend.vocabulary import Detokenizer
from gaudi_serve.messages import (
    Event,
    Failed,
    Fault,
    FinishReason,
    Logprobs,
    PromptRead,
    PromptScored,
    Request,
    Started,
    Token,
)


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str | None = None  # if it came as text
    reply: ReplyFormat | None = None  # if it is a chat


class Output(Struct):
    """What a generation has gained since it was last asked."""

    text: str
    start: int  # of the new ones among its tokens
    is_first: bool


class Usage(NamedTuple):
    num_prompt_tokens: int
    num_cached_tokens: int
    num_output_tokens: int


class Owner(Protocol):
    def note_queued(self) -> None: ...

    def note_output(self, generation: "Generation") -> None:
        """Called for the first token after each `take`."""

    def note_end(self, generation: "Generation", is_running: bool) -> None:
        """`is_running` says that the engine does not know of the end."""


class Generation:
    """An engine's `Listener`. It holds all that is needed to go on after the engine is lost."""

    def __init__(
        self,
        owner: Owner,
        index: int,
        prompt: Prompt,
        request: Request,
        params: SamplingParams,
        detokenizer: Detokenizer,
    ) -> None:
        self.id = request.id
        self.index = index
        self.prompt = prompt
        self.token_ids: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []  # from the second token on
        self.num_cached_tokens: int | None = None
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None  # the stop string or stop token that was met
        self.failure: Failed | None = None

        self._owner = weakref.proxy(owner)  # so that a finished job is freed at once
        self._request = request
        self._params = params
        self._detokenizer = detokenizer
        self._stops = None
        if params.stop:
            self._stops = StopStrings(params.stop, params.include_stop_str_in_output)
        self._next_position = len(prompt.token_ids)
        self._pieces: list[str] = []
        self._num_taken = 0
        self._is_queued = self._was_taken = False

    @property
    def request(self) -> Request:
        if not self._is_queued:
            return self._request
        token_ids = self.prompt.token_ids + self.token_ids
        return structs.replace(self._request, token_ids=token_ids, was_queued=True)

    def receive(self, event: Event) -> None:
        if self.finish_reason:
            return
        if not self._is_queued and not isinstance(event, Failed):
            self._is_queued = True
            self._owner.note_queued()
        match event:
            case Token():
                self._add(event)
            case Started() if self.num_cached_tokens is None:
                self.num_cached_tokens = event.num_cached_tokens
            case PromptScored():
                num_repeated = len(self.prompt_logprobs) + 1 - event.position
                if num_repeated >= 0:
                    self.prompt_logprobs += event.logprobs[num_repeated:]
            case PromptRead():
                self.end(FinishReason.LENGTH, is_running=False)
            case Failed():
                self.failure = event
                self.end(FinishReason.ERROR, is_running=False)

    def usage(self) -> Usage:
        return Usage(len(self.prompt.token_ids), self.num_cached_tokens or 0, len(self.token_ids))

    def take(self) -> Output:
        output = Output("".join(self._pieces), self._num_taken, not self._was_taken)
        self._pieces.clear()
        self._num_taken = len(self.token_ids)
        self._was_taken = True
        return output

    def end(self, reason: FinishReason, is_running: bool = True) -> None:
        """End here, releasing any text that was held back."""
        if self.finish_reason:
            return
        if not isinstance(self.stop_reason, str):
            held = self._stops.flush() if self._stops else ""
            self._pieces.append(held + self._detokenizer.flush())
        self.finish_reason = reason
        self._owner.note_end(self, is_running)

    def _add(self, token: Token) -> None:
        if token.position != self._next_position:
            if token.position > self._next_position:
                self.failure = Failed(self.id, Fault.INTERNAL, "a token was lost")
                self.end(FinishReason.ERROR)
            return  # otherwise a repeat, from a request that started again
        self._next_position += 1
        self.token_ids.append(token.token_id)
        if token.logprobs:
            self.logprobs.append(token.logprobs)
        if not self._pieces:
            self._owner.note_output(self)

        reason = token.finish_reason
        if reason and token.token_id in self._request.sampling.end_token_ids:
            self._add_end_token(token.token_id)
        elif self._stops:
            may_stop = len(self.token_ids) > self._params.min_tokens
            text, self.stop_reason = self._stops.add(
                self._detokenizer.add(token.token_id), may_stop
            )
            self._pieces.append(text)
            if self.stop_reason:
                self.end(FinishReason.STOP, is_running=reason is None)
        else:
            self._pieces.append(self._detokenizer.add(token.token_id))
        if reason:
            self.end(reason, is_running=False)

    def _add_end_token(self, token_id: int) -> None:
        if token_id in self._params.stop_token_ids:
            self.stop_reason = token_id
        if self._params.include_stop_str_in_output:
            self._pieces.append(self._detokenizer.add(token_id))

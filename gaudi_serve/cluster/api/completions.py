"""`/v1/completions`."""

from gaudi_serve.cluster.api.fields import GenerationBody
from gaudi_serve.cluster.api.reply import ChoicesReply, Json, Service
from gaudi_serve.frontend.checked import Many, invalid
from gaudi_serve.frontend.frontend import Frontend
from gaudi_serve.frontend.generation import Generation, Output, Prompt
from gaudi_serve.frontend.params import NumLogprobs, Prompts, SamplingParams, TokenIds
from gaudi_serve.frontend.vocabulary import Detokenizer
from gaudi_serve.messages import Logprobs

MAX_CHOICES = 1024  # prompts times n


class CompletionBody(GenerationBody, Prompts):
    unsupported = GenerationBody.unsupported | {"prompt_embeds": (), "suffix": ("",)}

    prompt: str | TokenIds | Many[str | TokenIds]
    """Text or token ids, or a list of either."""

    echo: bool = False
    """Put the prompt before the output. With `logprobs`, score it too."""

    logprobs: NumLogprobs | None = None
    """Score each token, and report this many of the likeliest beside it."""

    add_special_tokens: bool = True


class CompletionReply(ChoicesReply):
    """The continuation of each prompt."""

    body_type = CompletionBody
    id_prefix = "cmpl-"
    object_name = chunk_name = "text_completion"
    default_max_tokens = 16

    def __init__(self, service: Service, body: CompletionBody, account: str) -> None:
        self._body = body
        self._vocabulary = service.frontend.vocabulary
        self._hidden = self._vocabulary.special_token_ids if body.skip_special_tokens else ()
        self._offsets: dict[int, _Offsets] = {}
        super().__init__(service, body, account)

    def _params(self) -> SamplingParams:
        body = self._body
        if body.max_tokens == 0 and not body.echo and body.prompt_logprobs is None:
            raise invalid("max_tokens", "it must be at least 1, unless `echo` is set")
        if body.echo and body.logprobs is not None:
            num_top = max(body.logprobs, body.prompt_logprobs or 0)
            return body.params(logprobs=body.logprobs, prompt_logprobs=num_top)
        return body.params(logprobs=body.logprobs)

    def _prompts(self, frontend: Frontend) -> list[Prompt]:
        body, prompts = self._body, self._body.each()
        if not 1 <= len(prompts) * body.n <= MAX_CHOICES:
            raise invalid("prompt", f"their number, times n, must be from 1 to {MAX_CHOICES}")
        return [frontend.text_prompt(one, self.params, body.add_special_tokens) for one in prompts]

    def _choice(self, generation: Generation, output: Output) -> Json | None:
        body, prompt = self._body, generation.prompt
        choice: Json = {"index": generation.index, "text": output.text, "logprobs": None}
        if output.is_first:
            if body.echo:
                choice["text"] = self._text_of(prompt) + output.text
            if body.return_token_ids:
                choice["prompt_token_ids"] = prompt.token_ids
            if body.prompt_logprobs is not None:
                scores = generation.prompt_logprobs
                choice["prompt_logprobs"] = self._logprobs.for_prompt(prompt.token_ids, scores)
        if body.logprobs is not None:
            choice["logprobs"] = self._scores(generation, output)
        elif not (output.text or output.is_first or generation.finish_reason or self._returns_ids):
            return None
        self._add_ending(choice, generation, output)
        return choice

    def _text_of(self, prompt: Prompt) -> str:
        if prompt.text is None:
            return self._vocabulary.decode(prompt.token_ids, self._hidden)
        return prompt.text

    def _scores(self, generation: Generation, output: Output) -> Json:
        token_ids = generation.token_ids[output.start :]
        scores: list[Logprobs | None] = [*generation.logprobs[output.start :]]
        if output.is_first:
            detokenizer = Detokenizer(self._vocabulary, self._hidden, self._body.echo)
            self._offsets[generation.index] = _Offsets(detokenizer)
        offsets = self._offsets[generation.index]
        starts = []
        if output.is_first and self._body.echo:
            starts = offsets.advance(generation.prompt.token_ids)
            offsets.length = len(self._text_of(generation.prompt))  # special tokens may differ
            scores = [None, *generation.prompt_logprobs, *scores]
        starts += offsets.advance(token_ids)
        if len(starts) > len(token_ids):
            token_ids = generation.prompt.token_ids + token_ids
        return self._logprobs.for_completion(token_ids, scores, starts)


class _Offsets:
    """Counts where each token starts in a choice's text."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self.length = 0

    def advance(self, token_ids: list[int]) -> list[int]:
        starts = []
        for token_id in token_ids:
            starts.append(self.length)
            self.length += len(self._detokenizer.add(token_id))
        return starts

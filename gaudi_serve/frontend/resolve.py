"""Checks a request against one model, and fills in that model's defaults."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from gaudi_serve.errors import InvalidRequestError, StartupError
from gaudi_serve.frontend.checked import invalid
from gaudi_serve.frontend.params import SamplingParams
from gaudi_serve.messages import Sampling

if TYPE_CHECKING:
    from gaudi_serve.models.checkpoint import Checkpoint

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
# Workers compute in float32. Below these, only the likeliest token has a chance anyway.
_MIN_TEMPERATURE = 1e-5
_MIN_TOP_P = 1e-8
_MAX_BIAS = 100.0


class ContextLengthError(InvalidRequestError):
    """The prompt and the output do not fit the model's context."""


class Resolver:
    def __init__(self, checkpoint: "Checkpoint") -> None:
        self._vocab_size = checkpoint.vocab_size
        self._max_model_len = checkpoint.max_model_len
        self._end_token_ids = checkpoint.end_token_ids
        config = checkpoint.generation_config.to_diff_dict()
        given = {name: config[name] for name in _NEUTRAL if config.get(name) is not None}
        try:
            self._defaults = SamplingParams.parse(
                _NEUTRAL | given | {"max_tokens": config.get("max_new_tokens")}
            )
        except InvalidRequestError as error:
            raise StartupError(f"the model's generation config: {error}") from None

    def check_token_ids(self, token_ids: Collection[int], field: str) -> None:
        for token_id in (min(token_ids), max(token_ids)) if token_ids else ():
            if not 0 <= token_id < self._vocab_size:
                reason = (
                    f"token ids must be from 0 to {self._vocab_size - 1}, the vocabulary's last"
                )
                raise invalid(field, reason)

    def sampling(self, params: SamplingParams) -> Sampling:
        """All that does not depend on the prompt."""
        self.check_token_ids(params.logit_bias, "logit_bias")
        self.check_token_ids(params.stop_token_ids, "stop_token_ids")
        ends = {*params.stop_token_ids, *(() if params.ignore_eos else self._end_token_ids)}
        if params.min_tokens and len(ends) >= self._vocab_size:
            raise invalid("stop_token_ids", "they leave no token with which to reach min_tokens")

        def value(name: str) -> Any:
            asked = getattr(params, name)
            return getattr(self._defaults, name) if asked is None else asked

        return Sampling(
            max_tokens=0,
            seed=0,
            temperature=value("temperature") if value("temperature") >= _MIN_TEMPERATURE else 0.0,
            top_k=value("top_k") if 0 < value("top_k") < self._vocab_size else 0,
            top_p=max(value("top_p"), _MIN_TOP_P),
            min_p=value("min_p"),
            presence_penalty=float(params.presence_penalty),
            frequency_penalty=float(params.frequency_penalty),
            repetition_penalty=value("repetition_penalty"),
            logit_bias={
                token_id: max(-_MAX_BIAS, min(bias, _MAX_BIAS))
                for token_id, bias in params.logit_bias.items()
            },
            min_tokens=params.min_tokens,
            end_token_ids=tuple(sorted(ends)),
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
        )

    def prompt(self, token_ids: list[int], params: SamplingParams, field: str) -> list[int]:
        """The tokens to run: truncated if that was asked for, and sure to fit."""
        self.check_token_ids(token_ids, field)
        limit = self._max_model_len
        num_output = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        if (num_kept := params.truncate_prompt_tokens) is not None:
            num_kept = min(len(token_ids), max(limit - num_output, 1) if num_kept < 0 else num_kept)
            start = len(token_ids) - num_kept if params.truncation_side == "left" else 0
            token_ids = token_ids[start : start + num_kept]
        if not token_ids:
            raise invalid(field, "the prompt is empty")
        if len(token_ids) + num_output > limit:
            raise ContextLengthError(
                f"{field}: this model's maximum context length is {limit} tokens, but the prompt "
                f"has {len(token_ids)} and the output needs {num_output}",
                field,
            )
        return token_ids

    def max_tokens(self, params: SamplingParams, prompt_length: int, default: int | None) -> int:
        if params.max_tokens is None:
            wanted = default or self._defaults.max_tokens or self._max_model_len
            return min(max(wanted, params.min_tokens), self._max_model_len - prompt_length)
        if params.min_tokens > params.max_tokens:
            raise invalid("min_tokens", f"it is more than max_tokens, {params.max_tokens}")
        return params.max_tokens

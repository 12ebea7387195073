"""The fields that every generating request has."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from gaudi_serve.errors import InvalidRequestError
from gaudi_serve.frontend.checked import Checked, Many, invalid
from gaudi_serve.frontend.params import SamplingFields, SamplingParams, StructuredOutputs


class StreamOptions(Checked):
    include_usage: bool = False
    """End with a chunk that has the usage and no choices."""

    continuous_usage_stats: bool = False
    """With `include_usage`, put the usage so far in every chunk."""


class JsonSchema(Checked):
    name: str = ""
    json_schema: dict[str, Any] = Field(default_factory=dict, alias="schema")


class ResponseFormat(Checked):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def as_structure(self) -> StructuredOutputs | None:
        if self.type != "json_schema":
            return StructuredOutputs(json_object=True) if self.type == "json_object" else None
        if self.json_schema is None:
            raise invalid("response_format", "its type asks for `json_schema`")
        return StructuredOutputs(json=self.json_schema.json_schema)


class ModelField(Checked):
    model: str | None = None
    """The served model or one of its adapters. Default: the served model."""


class GenerationBody(SamplingFields, ModelField):
    unsupported = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "ec_transfer_params": ({},),
        "guided_whitespace_pattern": (),
        "kv_transfer_params": ({},),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "mm_payload": (),
        "repetition_detection": (),
        "return_prompt_text": (False,),
        "return_token_offsets": (False,),
        "spaces_between_special_tokens": (True, False),  # vLLM adds none with a fast tokenizer
        "stream_interval": (1,),
        "structural_tag": (),
        "thinking_token_budget": (-1,),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
        "watermarking": (False,),
    }

    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None

    user: str = Field(default="", max_length=1024)
    """The queue is shared fairly between API keys, and then between the users of each."""

    request_id: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    """Follows the prefix in the reply's id. Default: a random one."""

    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    """In logprobs, spell a token as `token_id:N`."""

    # How vLLM spelt `structured_outputs` before its version 0.12.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = Field(default=None, min_length=1)
    guided_grammar: str | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError("they cannot be streamed", "prompt_logprobs")
        return self

    def params(self, **changes: Any) -> SamplingParams:
        """What the frontend takes. `changes` have been validated as other fields."""
        given = {name: getattr(self, name) for name in self.model_fields_set & _SAMPLING_FIELDS}
        structures = [one.sent_as(field) for field, one in self._structures().items() if one]
        if len(structures) > 1:
            raise invalid(structures[1].field, f"it cannot be combined with {structures[0].field}")
        given["structured_outputs"] = structures[0] if structures else None
        return _DEFAULTS.model_copy(update=given | changes)

    def _structures(self) -> dict[str, StructuredOutputs | None]:
        """Each field that can constrain the reply, and what it asks for."""
        asked = {"structured_outputs": self.structured_outputs}
        if self.response_format:
            asked["response_format"] = self.response_format.as_structure()
        for kind in "json", "regex", "choice", "grammar":
            if (value := getattr(self, f"guided_{kind}")) is not None:
                asked[f"guided_{kind}"] = StructuredOutputs.parse({kind: value})
        return asked


_SAMPLING_FIELDS = frozenset(SamplingFields.model_fields)
_DEFAULTS = SamplingParams()

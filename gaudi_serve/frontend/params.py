"""What a user may ask of one generation."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from gaudi_serve.frontend.checked import Checked, Items, Many
from gaudi_serve.kernels.sampling import MAX_TOP_LOGPROBS

TokenIds = Items[StrictInt]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
NumTokens = Annotated[int, Field(ge=0, lt=2**31)]
StopString = Annotated[str, Field(min_length=1, max_length=8192)]


class StructuredOutputs(Checked):
    """A constraint on the reply: exactly one of json, json_object, regex, choice and grammar."""

    model_config = ConfigDict(extra="forbid")
    unsupported = {"structural_tag": (), "disable_additional_properties": (False,)}

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    """A JSON schema, or its text."""

    json_object: bool = False
    regex: str | None = None
    choice: Many[str] | None = Field(default=None, min_length=1)

    grammar: str | None = None
    """A grammar in Lark or GBNF."""

    disable_any_whitespace: bool = False
    """Allow no space after JSON's commas and colons."""

    whitespace_pattern: str | None = None
    """A regular expression for the space between JSON's tokens."""

    _field: str = "structured_outputs"

    @property
    def field(self) -> str:
        """The field to name in an error."""
        return self._field

    def sent_as(self, field: str) -> Self:
        self._field = field
        return self

    @model_validator(mode="after")
    def _has_one_constraint(self) -> Self:
        others = self.json_schema, self.regex, self.choice, self.grammar
        if self.json_object + sum(one is not None for one in others) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


def _as_list(stop: Any) -> Any:
    return ([stop] if stop else []) if isinstance(stop, str) else stop


class SamplingFields(Checked):
    """The fields that are spelt alike in Python and over HTTP.

    Where the default is None, the checkpoint's generation config decides.
    """

    n: int = Field(default=1, ge=1, le=128)
    """How many choices to generate for each prompt."""

    max_tokens: NumTokens | None = None
    """The most tokens to generate."""

    min_tokens: NumTokens = 0
    """Neither an end token nor a stop string counts until there are this many."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    """0 is greedy."""

    top_k: int | None = Field(default=None, ge=-1)
    """0 and -1 keep every token."""

    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)

    logit_bias: dict[int, float] = Field(default_factory=dict)
    """What to add to the logit of each token id. Values are clamped to -100 and 100."""

    stop: Annotated[
        Items[StopString],
        Field(max_length=256),
        BeforeValidator(_as_list, json_schema_input_type=StopString | list[StopString]),
    ] = Field(default_factory=list)
    """The text ends before the first of these strings."""

    stop_token_ids: TokenIds = Field(default_factory=list, max_length=256)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    prompt_logprobs: NumLogprobs | None = None
    """Score each prompt token, and report this many of the likeliest beside it."""

    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    """Keep only this many prompt tokens; -1 keeps what fits beside `max_tokens`."""

    truncation_side: Literal["left", "right"] = "left"
    structured_outputs: StructuredOutputs | None = None

    cache_salt: str = Field(default="", max_length=1024)
    """Cached prefixes are shared only between requests with the same salt and API key."""

    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    """Lower goes first, among one tenant's requests."""


class Prompts(Checked):
    prompt: str | TokenIds | Items[str | TokenIds]

    def each(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        is_one = isinstance(prompt, str) or (prompt and isinstance(prompt[0], int))
        return [prompt] if is_one else prompt


class SamplingParams(SamplingFields):
    model_config = ConfigDict(extra="forbid", frozen=True)

    logprobs: NumLogprobs | None = None
    """Score each generated token, and report this many of the likeliest beside it."""

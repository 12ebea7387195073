"""A chat's messages and tools, as OpenAI's API spells them."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from gaudi_serve.errors import InvalidRequestError
from gaudi_serve.frontend.checked import Checked, Items, Many

FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class TextPart(Checked):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Content = str | Many[TextPart]


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class FunctionCall(Checked):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Checked):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Checked):
    unsupported = {"audio": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    reasoning: str | None = Field(
        default=None, validation_alias=AliasChoices("reasoning", "reasoning_content")
    )


class Function(Checked):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})

    strict: bool = Field(default=False, exclude=True)
    """Keep the arguments to their schema even when the model chose to call."""


class Tool(Checked):
    type: Literal["function"] = "function"
    function: Function


class NamedFunction(Checked):
    name: FunctionName


class NamedTool(Checked):
    type: Literal["function"] = "function"
    function: NamedFunction


class Conversation(Checked):
    messages: Many[Message] = Field(min_length=1)
    tools: Items[Tool] = Field(default_factory=list, max_length=1024)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True

    documents: Many[dict[str, Any]] | None = None
    """Passages for a template that cites documents."""

    add_generation_prompt: bool = True

    continue_final_message: bool = False
    """Go on with the last message, in place of starting a new one."""

    add_special_tokens: bool = False
    """Let the tokenizer add its start token, which most templates write themselves."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further variables for the chat template, such as `enable_thinking`."""

    reasoning_effort: str | None = None
    """Given to the chat template. "none" also turns `enable_thinking` off."""

    @model_validator(mode="after")
    def _has_the_chosen_tool(self) -> Self:
        if self.must_call and not self.callable_functions:
            raise InvalidRequestError("`tools` holds no such function", "tool_choice")
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_functions(self) -> list[Function]:
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, NamedTool):
            return [one for one in functions if one.name == self.tool_choice.function.name][:1]
        return [] if self.tool_choice == "none" else functions

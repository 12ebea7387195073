"""The body of `/v1/responses`, and the conversation that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from gaudi_serve.cluster.api.fields import GenerationBody, JsonSchema, ResponseFormat
from gaudi_serve.frontend.checked import Checked, Items, Many, invalid
from gaudi_serve.frontend.conversation import (
    Content,
    Conversation,
    Function,
    NamedFunction,
    text_of,
)
from gaudi_serve.frontend.params import NumLogprobs, StructuredOutputs

Json = dict[str, Any]


class MessageItem(Checked):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Checked):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Checked):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningText(Checked):
    text: str


class ReasoningItem(Checked):
    type: Literal["reasoning"]
    content: Many[ReasoningText] = Field(default_factory=list)


def _item_type(item: Any) -> str | None:
    return str(item.get("type") or "message")[:64] if isinstance(item, dict) else None


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(_item_type),
]


class _OfFunction(Checked):
    type: Literal["function"]


class FunctionTool(Function, _OfFunction):
    pass


class ChosenFunction(NamedFunction, _OfFunction):
    pass


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Checked):
    unsupported = {"verbosity": ("medium",)}

    format: TextFormat = Field(default_factory=TextFormat)


class ReasoningOptions(Checked):
    effort: str | None = None


class ResponsesBody(GenerationBody):
    unsupported = GenerationBody.unsupported | {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "previous_response_id": (),
        "prompt": (),
        "prompt_logprobs": (),
        "return_token_ids": (False,),
        "truncation": ("disabled",),
    }

    input: str | Many[Item]
    instructions: str | None = None
    n: Literal[1] = 1
    max_output_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    tools: Items[FunctionTool] = Field(default_factory=list, max_length=1024)
    tool_choice: Literal["auto", "none", "required"] | ChosenFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include_reasoning: bool = True
    chat_template_kwargs: Json = Field(default_factory=dict)
    metadata: dict[str, str] = Field(default_factory=dict, max_length=16)
    top_logprobs: NumLogprobs = 0

    include: Many[str] = Field(default_factory=list)
    """Holds "message.output_text.logprobs" to ask for logprobs."""

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def conversation(self) -> Conversation:
        choice: Any = self.tool_choice
        if not (messages := self._messages()):
            raise invalid("input", "it is empty")
        return Conversation.parse(
            {
                "messages": messages,
                "tools": [{"function": vars(tool)} for tool in self.tools],
                "tool_choice": choice if isinstance(choice, str) else {"function": vars(choice)},
                "parallel_tool_calls": self.parallel_tool_calls,
                "reasoning_effort": self.reasoning.effort,
                "chat_template_kwargs": self.chat_template_kwargs,
            }
        )

    def _structures(self) -> dict[str, StructuredOutputs | None]:
        wanted = ResponseFormat(type=self.text.format.type, json_schema=self.text.format)
        return super()._structures() | {"text.format": wanted.as_structure()}

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            if isinstance(item, CallOutputItem):
                result = {"tool_call_id": item.call_id, "content": text_of(item.output)}
                messages.append({"role": "tool"} | result)
            elif isinstance(item, MessageItem) and item.role != "assistant":
                messages.append({"role": item.role, "content": text_of(item.content)})
            else:
                _add_to_turn(messages, item)
        return messages


def _add_to_turn(messages: list[Json], item: MessageItem | CallItem | ReasoningItem) -> None:
    """The assistant's reasoning, text and calls are items of their own, but one message."""
    is_open = bool(messages) and messages[-1]["role"] == "assistant"
    if not is_open or (not isinstance(item, CallItem) and "content" in messages[-1]):
        messages.append({"role": "assistant", "tool_calls": []})
    turn = messages[-1]
    if isinstance(item, CallItem):
        function = {"name": item.name, "arguments": item.arguments}
        turn["tool_calls"].append({"id": item.call_id, "function": function})
    elif isinstance(item, ReasoningItem):
        turn["reasoning"] = "\n".join(part.text for part in item.content)
    else:
        turn["content"] = text_of(item.content)

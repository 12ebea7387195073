"""How each family of models writes tool calls and reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from gaudi_serve.frontend.conversation import Function

THINK, END_THINK = "<think>", "</think>"
MISTRAL_CALLS, MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[ARGS]"


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as: opening, a call, (separator, a call)..., closing.

    A call is its head, with NAME replaced, then its arguments, then its tail.
    """

    markers: tuple[str, ...]  # the first announces calls; each may be a token of its own
    opening: str
    separator: str
    closing: str
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    may_omit_marker: bool = False  # when the reply starts with a call


HERMES = ToolFormat(
    markers=("<tool_call>", "</tool_call>"),
    opening="<tool_call>\n",
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
)
LLAMA = ToolFormat(
    markers=("<|python_tag|>",),
    opening="",
    separator="; ",
    closing="",
    head='{"name": "NAME", "parameters": ',
    may_omit_marker=True,
)
MISTRAL = ToolFormat(
    markers=(MISTRAL_CALLS,), opening=f"{MISTRAL_CALLS}[", separator=", ", closing="]"
)
MISTRAL_NAME_FIRST = ToolFormat(
    markers=(MISTRAL_CALLS, "[CALL_ID]", MISTRAL_ARGUMENTS),
    opening=MISTRAL_CALLS,
    separator=MISTRAL_CALLS,
    closing="",
    head=f"NAME{MISTRAL_ARGUMENTS}",
    tail="",
)
GRANITE = ToolFormat(
    markers=("<|tool_call|>",), opening="<|tool_call|>[", separator=", ", closing="]"
)


def tool_format_of(template: str) -> ToolFormat:
    """A template shows its model's format, since it has to write earlier calls."""
    if MISTRAL_CALLS in template:
        return MISTRAL_NAME_FIRST if MISTRAL_ARGUMENTS in template else MISTRAL
    if "tools" not in template or HERMES.markers[0] in template:
        return HERMES  # which is also what a model with no format is asked to write
    if GRANITE.markers[0] in template:
        return GRANITE
    return LLAMA if "ipython" in template else HERMES


class Thinking(Enum):
    """Whether a reply starts with reasoning."""

    NO = auto()
    POSSIBLE = auto()
    BEGUN = auto()  # the prompt ends inside it


@dataclass(frozen=True)
class ReplyFormat:
    """What a chat's reply may hold besides content."""

    starts_message: bool = False  # or goes on with the last one
    thinking: Thinking = Thinking.NO
    tool_format: ToolFormat = HERMES
    functions: Sequence[Function] = ()  # those that may be called
    must_call: bool = False
    is_named: bool = False  # the reply is just the arguments of the only function
    is_parallel: bool = True

    @property
    def constrains_calls(self) -> bool:
        return self.must_call or any(function.strict for function in self.functions)

    @property
    def markers(self) -> tuple[str, ...]:
        """The tokens that the parser must see, even where special tokens are skipped."""
        thinking = () if self.thinking is Thinking.NO else (THINK, END_THINK)
        return thinking + (self.tool_format.markers if self.functions else ())

"""Renders a conversation with the model's chat template."""

import hashlib
import json
from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from gaudi_serve.errors import StartupError
from gaudi_serve.frontend.checked import invalid
from gaudi_serve.frontend.conversation import Conversation, Message, NamedTool, ToolCall, text_of
from gaudi_serve.frontend.formats import (
    END_THINK,
    MISTRAL_CALLS,
    THINK,
    ReplyFormat,
    Thinking,
    ToolFormat,
    tool_format_of,
)

Json = dict[str, Any]

_RESERVED_VARIABLES = {
    *("messages", "tools", "documents", "add_generation_prompt", "continue_final_message"),
    *("chat_template", "conversations", "return_assistant_tokens_mask"),
}
_TOOL_INSTRUCTIONS = """You can call these functions:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


class ChatTemplate:
    def __init__(self, tokenizer: Any, override: str | None) -> None:
        source = tokenizer.chat_template if override is None else _read_override(override)
        self.sources: dict[str, str] = source if isinstance(source, dict) else {"default": source}
        self._special_tokens = tokenizer.special_tokens_map

    def render(self, conversation: Conversation) -> tuple[str, ReplyFormat]:
        source = self.sources.get("default")
        if conversation.tools:
            source = self.sources.get("tool_use", source)
        if not source:
            raise invalid("messages", "the model has no chat template; set --chat-template")
        if conversation.documents and "documents" not in source:
            raise invalid("documents", "the model's chat template does not use documents")

        messages = [_as_json(message, source) for message in conversation.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in conversation.tools]
        if "tool_calls" not in source or "tools" not in source:
            _write_out_calls(messages, tool_format_of(source))
        if "tools" not in source:
            messages = _write_out_results(messages)
        if tools and "tools" not in source:
            listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            messages[0]["content"] = (
                f"{_TOOL_INSTRUCTIONS.format(listing)}\n\n{messages[0]['content']}"
            )
        text = self._run(source, messages, tools, conversation)
        return text, _reply_format(conversation, source, text)

    def _run(self, source: str, messages: list[Json], tools: list[Any], chat: Conversation) -> str:
        if reserved := _RESERVED_VARIABLES & chat.chat_template_kwargs.keys():
            raise invalid("chat_template_kwargs", f"{min(reserved)!r} cannot be set here")
        variables = dict(self._special_tokens)
        if effort := chat.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        try:
            rendered = _render(
                conversations=[messages],
                tools=tools or None,
                documents=chat.documents,
                chat_template=source,
                continue_final_message=chat.continue_final_message,
                add_generation_prompt=chat.add_generation_prompt
                and not chat.continue_final_message,
                **variables | chat.chat_template_kwargs,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise invalid("messages", f"the chat template refused them: {error!s:.300}") from None
        return rendered[0]


def _render(**arguments: Any) -> list[str]:
    # Imported late, since transformers loads torch, and a device must be prepared before that.
    from transformers.utils.chat_template_utils import render_jinja_template

    rendered: Any = render_jinja_template(**arguments)[0]
    return rendered


def _read_override(setting: str) -> str:
    try:
        source = setting if "{" in setting else Path(setting).expanduser().read_text("utf-8-sig")
        _render(conversations=[], chat_template=source)  # which compiles it
    except (OSError, UnicodeError, TemplateSyntaxError) as error:
        raise StartupError(f"setting 'chat_template': {error}") from None
    return source


def _reply_format(conversation: Conversation, source: str, prompt: str) -> ReplyFormat:
    end = prompt[-64:].rstrip()
    if end.endswith(THINK):
        thinking = Thinking.BEGUN
    elif END_THINK not in source or end.endswith(END_THINK) or conversation.continue_final_message:
        thinking = Thinking.NO
    else:
        thinking = Thinking.POSSIBLE
    return ReplyFormat(
        starts_message=not conversation.continue_final_message,
        thinking=thinking,
        tool_format=tool_format_of(source),
        functions=conversation.callable_functions,
        must_call=conversation.must_call,
        is_named=isinstance(conversation.tool_choice, NamedTool),
        is_parallel=conversation.parallel_tool_calls,
    )


def _as_json(message: Message, source: str) -> Json:
    """A message as templates expect it: content is text, and a field without a value is absent."""
    is_system = message.role == "developer" and "developer" not in source
    result: Json = {
        "role": "system" if is_system else message.role,
        "content": text_of(message.content),
    }
    if message.name:
        result["name"] = message.name
    if message.reasoning:
        result["reasoning"] = result["reasoning_content"] = message.reasoning
    if message.tool_call_id is not None:
        result["tool_call_id"] = _call_id(message.tool_call_id, source)
    if message.tool_calls:
        result["tool_calls"] = [_call_as_json(call, source) for call in message.tool_calls]
    return result


def _call_as_json(call: ToolCall, source: str) -> Json:
    arguments = call.function.arguments
    try:
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        reason = f"the arguments of a call to {call.function.name!r:.80} are not JSON"
        raise invalid("messages", reason) from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _call_id(call.id, source), "type": "function", "function": function}


def _call_id(given: str, source: str) -> str:
    """Mistral's templates insist on nine letters or digits."""
    fits = MISTRAL_CALLS not in source or (len(given) == 9 and given.isalnum())
    return given if fits else hashlib.sha256(given.encode()).hexdigest()[:9]


def _write_out_calls(messages: list[Json], form: ToolFormat) -> None:
    """Put earlier calls into the text, for a template that would drop them."""
    for message in messages:
        if calls := message.pop("tool_calls", None):
            texts = (
                form.head.replace("NAME", call["function"]["name"])
                + json.dumps(call["function"]["arguments"], ensure_ascii=False)
                + form.tail
                for call in calls
            )
            message["content"] += form.opening + form.separator.join(texts) + form.closing


def _write_out_results(messages: list[Json]) -> list[Json]:
    """Give each run of results to the user, for a template that knows no tools."""
    written: list[Json] = []
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{one['content']}\n</tool_response>" for one in run)
            written.append({"role": "user", "content": "\n".join(results)})
        else:
            written += run
    return written

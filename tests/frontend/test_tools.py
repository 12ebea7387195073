"""Each family's tool calls and reasoning: templates, parsing and grammars."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from gaudi_serve.errors import InvalidRequestError, StartupError
from gaudi_serve.frontend import formats
from gaudi_serve.frontend.constraints import write_grammar
from gaudi_serve.frontend.conversation import Conversation, Function
from gaudi_serve.frontend.formats import ReplyFormat, Thinking
from gaudi_serve.frontend.params import StructuredOutputs
from gaudi_serve.frontend.reply_parser import Kind, ReplyParser, joined, tool_calls_of
from gaudi_serve.frontend.template import ChatTemplate
from gaudi_serve.frontend.vocabulary import Vocabulary
from gaudi_serve.grammar import Grammars, TokenizerSpec
from tests.support.checkpoints import CHAT_TEMPLATE, END_TOKEN_ID, build_tokenizer

SCHEMA = {"type": "object", "properties": {"s": {"type": "string"}}}
FUNCTIONS = [Function(name=name, parameters=SCHEMA) for name in ("f", "g")]
TRICKY = r'{"s": "} ] \" \\"}'
CALLS = [("f", TRICKY), ("g", "{}")]
F, G = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in CALLS)
WRITTEN = {
    formats.HERMES: f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>",
    formats.LLAMA: f"{F}; {G}".replace("arguments", "parameters"),
    formats.MISTRAL: f"[TOOL_CALLS][{F}, {G}]",
    formats.MISTRAL_NAME_FIRST: f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[ARGS]{{}}",
    formats.GRANITE: f"<|tool_call|>[{F}, {G}]",
}


def parse(pieces, form=formats.HERMES, **fields):
    parser = ReplyParser(ReplyFormat(tool_format=form, functions=FUNCTIONS, **fields))
    parts = [part for piece in pieces[:-1] for part in parser.feed(piece, is_last=False)]
    parts += parser.feed(pieces[-1], is_last=True)
    calls = [tuple(call["function"].values()) for call in tool_calls_of(parts)]
    return joined(parts, Kind.REASONING), joined(parts, Kind.CONTENT), calls


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        *[(form, text, "", CALLS) for form, text in WRITTEN.items()],
        (formats.HERMES, f"Hm. <tool_call>{G}</tool_call> Done", "Hm. Done", CALLS[1:]),
        (formats.HERMES, f'<tool_call>{{"arguments": {TRICKY}, "name": "f"}}', "", CALLS[:1]),
        (formats.HERMES, '<tool_call>{"name": "g"}</tool_call>', "", CALLS[1:]),
        (formats.LLAMA, f"<|python_tag|>{G}", "", CALLS[1:]),
        (formats.MISTRAL, f"[TOOL_CALLS] [{G}]", "", CALLS[1:]),
        (formats.MISTRAL_NAME_FIRST, "[TOOL_CALLS]g[CALL_ID]a1B2c3D4e[ARGS]{}", "", CALLS[1:]),
        (formats.HERMES, "Write <tool_call> to call. <tool", None, []),
        (formats.HERMES, '<tool_call>\n{"name": "unknown", "arguments": {}}</tool_call>', None, []),
        (formats.LLAMA, ' {"name": "Ann", "age": 3}', None, []),
    ],
)
def test_calls_are_found_and_other_text_is_kept(form, text, content, calls):
    wanted = "", text if content is None else content, calls
    assert parse([text], form) == parse(list(text), form) == wanted


def test_only_one_call_is_reported_unless_they_may_be_parallel():
    assert parse([WRITTEN[formats.HERMES]], is_parallel=False) == ("", "", CALLS[:1])


def test_reasoning_may_have_begun_in_the_prompt_or_be_cut_short():
    assert parse(["Hm</think>\n\nHi"], thinking=Thinking.BEGUN) == ("Hm", "Hi", [])
    assert parse(["<think>\nHm</thi"], thinking=Thinking.POSSIBLE) == ("Hm</thi", "", [])
    assert parse([" Hi <think>"], thinking=Thinking.POSSIBLE) == ("", " Hi <think>", [])


FRAGMENTS = [F, G, F[:20], *WRITTEN.values(), "<think>", "</think>", "x" * 250, *'{}[]",;\n f\\']
FRAGMENTS += [marker for form in WRITTEN for marker in form.markers]


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join),
    size=st.integers(1, 9),
    form=st.sampled_from(list(WRITTEN)),
    thinking=st.sampled_from(Thinking),
    must_call=st.booleans(),
)
def test_the_way_a_reply_is_cut_up_changes_nothing(text, size, form, thinking, must_call):
    pieces = [text[start : start + size] for start in range(0, len(text) + 1, size)]
    fields = {"thinking": thinking, "must_call": must_call}
    assert parse(pieces, form, **fields) == parse([text], form, **fields)


@pytest.fixture(scope="module", params=["markers are tokens", "markers are text"])
def allows(request):
    tokenizer = Tokenizer.from_str(build_tokenizer().backend_tokenizer.to_str())
    if request.param == "markers are tokens":
        tokenizer.add_tokens(["<think>", "</think>", *formats.HERMES.markers])
        tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]", "<|tool_call|>"])
    spec = TokenizerSpec(tokenizer.to_str(), tokenizer.get_vocab_size(), [END_TOKEN_ID])

    def allows(text, reply, structure=None):
        grammar = write_grammar(structure, reply, Vocabulary(tokenizer).added_token_ids)
        matcher = Grammars(spec).compile(grammar)
        assert not matcher.get_error()
        return matcher.consume_tokens(tokenizer.encode(text).ids) and matcher.is_accepting()

    return allows


@pytest.mark.parametrize("form", WRITTEN)
def test_a_grammar_allows_each_formats_own_calls_and_no_wrong_ones(allows, form):
    good, bad = WRITTEN[form], WRITTEN[form].replace(TRICKY, '{"s": 1}')
    forced = ReplyFormat(tool_format=form, functions=FUNCTIONS, must_call=True)
    assert [allows(text, forced) for text in (good, bad, "Hi")] == [True, False, False]
    assert not allows(good, replace(forced, is_parallel=False))

    strict = [function.model_copy(update={"strict": True}) for function in FUNCTIONS]
    free = ReplyFormat(tool_format=form, functions=strict)
    assert [allows(text, free) for text in (good, bad, "Hi")] == [True, False, True]
    assert form.may_omit_marker or allows(f"Sure. {good}", free)

    yes = StructuredOutputs(choice=["yes"])
    assert [allows(text, free, yes) for text in (good, "yes", "no")] == [True, True, False]


def test_a_grammar_leaves_room_for_reasoning(allows):
    yes, thought = StructuredOutputs(choice=["yes"]), "Hm,\nno</think>\n\n"
    possible, begun = ReplyFormat(thinking=Thinking.POSSIBLE), ReplyFormat(thinking=Thinking.BEGUN)
    assert allows("yes", possible, yes)
    assert allows(f"<think>{thought}yes", possible, yes)
    assert allows(f"{thought}yes", begun, yes)
    assert not allows(f"{thought}no", begun, yes)


def render(source, messages, override=None, **fields):
    tokenizer = SimpleNamespace(chat_template=source, special_tokens_map={"bos_token": "<s>"})
    conversation = Conversation.parse({"messages": messages} | fields)
    return ChatTemplate(tokenizer, override).render(conversation)


USER = {"role": "user", "content": "Q"}
HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": one} for one in "AB"]},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": {"name": "g"}}]},
    {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "R"}]},
]
TOOLS = [{"function": {"name": "g"}}]


@pytest.mark.parametrize(
    ("hint", "form"),
    [
        ("<tool_call>", formats.HERMES),
        ("ipython", formats.LLAMA),
        ("[TOOL_CALLS]", formats.MISTRAL),
        ("[TOOL_CALLS] [ARGS]", formats.MISTRAL_NAME_FIRST),
        ("<|tool_call|>", formats.GRANITE),
    ],
)
def test_a_template_that_knows_tools_gets_them_and_decides_the_format(hint, form):
    source = (
        "{{ bos_token }} {{ tools[0].function.name }} {{ messages[0].role }} "
        "{{ messages[1].tool_calls[0].function.arguments is mapping }} "
        "{{ messages[1].tool_calls[0].id == messages[2].tool_call_id }} "
        "{{ messages[2].tool_call_id | length }}"
    )
    text, reply = render(f"{source}{{# {hint} #}}", HISTORY, tools=TOOLS)
    assert text == f"<s> g system True True {9 if 'TOOL_CALLS' in hint else 1}"
    assert reply.tool_format is form


def test_a_template_that_knows_no_tools_still_shows_them():
    text, _ = render(CHAT_TEMPLATE, HISTORY, tools=TOOLS)
    assert text.startswith("<|im_start|>system\nYou can call")
    assert '{"name": "g", "parameters"' in text
    assert f"A\nB<|im_end|>\n<|im_start|>assistant\n<tool_call>\n{G}\n</tool_call>" in text
    assert "user\n<tool_response>\nR\n</tool_response>" in text


def test_template_variables_decide_whether_the_reply_reasons():
    source = "Q<think>{% if enable_thinking is false %}</think>{% endif %}\n\n"
    assert render(source, [USER])[1].thinking is Thinking.BEGUN
    for fields in (
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ):
        assert render(source, [USER], **fields)[1].thinking is Thinking.NO


def test_the_last_message_can_be_continued():
    messages = [USER, {"role": "assistant", "content": "It is"}]
    assert render(CHAT_TEMPLATE, messages, continue_final_message=True)[0].endswith("\nIt is")


@pytest.mark.parametrize(
    ("source", "reason"),
    [("{{ raise_exception('no users') }}", "no users"), ("{{ 1 / 0 }}", "zero"), (None, "--chat")],
)
def test_a_template_that_raises_or_is_missing_is_a_bad_request(source, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        render(source, [USER])


def test_the_template_setting_is_text_or_a_file_and_is_checked_at_start(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_bytes(b"\xef\xbb\xbf<\r\n{{ messages[0].content }}>")
    for override in str(path), "<\n{{ messages[0].content }}>":
        assert render(None, [USER], override)[0] == "<\nQ>"
    for override in str(tmp_path / "absent"), "{% if %}":
        with pytest.raises(StartupError, match="chat_template"):
            render(None, [USER], override)

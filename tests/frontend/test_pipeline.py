import subprocess
import sys

import pytest

from gaudi_serve import Pipeline, SamplingParams
from gaudi_serve.errors import InvalidRequestError, StartupError
from gaudi_serve.local_engine import LocalEngine
from tests.support.api import TINY_ENGINE
from tests.support.checkpoints import (
    build_tokenizer,
    edit_json,
    load_adapted_reference,
    load_reference,
    reference_greedy,
    save_adapter,
    save_checkpoint,
)

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
TOKENIZER = build_tokenizer()
(Z,) = TOKENIZER.encode("Z")


class Recorder:
    def __init__(self, answer=lambda: None):
        self.calls, self._answer = [], answer

    def put(self, text):
        self.calls.append(text)
        return self._answer()

    def end(self):
        self.calls.append(None)


def test_each_prompt_gets_transformers_tokens_in_order(pipeline, folder):
    reference, prompts = load_reference(folder), ["Hello world", [70, 71], "Once " * 30]
    results = pipeline.generate(prompts, GREEDY)
    for prompt, result in zip(prompts, results, strict=True):
        token_ids = TOKENIZER.encode(prompt) if isinstance(prompt, str) else prompt
        assert result.token_ids == reference_greedy(reference, token_ids, 8)
        assert result.text == TOKENIZER.decode(result.token_ids, skip_special_tokens=True)
    assert pipeline.generate([70, 71], GREEDY)[0].token_ids == results[1].token_ids
    assert pipeline.generate([]) == []


def test_each_prompt_can_have_its_own_params(pipeline):
    scored = SamplingParams(n=2, max_tokens=3, logprobs=1, prompt_logprobs=0, ignore_eos=True)
    chosen = SamplingParams(structured_outputs={"choice": ["yes"]})
    first, second = pipeline.generate([[70, 71, 72], "Hi"], [scored, chosen])
    assert [len(choice.logprobs) for choice in first.choices] == [3, 3]
    assert len(first.prompt_logprobs) == 2
    assert (second.text, second.finish_reason) == ("yes", "stop")


def test_chat_takes_messages_and_tools(pipeline):
    tool = {"type": "function", "function": {"name": "now"}}
    messages = [{"role": "user", "content": "Time?"}]
    (result,) = pipeline.chat(messages, tools=[tool], tool_choice=tool)
    assert [call["function"] for call in result.tool_calls] == [{"name": "now", "arguments": "{}"}]


def test_a_chats_tenth_turn_computes_only_its_new_tokens(pipeline):
    chat, known = pipeline.start_chat("Be brief."), []
    for turn in range(10):
        # Sampled tokens are not the ones that the tokenizer would choose for their text.
        params = SamplingParams(structured_outputs={"regex": "[the ]{40}"}, seed=turn)
        (result,) = pipeline.generate(f"Question {turn}", params)
        assert result.num_cached_tokens >= len(known) - TINY_ENGINE["block_size"]
        known = result.prompt_token_ids + result.token_ids
    whole = TOKENIZER.apply_chat_template(
        chat.messages[:-1], add_generation_prompt=True, tokenize=False
    )
    assert (len(chat.messages), TOKENIZER.decode(result.prompt_token_ids)) == (21, whole)
    pipeline.finish_chat()
    assert pipeline.generate("Hi", GREEDY)[0].prompt_token_ids == TOKENIZER.encode("Hi")


def test_chats_side_by_side_equal_chats_alone(pipeline):
    together = [pipeline.start_chat(system) for system in ("One", "Two")]
    for question in "Hello", "Why?":
        pipeline.generate([question] * 2, GREEDY, chats=together)
    for system, chat in zip(("One", "Two"), together, strict=True):
        alone = pipeline.start_chat(system)
        for question in "Hello", "Why?":
            pipeline.generate(question, GREEDY)
        assert alone.messages == chat.messages
    with pytest.raises(InvalidRequestError, match="one prompt"):
        pipeline.generate(["a", "b"], GREEDY)


def test_a_streamer_gets_all_the_text_and_one_end(pipeline):
    recorder, pieces = Recorder(), []
    params = SamplingParams(max_tokens=4, logit_bias={Z: 100}, stop="ZZx")
    results = pipeline.generate(["a", "b"], params, streamer=[recorder, pieces.append])
    assert recorder.calls == ["Z", "ZZZ", None]
    assert "".join(pieces) == results[1].text == "ZZZZ"


def test_a_streamer_that_returns_true_stops_and_gets_the_held_text(pipeline):
    recorder = Recorder(lambda: True)
    params = SamplingParams(max_tokens=99, logit_bias={Z: 100}, stop="ZZx")
    (result,) = pipeline.generate("a", params, streamer=recorder)
    assert recorder.calls == ["Z", "ZZ", None]
    assert (result.text, result.finish_reason) == ("ZZZ", "abort")


def test_a_streamer_is_ended_on_any_error_and_the_pipeline_goes_on(pipeline, monkeypatch):
    (wanted,) = pipeline.generate("a", GREEDY)
    params = SamplingParams(max_tokens=99, logit_bias={Z: 100}, stop="ZZx")
    refused, raising = Recorder(), Recorder(lambda: 1 / 0)
    with pytest.raises(InvalidRequestError, match="empty"):
        pipeline.generate("", params, streamer=refused)
    with pytest.raises(ZeroDivisionError):
        pipeline.generate("a", params, streamer=raising)

    def interrupt(_):
        raise KeyboardInterrupt

    interrupted = Recorder(lambda: monkeypatch.setattr(LocalEngine, "step", interrupt))
    with pytest.raises(KeyboardInterrupt):
        pipeline.generate("a", params, streamer=interrupted)
    monkeypatch.undo()
    assert (refused.calls, raising.calls) == ([None], ["Z", None])
    assert interrupted.calls == ["Z", "ZZ", None]
    assert pipeline.generate("a", GREEDY)[0].token_ids == wanted.token_ids


@pytest.mark.parametrize(
    ("prompts", "options", "reason"),
    [
        (["ok", [10**6]], {}, "vocabulary"),
        ("a\ud800", {}, "surrogate|unicode"),
        ([5] * 1024, {}, "1024 tokens"),
        ("a", {"adapter": "absent"}, "absent"),
        (["a", "b"], {"streamer": print}, "1 for 2 prompts"),
        (["a", "b"], {"params": [GREEDY]}, "1 for 2 prompts"),
    ],
    ids=["id", "surrogate", "long", "adapter", "streamer", "params"],
)
def test_bad_input_is_named(pipeline, prompts, options, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        pipeline.generate(prompts, **options)


def test_misspelt_names_are_errors(folder):
    with pytest.raises(ValueError, match="max_token"):
        SamplingParams(max_token=3)
    with pytest.raises(StartupError, match="devise"):
        Pipeline(folder, devise="cpu")


def test_defaults_come_from_the_checkpoint_and_adapters_are_chosen_by_name(tmp_path):
    folder = save_checkpoint(tmp_path / "model")
    adapter = save_adapter(tmp_path / "adapter", folder)
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1, max_new_tokens=6)
    with Pipeline(folder, lora_modules={"poet": str(adapter)}, **TINY_ENGINE) as pipeline:
        params = SamplingParams(ignore_eos=True)
        results = pipeline.generate([[70, 71]] * 2, params, adapter=[None, "poet"])
    references = load_reference(folder), load_adapted_reference(folder, adapter)
    assert [one.token_ids for one in results] == [
        reference_greedy(reference, [70, 71], 6) for reference in references
    ]


def test_importing_loads_neither_torch_nor_ray():
    code = "import sys, gaudi_serve.pipeline, gaudi_serve.cluster.api.batch; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "ray"} & set(modules)

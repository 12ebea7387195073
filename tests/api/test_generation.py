"""Completions and chat on a real engine, against transformers."""

import pytest
import torch

from tests.support.api import MODEL, choice_of, error_of, events_of, real_api
from tests.support.checkpoints import (
    END_TOKEN_ID,
    VOCAB_SIZE,
    load_adapted_reference,
    reference_greedy,
    reference_logits,
)

PROMPT = list(range(40, 90))  # three blocks and a bit
IDS = {"return_token_ids": True, "ignore_eos": True}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, for completions
def test_the_sdk_reads_both_endpoints_streamed_or_not(api, reference):
    tokenizer = api.checkpoint.tokenizer
    messages = [{"role": "user", "content": "Hello"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    wanted = tokenizer.decode(reference_greedy(reference, prompt, 12), skip_special_tokens=True)
    options = {"model": MODEL, "temperature": 0, "extra_body": {"ignore_eos": True}}

    text = api.client.completions.create(prompt=prompt, max_tokens=12, **options)
    chat = api.client.chat.completions.create(
        messages=messages, max_completion_tokens=12, **options
    )
    with api.client.chat.completions.stream(
        messages=messages, max_tokens=12, stream_options={"include_usage": True}, **options
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]

    assert text.choices[0].text == chat.choices[0].message.content == wanted
    assert "".join(c.choices[0].delta.content or "" for c in chunks[:-1]) == wanted
    assert (text.object, chat.object) == ("text_completion", "chat.completion")
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    assert [c.choices[0].finish_reason for c in chunks[:-1] if c.choices[0].finish_reason] == [
        "length"
    ]
    assert (chunks[-1].choices, [c.usage for c in chunks[:-1] if c.usage]) == ([], [])
    for usage in text.usage, chat.usage, chunks[-1].usage:
        assert (usage.prompt_tokens, usage.total_tokens) == (len(prompt), len(prompt) + 12)


def test_each_prompt_has_n_choices_under_its_own_indexes(api):
    prompts = ["Hello", [70, 71, 72], "Once upon a time"]
    body = api.complete(prompts, n=2, max_tokens=3, **IDS).json()
    alone = [choice_of(api.complete(one, max_tokens=3, **IDS)) for one in prompts]
    assert [choice["index"] for choice in body["choices"]] == list(range(6))
    assert [c["token_ids"] for c in body["choices"]] == [
        one["token_ids"] for one in alone for _ in range(2)
    ]
    assert body["usage"]["prompt_tokens"] == sum(len(one["prompt_token_ids"]) for one in alone)
    assert body["usage"]["completion_tokens"] == 18


def test_a_seed_repeats_its_choices_and_they_differ(api):
    def sample(seed):
        body = api.complete(n=3, seed=seed, temperature=2, max_tokens=12, **IDS).json()
        return [tuple(choice["token_ids"]) for choice in body["choices"]]

    assert sample(5) == sample(5)
    assert len({*sample(5), *sample(5 + 2**32), *sample(None), *sample(None)}) == 12


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-30}, {"top_p": 0}, {"top_p": 1e-300}, {"top_k": 1}, {"min_p": 1}]
)
def test_vanishing_randomness_is_greedy(api, reference, fields):
    choice = choice_of(api.complete(PROMPT, max_tokens=6, **IDS, **{"temperature": 1} | fields))
    assert choice["token_ids"] == reference_greedy(reference, PROMPT, 6)


def test_logprobs_match_transformers_on_a_prefix_hit_too(api, reference):
    fields = {"logprobs": 3, "max_tokens": 5, "return_tokens_as_token_ids": True, **IDS}
    fields |= {"cache_salt": "logprobs", "temperature": 0.7, "top_k": 2, "presence_penalty": 1}
    for echo, num_cached in (True, 0), (False, 48), (True, None):
        response = api.complete(PROMPT, echo=echo, **fields)
        cached = response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert num_cached in (cached, None)
        choice = choice_of(response)
        token_ids, scores = PROMPT + choice["token_ids"], choice["logprobs"]
        wanted = reference_logits(reference, token_ids).log_softmax(-1)
        start = 0 if echo else len(PROMPT)
        assert scores["tokens"] == [f"token_id:{one}" for one in token_ids[start:]]
        assert (scores["token_logprobs"][0] is None) == echo
        for position in range(max(start, 1), len(token_ids)):
            row, token_id = wanted[position - 1], token_ids[position]
            top = {f"token_id:{i}": row[i].item() for i in [*row.topk(3)[1].tolist(), token_id]}
            assert scores["top_logprobs"][position - start] == pytest.approx(top, abs=1e-4)
            logprob = scores["token_logprobs"][position - start]
            assert logprob == scores["top_logprobs"][position - start][f"token_id:{token_id}"]


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_a_prompt_without_generating(api, stream):
    text = "Hello world, the fox"
    response = api.complete(text, echo=True, logprobs=0, max_tokens=0, stream=stream)
    (choice,) = events_of(response)[0]["choices"] if stream else [choice_of(response)]
    scores = choice["logprobs"]
    assert choice["text"] == "".join(scores["tokens"]) == text
    assert choice["finish_reason"] == "length"
    assert all(map(text.startswith, scores["tokens"], scores["text_offset"]))


def test_a_prompt_of_the_full_length_can_be_scored(api):
    choice = choice_of(api.complete([50] * 2048, max_tokens=0, prompt_logprobs=1))
    assert len(choice["prompt_logprobs"]) == 2048
    assert next(iter(choice["prompt_logprobs"][1])) == "50"


def test_chat_logprobs_carry_the_true_bytes_of_half_a_character(api):
    (first_byte, _) = api.encode("é")
    response = api.chat(max_tokens=2, logprobs=True, top_logprobs=2, logit_bias={first_byte: 100})
    entries = choice_of(response)["logprobs"]["content"]
    assert [(one["token"], one["bytes"]) for one in entries] == [("bytes:\\xc3", [0xC3])] * 2
    assert [len(one["top_logprobs"]) for one in entries] == [2, 2]


def test_repetition_penalty_matches_transformers_on_a_prefix_hit_too(api, reference):
    wanted = reference.generate(
        torch.tensor([PROMPT]),
        max_new_tokens=24,
        do_sample=False,
        repetition_penalty=1.7,
        eos_token_id=[VOCAB_SIZE],
        pad_token_id=0,
    )[0, len(PROMPT) :].tolist()
    assert wanted != reference_greedy(reference, PROMPT, 24)
    for num_cached in 0, 48:
        response = api.complete(
            PROMPT, max_tokens=24, repetition_penalty=1.7, cache_salt="r", **IDS
        )
        assert response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == num_cached
        assert choice_of(response)["token_ids"] == wanted


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.4), (-2, 0.5)])
def test_penalties_and_bias_follow_the_specification(api, reference, presence, frequency):
    wanted = []
    for _ in range(24):
        logits = reference_logits(reference, PROMPT + wanted)[-1].clone()
        counts = torch.bincount(torch.tensor(wanted, dtype=torch.long), minlength=VOCAB_SIZE)
        logits[77] += 4
        wanted.append(int((logits - counts * frequency - (counts > 0) * presence).argmax()))
    assert wanted != reference_greedy(reference, PROMPT, 24)
    fields = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": {77: 4}}
    for _ in range(2):
        assert (
            choice_of(api.complete(PROMPT, max_tokens=24, **fields, **IDS))["token_ids"] == wanted
        )


def test_min_tokens_outranks_end_tokens_and_stop_strings(api):
    (z,) = api.encode("Z")

    def run(**fields):
        response = api.complete(max_tokens=9, **fields)
        choice = choice_of(response)
        return choice["text"], choice["stop_reason"], response.json()["usage"]["completion_tokens"]

    bias = {END_TOKEN_ID: 100, z: 50}
    assert run(logit_bias=bias) == ("", None, 1)
    assert run(logit_bias=bias, min_tokens=3) == ("ZZZ", None, 4)
    assert run(logit_bias={z: 100}, stop="Z", min_tokens=3) == ("ZZZ", "Z", 4)
    assert run(logit_bias={z: 100}, stop_token_ids=[z]) == ("", z, 1)
    assert run(logit_bias={z: 100}, stop_token_ids=[z], include_stop_str_in_output=True)[0] == "Z"


def test_truncation_keeps_the_chosen_side(api):
    def kept(prompt, **fields):
        return choice_of(api.complete(prompt, max_tokens=1, **IDS, **fields))["prompt_token_ids"]

    assert kept(PROMPT, truncate_prompt_tokens=3) == PROMPT[-3:]
    assert kept(PROMPT, truncate_prompt_tokens=3, truncation_side="right") == PROMPT[:3]
    assert len(kept(PROMPT * 50, truncate_prompt_tokens=-1)) == 2047


def test_every_chunk_can_carry_usage(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = events_of(api.complete(max_tokens=5, stream=True, stream_options=options, **IDS))
    total = 0
    for event in events:
        total += sum(len(choice["token_ids"]) for choice in event["choices"])
        assert event["usage"]["completion_tokens"] == total
    assert total == 5


def test_a_chat_returns_the_same_token_ids_streamed_or_not(api):
    whole, events = api.chat(max_tokens=5, **IDS), api.chat(max_tokens=5, stream=True, **IDS)
    streamed = [i for event in events_of(events) for i in event["choices"][0]["token_ids"]]
    assert streamed == choice_of(whole)["token_ids"]
    assert events_of(events)[0]["prompt_token_ids"] == whole.json()["prompt_token_ids"]


def test_tokenize_agrees_with_usage_and_detokenize_undoes_it(api):
    text = "Two  spaces,\ta tab,\nnaïve 東京 🦩<|im_end|>"
    body = api.post("/tokenize", {"prompt": text}).json()
    assert api.post("/detokenize", {"tokens": body["tokens"]}).json() == {"prompt": text}
    assert api.complete(text, max_tokens=1).json()["usage"]["prompt_tokens"] == body["count"]
    messages = [{"role": "user", "content": text}]
    count = api.post("/tokenize", {"messages": messages}).json()["count"]
    assert api.chat(messages, max_tokens=1).json()["usage"]["prompt_tokens"] == count


def test_reports_come_from_the_engine(api):
    api.complete([60] * 123, max_tokens=7, ignore_eos=True)
    assert "123,7" in api.http.get("/trace").text
    assert f'vllm:generation_tokens_total{{model_name="{MODEL}"}}' in api.http.get("/metrics").text
    assert api.http.get("/status").json()["workers"]


def test_an_adapter_is_listed_and_chosen_by_name(folder, adapter, reference):
    with real_api(folder, lora_modules={"org/poet": str(adapter)}) as api:
        assert [model.id for model in api.client.models.list()] == [MODEL, "org/poet"]
        assert api.client.models.retrieve("org/poet").parent == MODEL
        assert "absent" in error_of(api.http.get("/v1/models/absent"), 404)["message"]
        for name, model in (
            (MODEL, reference),
            ("org/poet", load_adapted_reference(folder, adapter)),
        ):
            response = api.complete(PROMPT, model=name, max_tokens=8, **IDS)
            assert response.json()["model"] == name
            assert choice_of(response)["token_ids"] == reference_greedy(model, PROMPT, 8)

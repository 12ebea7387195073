"""What goes into a plan."""

import pytest

from gaudi_serve.messages import PromptRead, StepResult
from gaudi_serve.scheduler import ProtocolError
from tests.support.toy_cluster import ToyCluster
from tests.support.toy_worker import expected_output

PREFIX = [1] * 24


def test_a_long_prompt_is_read_in_chunks_that_share_steps_with_decodes():
    cluster = ToyCluster()
    cluster.submit("short", [2], 20)
    cluster.step()
    cluster.submit("long", range(40))
    cluster.run()
    mixed = [plan for plan in cluster.plans if plan.chunks and plan.decodes]
    assert [plan.chunks[0].num_tokens for plan in mixed] == [15, 15, 10]


def test_merged_prompts_look_their_bucket_up_as_one_row():
    cluster = ToyCluster(static_shapes=True, max_num_batched_tokens=128)
    for number in range(3):
        cluster.submit(str(number), [number] * 20)
    cluster.step()
    assert len(cluster.plans[0].chunks) == 3
    assert cluster.plans[0].prefill_bucket == (64, 0)


def test_two_plans_are_in_flight_and_none_decodes_past_the_last_token():
    cluster = ToyCluster()
    cluster.submit("a", [1, 2], 5)
    cluster.send_plans()
    assert [plan.number for plan in cluster.plans] == [0, 1]
    assert cluster.scheduler.plan("w0") is None
    cluster.run()
    assert len(cluster.plans) == 5


def test_a_result_out_of_turn_is_refused():
    cluster = ToyCluster()
    cluster.submit("a", [1, 2])
    cluster.send_plans()
    with pytest.raises(ProtocolError, match="plan 1"):
        cluster.scheduler.commit("w0", StepResult(1, []))


@pytest.mark.parametrize("budget", [8, 64])
def test_requests_that_arrive_together_compute_their_common_prefix_once(budget):
    cluster = ToyCluster(max_num_batched_tokens=budget)
    requests = [cluster.submit(str(number), [*PREFIX, number]) for number in range(4)]
    cluster.run()
    assert cluster.num_prefilled() == len(PREFIX) + 4
    for request in requests:
        assert cluster.output(request.id) == expected_output(request, cluster.spec)


def test_an_abort_leaves_the_common_prefix_to_those_that_waited_for_it():
    cluster = ToyCluster(max_num_batched_tokens=8)
    cluster.submit("first", [*PREFIX, 2])
    second = cluster.submit("second", [*PREFIX, 3])
    cluster.send_plans()
    cluster.scheduler.abort("first")
    cluster.run()
    assert cluster.num_cached("second") == 16
    assert cluster.output("second") == expected_output(second, cluster.spec)


def test_the_next_turn_of_a_chat_finds_the_last_answer_cached():
    cluster = ToyCluster()
    cluster.submit("one", [1, 2, 3], 10)
    cluster.run()
    cluster.submit("two", [1, 2, 3, *cluster.output("one"), 4])
    cluster.run()
    assert cluster.num_cached("two") == 12


@pytest.mark.parametrize(
    ("fields", "num_cached"),
    [
        ({}, 20),  # the last token is computed again, and so is its block
        ({"user": "another"}, 20),
        ({"cache_salt": b"another"}, 0),
        ({"sampling": {"adapter": 0}}, 0),
        ({"sampling": {"prompt_logprobs": 1}}, 0),
    ],
)
def test_who_may_share_a_prefix(fields, num_cached):
    cluster = ToyCluster()
    cluster.submit("first", PREFIX)
    cluster.run()
    cluster.submit("second", PREFIX, **fields)
    cluster.run()
    assert cluster.num_cached("second") == num_cached


def test_a_prompt_of_the_full_length_can_be_read_without_generating():
    cluster = ToyCluster(num_blocks=16)
    cluster.submit("a", [1] * 64, 0)
    cluster.run()
    assert cluster.events["a"][-1] == PromptRead("a")


def test_a_request_that_crosses_into_long_context_is_computed_anew():
    cluster = ToyCluster(long_context_start=12)
    request = cluster.submit("a", range(9), 10)
    cluster.run()
    assert [len(a.token_ids) for plan in cluster.plans for a in plan.admissions] == [9, 13]
    assert cluster.num_prefilled() == 9 + 13
    assert cluster.output("a") == expected_output(request, cluster.spec)


def test_preemption_falls_on_the_newest_request_and_changes_no_output():
    cluster = ToyCluster(num_blocks=16)
    requests = [cluster.submit(name, [ord(name)] * 4, 50) for name in "ab"]
    cluster.run()
    admitted = [a.token_ids[0] for plan in cluster.plans for a in plan.admissions]
    assert bytes(admitted) == b"abb"
    for request in requests:
        assert cluster.output(request.id) == expected_output(request, cluster.spec)


def test_rows_past_the_top_decode_bucket_take_turns():
    cluster = ToyCluster(num_blocks=24, static_shapes=True)
    for number in range(4):
        cluster.submit(str(number), [1] * 40 + [number], 12)
    cluster.step(8)
    before = [len(cluster.output(str(number))) for number in range(4)]
    cluster.step(4)
    assert max(len(plan.decodes) for plan in cluster.plans) == 2
    assert [len(cluster.output(str(number))) - before[number] for number in range(4)] == [2] * 4


def test_a_few_rows_sit_out_in_turn_to_fill_a_smaller_bucket():
    cluster = ToyCluster(
        num_blocks=400, max_num_seqs=128, max_num_batched_tokens=512, static_shapes=True
    )
    for number in range(100):
        cluster.submit(str(number), [number % 50], 4)
    cluster.step(3)
    first, second = [plan for plan in cluster.plans if plan.decodes][:2]
    assert len(first.decodes) == first.decode_bucket.num_rows == 96
    assert len({*first.decodes, *second.decodes}) == 100


@pytest.mark.parametrize(
    ("has_neighbour", "sizes"), [(False, [2048, 950]), (True, [2048, 896, 54])]
)
def test_a_chunk_is_cut_to_fill_a_bucket_unless_its_request_is_alone(has_neighbour, sizes):
    cluster = ToyCluster(
        block_size=128, max_model_len=8192, max_num_batched_tokens=2048, static_shapes=True
    )
    if has_neighbour:
        cluster.submit("neighbour", [2], 20)
        cluster.step()
    cluster.plans.clear()
    cluster.submit("a", [1] * 2998, 1)
    cluster.run()
    assert [chunk.num_tokens for plan in cluster.plans for chunk in plan.chunks] == sizes

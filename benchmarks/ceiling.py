"""The most tokens per second that a machine's roofline allows on a workload.

A step takes the longer of its weight read and its arithmetic, plus its KV read. Prompts cost only
arithmetic, and a shared prefix is computed and read once. Weights and KV take two bytes a value.
"""

from dataclasses import dataclass

from transformers import AutoConfig

from gaudi_serve.bench.workloads import Workload


@dataclass(frozen=True)
class ModelCosts:
    num_layer_weights: int
    num_head_weights: int
    kv_bytes_per_token: int
    flops_per_pair: int  # of a query and a key, over all layers

    @classmethod
    def of_llama(cls, model: str) -> "ModelCosts":
        config = AutoConfig.from_pretrained(model)
        layers, hidden = config.num_hidden_layers, config.hidden_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        return cls(
            num_layer_weights=layers
            * hidden
            * (2 * queries + 2 * keys + 3 * config.intermediate_size),
            num_head_weights=config.vocab_size * hidden,
            kv_bytes_per_token=layers * 2 * keys * 2,
            flops_per_pair=layers * 4 * queries,
        )


def ceiling(workload: Workload, model: ModelCosts, bytes_per_s: float, flops_per_s: float) -> float:
    def prefill_flops(start: int, length: int) -> float:
        return length * (2 * model.num_layer_weights + (start + length / 2) * model.flops_per_pair)

    shared, requests = workload.num_shared_tokens, workload.requests
    prompt_flops = prefill_flops(0, shared) + sum(prefill_flops(shared, p) for p, _ in requests)

    num_outputs = sum(output for _, output in requests)
    own_context = sum(output * (prompt + output / 2) for prompt, output in requests) / num_outputs
    rows, num_weights = workload.num_clients, model.num_layer_weights + model.num_head_weights
    step_flops = rows * (2 * num_weights + (shared + own_context) * model.flops_per_pair)
    step_s = max(2 * num_weights / bytes_per_s, step_flops / flops_per_s)
    step_s += (shared + rows * own_context) * model.kv_bytes_per_token / bytes_per_s
    return num_outputs / (prompt_flops / flops_per_s + num_outputs / rows * step_s)

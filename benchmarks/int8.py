"""INT8's speed over bfloat16's on `single`. They take turns, since a machine's bandwidth wanders.

python -m benchmarks.int8
"""

from statistics import median

from benchmarks.offline import tokens_per_second
from gaudi_serve import Pipeline
from gaudi_serve.bench.workloads import WORKLOADS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    single = WORKLOADS["single"]
    with (
        Pipeline(MODEL, max_num_seqs=1, quantization="int8") as narrow,
        Pipeline(MODEL, max_num_seqs=1) as wide,
    ):
        ratios = [
            tokens_per_second(narrow, single) / tokens_per_second(wide, single) for _ in range(7)
        ]
    print(f"median {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()

"""Times each feature of the API on running servers, side by side.

    python -m benchmarks.features gaudi-serve=http://127.0.0.1:8000 vLLM=http://127.0.0.1:8001

The first server is compared with the best of the others. Figures are output tokens a second, except
that `score` counts prompt tokens. With --save and --load, servers can be run one at a time.
vLLM needs `--enable-auto-tool-choice --tool-call-parser hermes` for `tool`.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from gaudi_serve.bench.client import Target, find_model
from gaudi_serve.bench.load import run_workload
from gaudi_serve.bench.workloads import Lengths, Workload

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "mood": {"enum": ["calm", "angry", "glad"]},
    },
    "required": ["name", "age", "mood"],
    "additionalProperties": False,
}
# Too long to finish, so that every server generates the same number of tokens.
PEOPLE = {
    "type": "object",
    "properties": {"people": {"type": "array", "items": PERSON, "minItems": 20}},
    "required": ["people"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "greet", "parameters": PEOPLE}}
ENDS = {"ignore_eos": False}

# Each feature's fields, and whether it is a chat.
FEATURES = {
    "none": ({}, False),
    "chat": ({}, True),
    "n": ({"n": 4}, False),
    "stop": ({"stop": [f"\n\nSection {number}:" for number in range(4)]}, False),
    "logprobs": ({"logprobs": True, "top_logprobs": 5}, True),
    "score": ({"echo": True, "logprobs": 1, "max_tokens": 1}, False),
    "penalties": (
        {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
        False,
    ),
    "logit_bias": ({"logit_bias": {str(token_id): -2 for token_id in range(300, 600)}}, False),
    "min_tokens": ({"min_tokens": 48} | ENDS, False),
    "json_schema": (
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": PEOPLE}}}
        | ENDS,
        True,
    ),
    "regex": ({"structured_outputs": {"regex": "([a-z]{2,9} ){200}"}} | ENDS, False),
    "tool": ({"tools": [TOOL], "tool_choice": TOOL} | ENDS, True),
}


def measure(server: Target, feature: str, num_clients: int, num_runs: int) -> float:
    """The best run's speed, or 0 if the server refused a request."""
    fields, is_chat = FEATURES[feature]
    target = replace(server, chat=is_chat, stream=feature != "score", extra_body=fields)
    run_workload(target, Workload("warm-up", 2, [Lengths(32, 48)] * 2))
    num_clients = max(1, num_clients // fields.get("n", 1))
    workload = Workload(feature, num_clients, [Lengths(128, 48)] * num_clients)
    reports = [run_workload(target, workload) for _ in range(num_runs)]
    if failures := [cause for report in reports for cause in report.failures]:
        print(f"{server.url} failed {feature}: {failures[0]}")
        return 0
    return max(
        report.prompt_tokens / report.seconds if feature == "score" else report.tokens_per_second
        for report in reports
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--save", type=Path, help="write the figures as JSON")
    parser.add_argument("--load", type=Path, help="compare with figures that were saved")
    options = parser.parse_args()

    figures = {}
    for name, url in (server.split("=", 1) for server in options.servers):
        target = Target(url, find_model(Target(url, "")))
        figures[name] = {
            feature: measure(target, feature, options.clients, options.runs)
            for feature in options.only
        }
    if options.load:
        figures |= json.loads(options.load.read_text())
    if options.save:
        options.save.write_text(json.dumps(figures))

    print(f"| Feature | {' | '.join(figures)} | Ratio |\n|---|{'--:|' * (len(figures) + 1)}")
    for feature in options.only:
        speeds = [of_server.get(feature, 0) for of_server in figures.values()]
        best_other = max(speeds[1:], default=0)
        ratio = f"{speeds[0] / best_other:.2f}" if best_other else ""
        print(f"| {feature} | {' | '.join(f'{speed:.0f}' for speed in speeds)} | {ratio} |")


if __name__ == "__main__":
    main()

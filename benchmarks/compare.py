"""Measures this machine's roofline, runs servers on the same workloads, and draws the chart.

    python -m benchmarks.compare --chart docs/speed.png \\
        'gaudi-serve=gaudi-serve serve HuggingFaceTB/SmolLM2-135M-Instruct --port {port}' \\
        'vLLM=vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --port {port}'

The first server is compared with the best of the others. They run one at a time, so that an idle
one takes nothing from the next, and each keeps its best run of each workload.
"""

import argparse
import json
import platform
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean

from benchmarks import chart, roofline
from benchmarks.book import Book
from benchmarks.ceiling import ModelCosts, ceiling
from benchmarks.servers import Server, serve
from gaudi_serve.bench.client import Target, find_model
from gaudi_serve.bench.load import run_workload
from gaudi_serve.bench.report import Report
from gaudi_serve.bench.workloads import WORKLOADS, Lengths, Workload
from gaudi_serve.kernels.host import usable_cores

WARM_UP = Workload("warm-up", 8, [Lengths(70, 8)] * 8)
# Shapes that the five workloads leave out, each with its changes to the request.
OTHER_SHAPES = [
    (Workload("odd", 7, [Lengths(333, 47), Lengths(91, 77)] * 7), {}),
    (Workload("crowd", 96, [Lengths(45, 37)] * 96), {}),
    (Workload("context-4000", 1, [Lengths(3950, 50)]), {}),
    (Workload("greedy", 11, [Lengths(100, 90)] * 11), {"extra_body": {"temperature": 0}}),
    (Workload("chat", 11, [Lengths(100, 90)] * 11), {"chat": True}),
    (Workload("unstreamed", 11, [Lengths(100, 90)] * 11), {"stream": False}),
]
SHAPES = {
    w.name: (w, changes) for w, changes in [*((w, {}) for w in WORKLOADS.values()), *OTHER_SHAPES]
}


@dataclass
class Figures:
    seconds_to_ready: float
    best: dict[str, Report] = field(default_factory=dict)
    resident_mib: dict[str, int] = field(default_factory=dict)  # just after each workload


def measure(
    server: Server, model: str | None, workloads: list[str], num_runs: int, book: Book | None
) -> Figures:
    target = Target(server.url, "")
    target = replace(target, model=model or find_model(target))
    figures = Figures(server.seconds_to_ready)
    run_workload(target, WARM_UP)
    for name in workloads * num_runs:
        workload, changes = SHAPES[name]
        workload = replace(workload, write=book.passage) if book else workload
        report = run_workload(replace(target, **changes), workload)
        print(f"  {name}: {report.tokens_per_second:.1f} tokens/s", *report.failures, flush=True)
        figures.resident_mib.setdefault(name, server.resident_bytes() // 2**20)
        if not report.failures:
            runs = [report, figures.best.get(name, report)]
            figures.best[name] = max(runs, key=lambda run: run.tokens_per_second)
    return figures


def print_table(speeds: dict[str, dict[str, float]], rooflines: dict[str, float]) -> None:
    servers = list(next(iter(speeds.values())))
    print("| Workload |", " | ".join(servers), "| Over the best peer | Roofline | Reached |")
    print("|---" * (len(servers) + 4) + "|")
    ratios = []
    for name, by_server in speeds.items():
        ours, *peers = by_server.values()
        ratios.append(ours / max(peers) if any(peers) else float("nan"))
        cells = [f"{speed:,.1f}" if speed else "failed" for speed in by_server.values()]
        cells += [f"{ratios[-1]:.2f}", f"{rooflines[name]:,.0f}", f"{ours / rooflines[name]:.0%}"]
        print(f"| {name} |", " | ".join(cells), "|")
    if all(ratios):
        print(f"\nGeometric mean over the best peer: {geometric_mean(ratios):.2f}")


def cpu_name() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{usable_cores()} cores of {named[1] if named else platform.machine()}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("servers", nargs="+", metavar="NAME=COMMAND")
    parser.add_argument("--weights", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--model", help="the name in requests; default: each server's first")
    parser.add_argument("--book", type=Path, help="a text to cut the prompts from")
    parser.add_argument("--workloads", nargs="+", choices=SHAPES, default=list(WORKLOADS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()

    book = arguments.book and Book(arguments.book, arguments.weights)
    machine = roofline.measure()
    print(cpu_name(), machine, flush=True)
    figures = {}
    for name, _, command in (server.partition("=") for server in arguments.servers):
        with serve(command) as server:
            print(f"{name}: ready after {server.seconds_to_ready:.1f} s", flush=True)
            figures[name] = measure(
                server, arguments.model, arguments.workloads, arguments.runs, book
            )
        first_token_ms = {w: round(r.first_token_ms["p50"]) for w, r in figures[name].best.items()}
        print(f"  first token, ms: {first_token_ms}\n  resident MiB: {figures[name].resident_mib}")

    costs = ModelCosts.of_llama(arguments.weights)
    rooflines = {
        name: ceiling(SHAPES[name][0], costs, machine.bytes_per_s, machine.flops_per_s)
        for name in arguments.workloads
    }
    speeds = {
        workload: {
            name: one.best[workload].tokens_per_second if workload in one.best else 0
            for name, one in figures.items()
        }
        for workload in arguments.workloads
    }
    print_table(speeds, rooflines)
    if arguments.json:
        arguments.json.write_text(json.dumps({name: asdict(one) for name, one in figures.items()}))
    if arguments.chart:
        title = f"Output tokens per second: {arguments.weights}, {cpu_name()} (dots: roofline)"
        chart.draw(speeds, rooflines, title, arguments.chart)


if __name__ == "__main__":
    main()

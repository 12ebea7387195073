"""`gaudi-serve bench`: put a load on any OpenAI server."""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gaudi_serve.bench.workloads import WORKLOADS, Lengths, Workload
from gaudi_serve.errors import StartupError

if TYPE_CHECKING:
    from gaudi_serve.bench.report import Report

_DEFAULT_TOKENS = 128
_DEFAULT_CLIENTS = 16


def _count(text: str) -> Any:
    return typer.Option(min=1, max=10_000_000, help=text)


def bench(
    url: Annotated[str, typer.Argument(help="The server.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(help="Default: the server's first.")] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(help=f"{', '.join(WORKLOADS)}; repeat for more. Default: all of them."),
    ] = None,
    prompt_tokens: Annotated[int | None, _count("Send prompts of this length instead.")] = None,
    output_tokens: Annotated[int | None, _count("Ask for replies of this length instead.")] = None,
    trace: Annotated[
        Path | None, typer.Option(help="Send the lengths of this CSV's requests instead.")
    ] = None,
    requests: Annotated[int | None, _count("How many requests to send.")] = None,
    clients: Annotated[int | None, _count("Requests at a time, in a closed loop.")] = None,
    rate: Annotated[
        float | None, typer.Option(min=0.001, help="Poisson arrivals a second, with no clients.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Use /v1/chat/completions.")] = False,
    stream: Annotated[bool, typer.Option(help="Ask for streamed replies.")] = True,
    extra_body: Annotated[str, typer.Option(help="JSON fields to set in each request.")] = "{}",
    api_key: Annotated[str | None, typer.Option(envvar="GAUDI_SERVE_API_KEY")] = None,
    timeout_s: Annotated[float, typer.Option(min=0.001, help="The longest silence.")] = 600,
    seed: Annotated[int | None, typer.Option(help="Repeat prompts. Default: new ones.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure an OpenAI server's throughput and latency. Exits with 1 if any request fails."""
    from gaudi_serve.bench.client import Target, find_model
    from gaudi_serve.bench.load import run_workload

    has_lengths = bool(prompt_tokens or output_tokens)
    if bool(workload) + has_lengths + bool(trace) > 1:
        raise StartupError("give only one of --workload, --trace and the two --*-tokens lengths")
    if clients and rate:
        raise StartupError("give either --clients or --rate, not both")
    if trace:
        workloads = [_from_trace(trace)]
    elif has_lengths:
        lengths = Lengths(prompt_tokens or _DEFAULT_TOKENS, output_tokens or _DEFAULT_TOKENS)
        count = 4 * (clients or _DEFAULT_CLIENTS)
        workloads = [Workload("custom", _DEFAULT_CLIENTS, [lengths] * count)]
    else:
        workloads = [_named(name) for name in workload or WORKLOADS]

    target = Target(url, model or "", api_key, chat, stream, _fields(extra_body), timeout_s)
    target = replace(target, model=model or find_model(target))
    reports = [run_workload(target, w.resized(requests, clients, rate), seed) for w in workloads]
    _show(reports, as_json)
    if any(report.failures for report in reports):
        raise typer.Exit(1)


def _named(name: str) -> Workload:
    if name not in WORKLOADS:
        raise StartupError(f"there is no workload {name!r}: choose from {', '.join(WORKLOADS)}")
    return WORKLOADS[name]


def _from_trace(path: Path) -> Workload:
    from gaudi_serve.scheduler.trace import read_trace

    rows = read_trace(path)
    usable = [Lengths(*row) for row in rows if all(row)]
    if not usable:
        raise StartupError(f"trace {path}: no row has both a prompt and a reply")
    if len(usable) < len(rows):
        print(f"Skipped {len(rows) - len(usable)} rows with no prompt or reply.", file=sys.stderr)
    return Workload(path.name, _DEFAULT_CLIENTS, usable)


def _fields(text: str) -> dict[str, Any]:
    import msgspec

    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise StartupError(f"--extra-body must be a JSON object: {error}") from None


def _show(reports: list["Report"], as_json: bool) -> None:
    from rich import print as print_table

    from gaudi_serve.bench.report import as_table

    if as_json:
        print(json.dumps([asdict(report) for report in reports]))
    else:
        print_table(as_table(reports))
    for report in reports:
        for cause, count in report.failures.items():
            print(f"{report.workload}: {count} failed: {cause}", file=sys.stderr)

"""`gaudi-serve buckets`, and through it the padding of each strategy."""

import json
from math import log
from random import Random

import pytest
from typer.testing import CliRunner

from gaudi_serve.cli import app
from gaudi_serve.errors import StartupError


def run(*arguments):
    return CliRunner().invoke(app, ["buckets", *map(str, arguments)], catch_exceptions=False)


def figures(*arguments):
    return json.loads(run("--json", *arguments).stdout)


def write_trace(path, rows):
    lines = ["TIMESTAMP,ContextTokens,GeneratedTokens", *(f"t,{p},{g}" for p, g in rows)]
    path.write_text("\n".join(lines), "utf-8-sig")
    return path


def random_trace(path, seed, prompt, output):
    random = Random(seed)

    def length(median):
        return 1 + int(random.lognormvariate(log(median), 0.7))

    return write_trace(path, [(length(prompt), length(output)) for _ in range(800)])


def test_figures_of_a_trace_that_can_be_worked_out_by_hand(tmp_path):
    (tmp_path / "buckets").write_text("(1, 128, 0)\n(2, 1, 3)")
    trace = write_trace(tmp_path / "trace.csv", [(100, 5), (8000, 193), (0, 1)])
    assert figures("--trace", trace, "--bucket-file", tmp_path / "buckets") == {
        "graphs": 4,
        "forwards": 1 + 4,
        "misses": 0,
        "token_padding": pytest.approx((128 + 4 * 2) / (100 + 4) - 1),
        "block_padding": 2,
        "attention_padding": pytest.approx(128 * 128 / 5050 - 1),
        "requests": 1,
        "skipped": 2,
    }


@pytest.mark.parametrize("clients", [24, 100])
@pytest.mark.parametrize("medians", [(900, 100), (3000, 20)], ids=["chat", "long prompts"])
def test_default_and_fitted_buckets_pad_little(tmp_path, clients, medians):
    past, future = (random_trace(tmp_path / str(seed), seed, *medians) for seed in (1, 2))
    fitting = ("--strategy", "fitted", "--max-graphs", 65, "--output", tmp_path / "fit")
    run("--trace", past, "--clients", clients, *fitting)
    exponential, default, fitted = (
        figures("--trace", future, "--clients", clients, *source)
        for source in (("--strategy", "exponential"), (), ("--bucket-file", tmp_path / "fit"))
    )
    for ours, baseline, graphs, tokens, blocks, attention in (
        (default, exponential, 130, 0.08, 0.2, 1.1),
        (fitted, default, 65, 0.05, 0.1, 1.25),
    ):
        assert ours["misses"] == 0
        assert ours["graphs"] <= graphs
        assert ours["token_padding"] <= tokens
        assert ours["block_padding"] <= blocks
        assert ours["forwards"] <= 1.1 * baseline["forwards"]
        assert 1 + ours["attention_padding"] <= attention * (1 + exponential["attention_padding"])


def test_fitted_buckets_serve_traffic_unlike_their_trace(tmp_path):
    short = write_trace(tmp_path / "short.csv", [(10, 1)] * 3)
    long = write_trace(tmp_path / "long.csv", [(8000, 30), (50, 100)] * 20)
    run("--trace", short, "--strategy", "fitted", "--output", tmp_path / "fit")
    result = figures("--trace", long, "--bucket-file", tmp_path / "fit")
    assert result["misses"] == 0
    assert result["token_padding"] < 0.25


def test_it_lists_buckets_and_charts_a_replay(tmp_path):
    assert "130 graphs: " in run().stdout
    report = run("--trace", write_trace(tmp_path / "t.csv", [(100, 5)])).stdout
    assert "5 forward passes, 0 misses" in report
    assert "█" in report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--strategy", "fitted"], "need --trace"),
        (["--trace", "absent.csv"], "cannot read the trace absent.csv"),
        (["--bucket-file", "absent"], "cannot read the bucket file absent"),
        (["--trace", "t.csv", "--max-model-len", 64], "every row has"),
        (["--trace", "t.csv", "--output", "t.csv"], "overwrite"),
        (["--output", "absent/buckets"], "cannot write"),
        (["--max-num-seqs", 0], "max_num_seqs"),
        (["--num-blocks", 8], "needs 64 blocks"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_trace(tmp_path / "t.csv", [(100, 5)])
    with pytest.raises(StartupError, match=message):
        run(*arguments)

import pytest

from gaudi_serve.buckets import build_buckets
from gaudi_serve.buckets.file import read_buckets, write_buckets
from gaudi_serve.buckets.shapes import Buckets, ShapeLimits
from gaudi_serve.config.scheduling import BucketSettings
from gaudi_serve.errors import StartupError
from gaudi_serve.scheduler.trace import parse_trace

LIMITS = ShapeLimits(128, 4096, 8192, 128, 2048)


def test_written_buckets_are_read_back_under_any_name(tmp_path, caplog):
    buckets = build_buckets(BucketSettings(), LIMITS)
    write_buckets(tmp_path / "mine.txt", buckets, 128)
    assert build_buckets(BucketSettings(bucket_file=tmp_path / "mine.txt"), LIMITS) == buckets
    assert not caplog.records


def test_another_block_size_gets_buckets_that_hold_as_many_tokens(tmp_path):
    write_buckets(tmp_path / "mine", Buckets.of([(512, 0), (512, 3)], [(4, 5)]), 128)
    assert read_buckets(tmp_path / "mine", 64) == Buckets.of([(512, 0), (512, 6)], [(4, 10)])
    assert read_buckets(tmp_path / "mine", 256) == Buckets.of([(512, 0), (512, 2)], [(4, 3)])


def test_a_vllm_gaudi_file_is_merged_clamped_and_completed(tmp_path, caplog):
    path = tmp_path / "buckets"
    lines = [
        "# Prompts",
        "(1, [256, 512], [0, 4])",
        "",
        "(2, 512, 3)  # two",
        "(8, 1, range(256, 999, 256))",
    ]
    path.write_text("\r\n".join(lines), "utf-8-sig")
    buckets = build_buckets(BucketSettings(bucket_file=path), LIMITS)
    assert buckets.prefill == ((256, 0), (256, 4), (512, 0), (512, 4), (1024, 6), (2048, 64))
    assert buckets.decode == ((8, 256), (8, 512), (128, 4096))
    assert "prefill of 2048 tokens with 64 blocks, decode of 128 rows with 4096" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no bucket"),
        ("(1, 128, 0)\n(1, 128)", "line 2: expected"),
        ("(1, 128, print(1))", "line 1: expected"),
        ("(1, 1.5, 0)", "line 1: expected"),
        ("(1, 128, range(0, 8, 0))", "line 1: expected"),
        ("(0, 128, 0)", "at least 1"),
        ("(range(1, 9999), range(1, 9999), 0)", "more than 50000"),
        pytest.param("(" * 5000, "line 1: expected", id="nested"),
        pytest.param("#" * 2**21, "larger than", id="large"),
        ('{"format_version": 2}', "format version 2"),
        ('{"prefill": []}', "format_version"),
        ('{"format_version": 1, "block_size": 128, "prefill": [[0, 0]], "decode": []}', "prefill"),
        ('{"format_version": 1,', "truncated"),
    ],
)
def test_a_bad_bucket_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "bad").write_text(content)
    with pytest.raises(StartupError, match=message):
        read_buckets(tmp_path / "bad", 128)


@pytest.mark.parametrize(
    "text",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\nt,1374,44\nt,396,0\n",
        "TIMESTAMP;ContextTokens;GeneratedTokens\r\nt,5;1.374;44\r\n;;\r\n\r\nt;396,0;0",
        'Our trace,,\r\r"generatedtokens", "CONTEXT TOKENS"\r"44", 1374.0\r0,396\r',
        "sep=;\nContextTokens\tGeneratedTokens\tNote\n1,374\t44\t\n 396 \t0\tx\n",
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(text):
    assert parse_trace(text) == [(1374, 44), (396, 0)]


@pytest.mark.parametrize("row", ["many,1", "-4,1", "1.5,1", "1.000,1", "4", "4,", "1,374,44"])
def test_a_bad_cell_is_named_by_its_line(row):
    with pytest.raises(ValueError, match=r"^line 5: "):
        parse_trace(f"Title\nContextTokens,GeneratedTokens\n1,2\n\n{row}\n3,4\n")


def test_a_row_of_totals_is_not_taken_for_a_request():
    with pytest.raises(ValueError, match="line 3: a row of totals"):
        parse_trace("TIMESTAMP,ContextTokens,GeneratedTokens\nt,1,2\nTotal,1,2\n")

"""A container's limits on cores and memory."""

import pytest

from gaudi_serve.kernels.host import bytes_below_limits, quota_cores


def control_groups(files, folder):
    for name, text in {**files, "own": "0::/pod/box\n"}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder, folder / "own"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "max 100000", "pod/cpu.max": "3000 1000", "pod/box/cpu.max": "8000 1000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_the_tightest_quota_counts(files, expected, tmp_path):
    cores = quota_cores(*control_groups(files, tmp_path))
    assert cores == expected if expected else cores > 1000


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, []),
        ({"memory.max": "max\n", "memory.stat": "anon 30\n"}, []),
        ({"pod/memory.max": "900\n", "pod/memory.stat": "anon_thp 7\nanon 30\nfile 800\n"}, [870]),
        (
            {"memory/memory.limit_in_bytes": "90\n", "memory/memory.stat": "rss 1\ntotal_rss 5"},
            [85],
        ),
    ],
)
def test_memory_below_a_limit_counts_cached_files_as_free(files, expected, tmp_path):
    assert bytes_below_limits(*control_groups(files, tmp_path)) == expected

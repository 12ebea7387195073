"""What the CPU can do, and the sizes that follow from it."""

import llvmlite.binding as llvm
from numba import config
from numba.core.codegen import get_host_cpu_features

# Numba's own settings NUMBA_CPU_NAME and NUMBA_CPU_FEATURES compile for a lesser CPU.
CPU_NAME: str = vars(config)["CPU_NAME"] or llvm.get_host_cpu_name()
_override: str | None = vars(config)["CPU_FEATURES"]
_flags = get_host_cpu_features() if _override is None else _override
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))

IS_AMD = "sse4a" in FEATURES
HAS_AVX512 = "avx512dq" in FEATURES
HAS_BFLOAT16 = "avx512bf16" in FEATURES
HAS_AMX = HAS_BFLOAT16 and "amx-bf16" in FEATURES

# AVX-512 has 32 registers of 16 lanes. AVX2 has 16 of 8, and so has NEON if they go in pairs.
LANES = 16 if HAS_AVX512 else 8
TILE_ROWS = 8 if LANES == 16 else 6
CACHE_LINE_BYTES = 64

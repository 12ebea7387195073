"""Compiles a kernel when it is first needed, for the types at hand, and keeps it on disk.

Numba's own cache notices only edits to the file of the outermost function. So each compiled
function gets a folder that is named after all that can change its code: every source file of this
device, the CPU, Numba's version and the argument types.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from platformdirs import user_cache_path

from gaudi_serve.kernels import sampling
from gaudi_serve.kernels.cpu.native.target import CPU_NAME, FEATURES

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}

_INLINE: dict[str, Any] = {
    "forceinline": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}

inline: Callable[[Callable[..., Any]], Any] = numba.njit(**_INLINE, **_OPTIONS)
"""Marks a function that compiled code calls. It becomes part of its caller."""


@cache
def compiled(function: Callable[..., Any], *argument_types: Any) -> Any:
    """`function` as a C function that returns an int64, with its `address`."""
    name = f"{function.__name__}-{_digest(repr(argument_types).encode())}"
    settings = vars(numba.config)
    with global_compiler_lock:
        # Numba reads this setting as it decorates a function.
        usual, settings["CACHE_DIR"] = settings["CACHE_DIR"], str(cache_folder() / name)
        try:
            return numba.cfunc(types.int64(*argument_types), cache=True, **_OPTIONS)(function)
        finally:
            settings["CACHE_DIR"] = usual


@cache
def cache_folder() -> Path:
    sources = [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(sampling.__file__)]
    machine = f"{numba.__version__} {CPU_NAME} {sorted(FEATURES)}".encode()
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_path("gaudi-serve"))
    folder = root / "cpu-kernels" / _digest(machine, *(source.read_bytes() for source in sources))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:  # no home folder, or a read-only one: every start compiles
        return Path(tempfile.mkdtemp(prefix="gaudi-serve-kernels-"))
    return folder


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]

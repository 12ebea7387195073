"""Compiles a kernel when it is first needed, for the types at hand, and keeps it on disk.

Numba's own cache notices only edits to the file of the outermost function. So each compiled
function gets a folder that is named after all that can change its code: every source file of this
device, the CPU, Numba's version and the argument types.
"""

import hashlib
import logging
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


def inline(function: Callable[..., Any]) -> Any:
    """Marks a function that compiled code calls. It becomes part of its caller."""
    dispatcher = numba.njit(**_INLINE, **_OPTIONS)(function)
    # Numba would compile it anew for each constant argument. LLVM folds those anyway.
    usual = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: usual([*map(types.unliteral, args)], kws)
    return dispatcher


@cache
def compiled(function: Callable[..., Any], *argument_types: Any) -> Any:
    """`function` as a C function that returns an int64, with its `address`."""
    signature, folder = types.int64(*argument_types), cache_folder()
    if folder is None:
        return numba.cfunc(signature, **_OPTIONS)(function)
    name = f"{function.__name__}-{_digest(repr(argument_types).encode())}"
    settings = vars(numba.config)
    with global_compiler_lock:
        # Numba reads this setting as it decorates a function.
        usual, settings["CACHE_DIR"] = settings["CACHE_DIR"], str(folder / name)
        try:
            return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
        finally:
            settings["CACHE_DIR"] = usual


@cache
def cache_folder() -> Path | None:
    sources = [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(sampling.__file__)]
    machine = f"{numba.__version__} {CPU_NAME} {sorted(FEATURES)}".encode()
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_path("gaudi-serve"))
    folder = root / "cpu-kernels" / _digest(machine, *(source.read_bytes() for source in sources))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        logging.getLogger(__name__).warning(
            "%s cannot be written, so every start compiles the kernels: set NUMBA_CACHE_DIR", root
        )
        return None
    return folder


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]

"""What threads need of the system in compiled code: atomic counters, clocks and locks."""

from typing import Any

import numpy as np
from numba import types

from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import (
    I32,
    I64,
    Builder,
    Value,
    call_named,
    instruction,
    stack,
)


@instruction(types.int64, None)
def read(builder: Builder, counter: Value) -> Value:
    return builder.load_atomic(counter, "seq_cst", 8, typ=I64)


@instruction(types.void, None, types.int64)
def write(builder: Builder, counter: Value, value: Value) -> None:
    builder.store_atomic(value, counter, "release", 8)


@instruction(types.int64, None, types.int64)
def add(builder: Builder, counter: Value, amount: Value) -> Value:
    """Gives the value before."""
    return builder.atomic_rmw("add", counter, amount, "seq_cst")


@instruction(types.boolean, None, types.int64, types.int64)
def replace(builder: Builder, counter: Value, old: Value, new: Value) -> Value:
    """Fails if the counter no longer has the old value."""
    return builder.extract_value(builder.cmpxchg(counter, old, new, "seq_cst"), 1)


@inline
def nanoseconds(clock: int) -> int:
    seconds_and_ns = stack(np.int64, 2)
    _clock_gettime(clock, seconds_and_ns)
    return seconds_and_ns[0] * 1_000_000_000 + seconds_and_ns[1]


def _libc(name: str, *parameters: Any) -> Any:
    return instruction(types.int32, *parameters)(lambda b, *args: call_named(b, name, I32, *args))


_clock_gettime = _libc("clock_gettime", types.int32, None)
sleep_microseconds = _libc("usleep", types.int32)
mutex_lock = _libc("pthread_mutex_lock", None)
mutex_unlock = _libc("pthread_mutex_unlock", None)
condition_wait = _libc("pthread_cond_wait", None, None)
condition_broadcast = _libc("pthread_cond_broadcast", None)

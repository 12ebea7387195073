"""Makes a query or a key of one head: its norm, the rotation, the scale and the rounding."""

from dataclasses import dataclass

from gaudi_serve.kernels.cpu.buffers import Buffer, row_of
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer, present, stack
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.target import LANES
from gaudi_serve.kernels.cpu.native.vectors import fma
from gaudi_serve.kernels.cpu.numbers import FLOAT32, first_lanes, load, store
from gaudi_serve.kernels.cpu.rowwise import Norm, normalize

MAX_HEAD_SIZE = 512
HEAD_ROOM = MAX_HEAD_SIZE + LANES


@dataclass(frozen=True, eq=False)
class Rotation(Struct):
    norm: Norm
    cos: Buffer  # [rotary rows, pairs]
    sin: Buffer
    scale: float
    size: int
    padded_size: int


@inline
def rotate(rotation: Rotation, head: Pointer, rotary_row: int, out: Pointer) -> None:
    """Pads `out` with zeros, and may leave junk in the vector after that."""
    if present(rotation.norm.weight):
        source, head = head, stack(FLOAT32, HEAD_ROOM)
        normalize(rotation.norm, source, rotation.size, head)
    cos, sin = row_of(rotation.cos, rotary_row), row_of(rotation.sin, rotary_row)
    pairs, scale = rotation.cos.width, rotation.scale
    # Each loop overwrites what the one before wrote past its end.
    for at in range(0, pairs, LANES):
        a, b = load(head + at), load(head + (pairs + at))
        store(out + at, fma(a, load(cos + at), b * load(sin + at) * -1.0) * scale)
    for at in range(0, pairs, LANES):
        a, b = load(head + at), load(head + (pairs + at))
        store(out + (pairs + at), fma(b, load(cos + at), a * load(sin + at)) * scale)
    for at in range(2 * pairs, rotation.padded_size, LANES):
        store(out + at, first_lanes(load(head + at) * scale, rotation.size - at))

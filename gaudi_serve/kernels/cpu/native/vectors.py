"""Vectors of `LANES` 32-bit values, which LLVM maps to the registers of any CPU.

`Floats` have arithmetic and `Words` have bit operations, under Python's operators. A number
stands for a vector that has it in every lane. Comparisons give a `Mask`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, lower_cast, models, register_model

from gaudi_serve.kernels.cpu.native.pointers import (
    I32,
    Builder,
    Value,
    call_named,
    disguise,
    instruction,
    overload_operator,
)
from gaudi_serve.kernels.cpu.native.target import FEATURES, HAS_AVX512, LANES

type Vector = Any


class _VectorType(types.Type):
    def __init__(self, lane: Any) -> None:
        self.lane = lane
        super().__init__(f"vector_of_{lane}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        lane = manager.lookup(vector.lane).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


Floats, Words, Mask = map(_VectorType, (types.float32, types.int32, types.boolean))
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)
_BYTES = ir.VectorType(ir.IntType(8), LANES)


@lower_cast(types.Number, _VectorType)
@lower_cast(types.IntegerLiteral, _VectorType)
def _broadcast(context: Any, builder: Builder, number: Any, vector: Any, value: Value) -> Value:
    empty = context.get_value_type(vector)(ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, number, vector.lane), I32(0))
    return builder.shuffle_vector(first, empty, _WORDS(None))


def _define(name: str, emitters: dict[Any, Callable[..., Value]], result: Any = None) -> None:
    def typer(*operands: Any) -> Any:
        vector = next((operand for operand in operands if operand in emitters), None)
        return vector and (result or vector)(vector, vector)

    def lower(_context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        return emitters[signature.args[0]](builder, *values)

    for spelling in {getattr(operator, name), getattr(operator, f"i{name.rstrip('_')}", None)}:
        if spelling:
            overload_operator(spelling, typer)
            lower_builtin(spelling, _VectorType, _VectorType)(lower)


def _define_comparison(name: str, symbol: str) -> None:
    emitters = {
        Floats: lambda builder, a, b: builder.fcmp_ordered(symbol, a, b),
        Words: lambda builder, a, b: builder.icmp_signed(symbol, a, b),
    }
    _define(name, emitters, Mask)


_define("add", {Floats: ir.IRBuilder.fadd, Words: ir.IRBuilder.add})
_define("sub", {Floats: ir.IRBuilder.fsub, Words: ir.IRBuilder.sub})
_define("mul", {Floats: ir.IRBuilder.fmul, Words: ir.IRBuilder.mul})
_define("truediv", {Floats: ir.IRBuilder.fdiv})
_define("and_", {Words: ir.IRBuilder.and_, Mask: ir.IRBuilder.and_})
_define("or_", {Words: ir.IRBuilder.or_, Mask: ir.IRBuilder.or_})
_define("xor", {Words: ir.IRBuilder.xor})
_define("lshift", {Words: ir.IRBuilder.shl})
_define("rshift", {Words: ir.IRBuilder.lshr})  # zeros come in
for _name, _symbol in (("lt", "<"), ("gt", ">"), ("ge", ">="), ("eq", "=="), ("ne", "!=")):
    _define_comparison(_name, _symbol)


def _load(builder: Builder, pointer: Value, vector: ir.Type) -> Value:
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def _store(builder: Builder, pointer: Value, vector: Value) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


@instruction(Words, None)
def load_words(builder: Builder, pointer: Value) -> Value:
    return _load(builder, pointer, _WORDS)


@instruction(Floats, None)
def load_floats(builder: Builder, pointer: Value) -> Value:
    return _load(builder, pointer, _FLOATS)


@instruction(Words, None)
def load_halves(builder: Builder, pointer: Value) -> Value:
    return builder.zext(_load(builder, pointer, _HALVES), _WORDS)


@instruction(types.void, None, None)
def store_vector(builder: Builder, pointer: Value, vector: Value) -> None:
    _store(builder, pointer, vector)


@instruction(types.void, None, Words, Words)
def store_first(builder: Builder, pointer: Value, words: Value, count: Value) -> None:
    """Leaves the memory of the other lanes alone."""
    mask = builder.icmp_signed("<", lane_numbers(builder), count)
    name, target = (
        f"llvm.masked.store.v{LANES}i32.p0",
        builder.bitcast(pointer, _WORDS.as_pointer()),
    )
    call_named(builder, name, ir.VoidType(), words, target, I32(4), mask)


@instruction(types.void, None, Words)
def store_halves(builder: Builder, pointer: Value, words: Value) -> None:
    _store(builder, pointer, builder.trunc(words, _HALVES))


@instruction(types.void, None, Words)
def store_bytes(builder: Builder, pointer: Value, words: Value) -> None:
    _store(builder, pointer, builder.trunc(words, _BYTES))


@instruction(Floats, Floats)
def floats(_builder: Builder, number: Value) -> Value:
    return number


@instruction(Words, Words)
def words(_builder: Builder, number: Value) -> Value:
    return number


@instruction(Words)
def lane_numbers(_builder: Builder) -> Value:
    return _WORDS(list(range(LANES)))


@instruction(Words, Floats)
def bits_of(builder: Builder, x: Value) -> Value:
    return builder.bitcast(x, _WORDS)


@instruction(Floats, Words)
def from_bits(builder: Builder, x: Value) -> Value:
    return builder.bitcast(x, _FLOATS)


@instruction(Floats, Words)
def from_integers(builder: Builder, x: Value) -> Value:
    return builder.sitofp(x, _FLOATS)


@instruction(Words, Words, Words)
def shift_signed(builder: Builder, x: Value, places: Value) -> Value:
    return builder.ashr(x, places)


@instruction(Floats, Floats)
def floor(builder: Builder, x: Value) -> Value:
    return call_named(builder, f"llvm.floor.v{LANES}f32", _FLOATS, x)


@instruction(Floats, Mask, Floats, Floats)
def where(builder: Builder, mask: Value, chosen: Value, other: Value) -> Value:
    return builder.select(mask, chosen, other)


@instruction(Floats, Floats, Floats)
def at_least(builder: Builder, x: Value, floor: Value) -> Value:
    """A NaN in `x` stays, and one in `floor` is ignored."""
    return builder.select(builder.fcmp_ordered(">", floor, x), floor, x)


@instruction(Floats, Floats, Floats)
def at_most(builder: Builder, x: Value, ceiling: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", ceiling, x), ceiling, x)


@instruction(Floats, Floats, Floats, Floats)
def fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    """a * b + c"""
    return call_named(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)


@instruction(Floats, Floats)
def in_order(builder: Builder, x: Value) -> Value:
    """`x`, computed here and no later. On x86 LLVM would otherwise do all of a loop's loads first,
    and run out of registers."""
    if "avx" not in FEATURES:
        return x
    return builder.asm(ir.FunctionType(_FLOATS, [_FLOATS]), "", "=v,0", [x], side_effect=True)


@instruction(Words, Words)
def in_register(builder: Builder, constant: Value) -> Value:
    """AVX-512 has registers to spare, yet LLVM would load it anew in each turn of a loop."""
    return disguise(builder, constant, "v") if HAS_AVX512 else constant


@instruction(types.boolean, Mask)
def any_lane(builder: Builder, mask: Value) -> Value:
    bits = ir.IntType(LANES)
    return builder.icmp_unsigned("!=", builder.bitcast(mask, bits), bits(0))


def _reduce(builder: Builder, x: Value, combine: Callable[..., Value]) -> Value:
    for distance in (1 << level for level in range(LANES.bit_length() - 1)):
        partners = _WORDS([lane ^ distance for lane in range(LANES)])
        x = combine(builder, x, builder.shuffle_vector(x, x, partners))
    return first_lane(builder, x)


@instruction(types.float32, Floats)
def first_lane(builder: Builder, x: Value) -> Value:
    return builder.extract_element(x, I32(0))


@instruction(types.float32, Floats)
def lane_sum(builder: Builder, x: Value) -> Value:
    return _reduce(builder, x, ir.IRBuilder.fadd)


@instruction(types.float32, Floats)
def lane_max(builder: Builder, x: Value) -> Value:
    return _reduce(builder, x, at_least)


def _avx512(builder: Builder, name: str, *operands: Value) -> Value:
    unmasked, usual_rounding = (_FLOATS(None), ir.IntType(LANES)(-1)), I32(4)
    name = f"llvm.x86.avx512.mask.{name}.ps.512"
    return call_named(builder, name, _FLOATS, *operands, *unmasked, usual_rounding)


@instruction(Floats, Floats)
def fraction_natively(builder: Builder, x: Value) -> Value:
    """AVX-512: x - floor(x), and 0 for an infinity."""
    return _avx512(builder, "reduce", x, I32(0b1001))  # round down, quietly


@instruction(Floats, Floats, Floats)
def scale_natively(builder: Builder, x: Value, exponent: Value) -> Value:
    """AVX-512: x * 2**floor(exponent)"""
    return _avx512(builder, "scalef", x, exponent)


@instruction(Floats, Words, Words, Floats)
def dot_pairs(builder: Builder, a: Value, b: Value, sums: Value) -> Value:
    """AVX-512 BF16: each word is two bfloat16s, and both products are added to the lane's sum."""
    a, b = (builder.bitcast(x, ir.VectorType(_BFloat(), 2 * LANES)) for x in (a, b))
    return call_named(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, sums, a, b)


@instruction(Words, Floats)
def round_natively(builder: Builder, x: Value) -> Value:
    """AVX-512 BF16: the nearest bfloat16s, in the low half of each word."""
    name, result = "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFloat(), LANES)
    return builder.zext(builder.bitcast(call_named(builder, name, result, x), _HALVES), _WORDS)


@instruction(Words, Floats, Floats)
def round_two_natively(builder: Builder, first: Value, second: Value) -> Value:
    """AVX-512 BF16: the nearest bfloat16s, one vector's after the other's."""
    name, result = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(_BFloat(), 2 * LANES)
    return builder.bitcast(call_named(builder, name, result, second, first), _WORDS)

"""Raw pointers for compiled code, and the way to give Numba a new instruction.

Kernels index pointers as they would arrays, and `pointer + n` moves by n elements. Unlike an
array, a pointer has no reference count, no shape and no negative indices to pay for.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, lower_cast

from gaudi_serve.kernels.cpu.native.target import IS_AMD

type Pointer = Any  # a NumPy array outside compiled code
type Builder = ir.IRBuilder
type Value = ir.Value

intrinsic: Callable[..., Any] = extending.intrinsic
I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def overload_operator(name: Any, typer: Callable[..., Any]) -> None:
    """Types calls of `name`: `typer` gives the signature for the arguments' types, or None."""

    class Template(AbstractTemplate):
        key = name

        def generic(self, args: tuple[Any, ...], _kwargs: dict[str, Any]) -> Any:
            return typer(*args)

    infer_global(name, types.Function(Template))


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)` callable from compiled code, where it emits LLVM in place.

    A parameter's type of None takes any argument as it is.
    """

    def typer(*given: Any) -> Any:
        return result(*(wanted or got for wanted, got in zip(parameters, given, strict=True)))

    def register(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Builder, _signature: Any, values: Any) -> Value:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        overload_operator(emit, typer)
        lower_builtin(emit, types.VarArg(types.Any))(lower)
        return emit

    return register


def call_named(builder: Builder, name: str, result: ir.Type, *values: Value) -> Value:
    """Calls an intrinsic of LLVM or a function of the C library."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def disguise(builder: Builder, value: Value, register_class: str) -> Value:
    """The same value, of which LLVM knows nothing. So it cannot be derived from others again."""
    signature = ir.FunctionType(value.type, [value.type])
    nothing = ir.InlineAsm(signature, "", f"={register_class},0")
    return builder.call(nothing, [value], attrs=("readnone", "nounwind"))


def _type_offset(pointer: Any, offset: Any) -> Any:
    if isinstance(pointer, types.CPointer) and isinstance(offset, types.Integer):
        return pointer(pointer, types.int64)
    return None


overload_operator(operator.add, _type_offset)


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _offset(_context: Any, builder: Builder, _signature: Any, values: Any) -> Value:
    return builder.gep(values[0], [values[1]])


@lower_cast(types.CPointer, types.int64)
def _to_address(_context: Any, builder: Builder, _from: Any, _to: Any, pointer: Value) -> Value:
    return builder.ptrtoint(pointer, I64)


def _element(kind: Any) -> Any:
    """The element type that `kind` names: it is a NumPy type, or a pointer to such elements."""
    return kind.dtype if isinstance(kind, types.CPointer) else kind.instance_type


@instruction(types.int64, types.int64)
def address(_builder: Builder, pointer: Value) -> Value:
    return pointer


@instruction(types.int64, types.int64)
def own_register(builder: Builder, pointer: Value) -> Value:
    """Its address, which a loop then keeps instead of working it out in each turn."""
    return disguise(builder, pointer, "r")


@instruction(types.boolean, types.int64)
def present(builder: Builder, pointer: Value) -> Value:
    """False for an empty array, which is how a kernel is told that it has no such thing."""
    return builder.icmp_unsigned("!=", pointer, I64(0))


@intrinsic
def pointer_to(_context: Any, kind: Any, _place: Any) -> Any:
    """A pointer or an address, as a pointer to elements of another kind."""

    def emit(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        wanted = context.get_value_type(signature.return_type)
        convert = builder.inttoptr if values[1].type == I64 else builder.bitcast
        return convert(values[1], wanted)

    place = _place if isinstance(_place, types.CPointer) else types.int64
    return types.CPointer(_element(kind))(kind, place), emit


@intrinsic
def holds(_context: Any, pointer: Any, kind: Any) -> Any:
    """Known at compile time, so a branch on it costs nothing."""
    same = _element(pointer) == _element(kind)
    return types.boolean(pointer, kind), lambda *_: ir.IntType(1)(same)


@intrinsic
def item_bytes(_context: Any, kind: Any) -> Any:
    return types.int64(kind), lambda *_: I64(_element(kind).bitwidth // 8)


@intrinsic(prefer_literal=True)
def stack(_context: Any, kind: Any, size: Any) -> Any:
    """Uninitialised room for a constant number of elements. LLVM keeps a small one in registers."""

    def emit(context: Any, builder: Builder, signature: Any, _values: Any) -> Value:
        element = context.get_data_type(_element(kind))
        with builder.goto_entry_block():
            room = builder.alloca(ir.ArrayType(element, size.literal_value))
        room.align = 64
        return builder.bitcast(room, context.get_value_type(signature.return_type))

    if not isinstance(size, types.IntegerLiteral):
        return None
    return types.CPointer(_element(kind))(kind, size), emit


@instruction(types.int64, None)
def by_reference(builder: Builder, value: Value) -> Value:
    """The address of a copy on the stack."""
    return builder.ptrtoint(cgutils.alloca_once_value(builder, value), I64)


@intrinsic
def call(_context: Any, _function: Any, arguments: Any) -> Any:
    """Calls the compiled function at an address with a tuple of arguments."""

    def emit(_context: Any, builder: Builder, _signature: Any, values: Any) -> Value:
        unpacked = cgutils.unpack_tuple(builder, values[1])
        signature = ir.FunctionType(I64, [value.type for value in unpacked])
        return builder.call(builder.inttoptr(values[0], signature.as_pointer()), unpacked)

    return types.int64(types.int64, arguments), emit


def _prefetch(builder: Builder, place: Value, *, to_write: bool) -> None:
    pointer = builder.inttoptr(place, I8.as_pointer())
    level = 3 if IS_AMD or to_write else 2  # 3 is the first-level cache, and 2 the second
    call_named(
        builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(int(to_write)), I32(level), I32(1)
    )


@instruction(types.void, types.int64)
def prefetch(builder: Builder, place: Value) -> None:
    """Starts to read a cache line. Any address is safe."""
    _prefetch(builder, place, to_write=False)


@instruction(types.void, types.int64)
def prefetch_to_write(builder: Builder, place: Value) -> None:
    """Starts to take a cache line from the other cores, so that a store need not wait for that."""
    _prefetch(builder, place, to_write=True)

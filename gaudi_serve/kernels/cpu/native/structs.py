"""Frozen dataclasses that compiled code can read, by the same field names."""

import struct
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import models, register_model

from gaudi_serve.kernels.cpu.native.pointers import I64, Builder, Value
from gaudi_serve.kernels.cpu.native.target import CACHE_LINE_BYTES

_SMALL_BYTES = 4096

type Kind = Any  # stands for a Numba type, and is far cheaper to build and to hash


@dataclass(frozen=True, eq=False)
class Struct:
    """In memory each field takes 8 bytes:

    an int or a bool    int64
    a float             float32
    an array            a pointer to its first element; null if it is empty
    a struct            a pointer to it
    a list of structs   a pointer to their pointers
    """

    @cached_property
    def _layout(self) -> tuple[Kind, np.ndarray, list[Any]]:
        names = tuple(self.__dataclass_fields__)
        kinds, words, held = zip(*(_describe(getattr(self, name)) for name in names), strict=True)
        return (type(self).__name__, names, kinds), np.array(words, np.int64), list(held)

    @property
    def kind(self) -> Kind:
        return self._layout[0]

    @cached_property
    def address(self) -> int:
        """Valid for as long as this object lives."""
        return self._layout[1].ctypes.data

    @cached_property
    def cache_lines(self) -> frozenset[int]:
        """The addresses at which a kernel looks first: structs, and small constant arrays."""
        _, words, held = self._layout
        lines = set(_lines_of(words))
        for name, kept in zip(self.__dataclass_fields__, held, strict=True):
            value = getattr(self, name)
            if isinstance(value, Struct):
                lines |= value.cache_lines
            elif isinstance(value, list):
                lines.update(_lines_of(kept[:1]), value[0].cache_lines)
            elif kept is not None and not kept.flags.writeable and kept.nbytes <= _SMALL_BYTES:
                lines.update(_lines_of(kept))
        return frozenset(lines)


def _lines_of(array: np.ndarray) -> range:
    start = array.ctypes.data
    return range(start - start % CACHE_LINE_BYTES, start + array.nbytes, CACHE_LINE_BYTES)


def _describe(value: Any) -> tuple[Kind, int, Any]:
    """A field's kind, its word, and the object that the word needs alive."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ctypes.data if value.size else 0, value
    if isinstance(value, Struct):
        return value.kind, value.address, value
    if isinstance(value, list):
        addresses = np.array([item.address for item in value], np.int64)
        (kind,) = {item.kind for item in value}
        return (kind,), addresses.ctypes.data, addresses
    if isinstance(value, float):
        return float, struct.unpack("I", struct.pack("f", value))[0], None
    return int, value, None


@cache
def numba_type(kind: Kind) -> Any:
    match kind:
        case np.dtype():
            return types.CPointer(from_dtype(kind))
        case (item,):
            return types.CPointer(numba_type(item))
        case (name, names, kinds):
            return _StructType(name, dict(zip(names, map(numba_type, kinds), strict=True)))
    return types.float32 if kind is float else types.int64


class _StructType(types.Type):
    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.fields = fields
        super().__init__(f"{name}({', '.join(map(str, fields.values()))})")


@register_model(_StructType)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _StructType) -> None:
        super().__init__(manager, kind, I64.as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = _StructType

    def generic_resolve(self, kind: _StructType, name: str) -> Any:  # type: ignore[override]
        return kind.fields.get(name)


@lower_getattr_generic(_StructType)
def _read_field(context: Any, builder: Builder, kind: Any, words: Value, name: str) -> Value:
    field: ir.Type = context.get_value_type(kind.fields[name])
    word = builder.gep(words, [I64(list(kind.fields).index(name))])
    value = builder.load(builder.bitcast(word, field.as_pointer()))
    # A struct never changes, so LLVM need not read it again after each store.
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value

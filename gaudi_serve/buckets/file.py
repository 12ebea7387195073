"""Bucket files: ours, which are JSON, and vllm-gaudi's, which hold a Python triple on each line."""

import ast
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated

import msgspec

from gaudi_serve.buckets.shapes import Buckets
from gaudi_serve.errors import StartupError

_FORMAT_VERSION = 1
_MAX_BYTES = 2**20
_MAX_BUCKETS = 50_000

_Size = Annotated[int, msgspec.Meta(ge=1)]
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Versioned(msgspec.Struct):
    format_version: int


class _BucketFile(_Versioned, forbid_unknown_fields=True):
    block_size: _Size
    prefill: list[tuple[_Size, _Count]]
    decode: list[tuple[_Size, _Size]]


def write_buckets(path: Path, buckets: Buckets, block_size: int) -> None:
    content = _BucketFile(_FORMAT_VERSION, block_size, [*buckets.prefill], [*buckets.decode])
    text = msgspec.json.format(msgspec.json.encode(content), indent=0)
    try:
        path.write_bytes(text.replace(b', "', b',\n "') + b"\n")
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None


def read_buckets(path: Path, block_size: int) -> Buckets:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_BYTES + 1)
        if len(text) > _MAX_BYTES:
            raise ValueError("it is larger than 1 MiB")
        is_json = text.lstrip().startswith("{")
        buckets = _parse_json(text, block_size) if is_json else _parse_triples(text)
        if not buckets.num_graphs:
            raise ValueError("it holds no bucket")
    except OSError as error:
        raise StartupError(f"cannot read the bucket file {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise StartupError(f"bucket file {path}: {error}") from None
    return buckets


def _parse_json(text: str, block_size: int) -> Buckets:
    version = msgspec.json.decode(text, type=_Versioned).format_version
    if version != _FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads {_FORMAT_VERSION}"
        )
    content = msgspec.json.decode(text, type=_BucketFile)

    def in_our_blocks(buckets: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return [(size, -(-blocks * content.block_size // block_size)) for size, blocks in buckets]

    return Buckets.of(in_our_blocks(content.prefill), in_our_blocks(content.decode))


def _parse_triples(text: str) -> Buckets:
    """(batch, query, blocks), where a query of 1 means decode. A batch of prompts is merged."""
    triples: list[tuple[int, ...]] = []
    for number, line in enumerate(text.split("\n"), 1):
        if source := line.partition("#")[0].strip():
            try:
                triples += _expand(source, _MAX_BUCKETS - len(triples))
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
    return Buckets.of(
        [(batch * query, batch * blocks) for batch, query, blocks in triples if query > 1],
        [(batch, max(blocks, batch)) for batch, query, blocks in triples if query == 1],
    )


def _expand(source: str, max_triples: int) -> list[tuple[int, ...]]:
    try:
        match ast.parse(source, mode="eval").body:
            case ast.Tuple([_, _, _] as nodes):
                axes = [_axis(node) for node in nodes]
                sizes = [len(axis) for axis in axes]
            case _:
                raise ValueError
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        expected = "(batch, query, blocks), each a whole number, a list or a range"
        raise ValueError(f"expected {expected}, not {source[:60]!r}") from None
    if max(prod(sizes), *sizes) > max_triples:
        raise ValueError(f"more than {_MAX_BUCKETS} buckets")
    triples = list(product(*axes))
    if any(batch < 1 or query < 1 or blocks < 0 for batch, query, blocks in triples):
        raise ValueError("batch and query must be at least 1, and blocks at least 0")
    return triples


def _axis(node: ast.expr) -> range | list[int]:
    match node:
        case ast.Call(ast.Name("range"), arguments, []):
            return range(*map(ast.literal_eval, arguments))
    value = ast.literal_eval(node)
    values = value if isinstance(value, list) else [value]
    if not all(type(item) is int for item in values):
        raise ValueError
    return values

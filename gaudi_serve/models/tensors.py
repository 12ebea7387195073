"""The tensors in a checkpoint's safetensors files."""

import ctypes
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gaudi_serve.errors import StartupError
from gaudi_serve.messages import Progress
from gaudi_serve.models.files import Files, read_json

OnProgress = Callable[[Progress], None]

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
NO_PICKLES = ". Pickled weights are never loaded, since they can run code: save them as safetensors"
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_MAPPED_BYTES = 32 << 20
STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale_inv|)")


class Part(NamedTuple):
    """The piece of a projection's matrix that one rank computes with."""

    module: str
    shape: tuple[int, int]  # of the whole: [outputs, inputs]
    rows: slice = slice(None)
    columns: slice = slice(None)


class _Place(NamedTuple):
    path: Path
    key: str
    expert: int | None = None  # its index, in a tensor that stacks a layer's experts


class Tensors:
    """Gives views of mapped files, so that only the part which a caller copies is ever read."""

    def __init__(self, source: str, places: dict[str, _Place]) -> None:
        self.source = source
        self._places = places
        self._mapped: dict[Path, Any] = {}
        self._mapped_bytes = 0

    @classmethod
    def in_file(cls, path: Path, source: str) -> "Tensors":
        return cls(source, _places_in(path))

    @classmethod
    def of_model(cls, files: Files, on_progress: OnProgress) -> "Tensors":
        """Download the weights. Files that the index does not name are left alone."""
        index = files.find(INDEX)
        shard_of = _read_index(index) if index else {}
        shards = sorted(set(shard_of.values()))
        paths = _download(files, shards, on_progress)
        if shards and len(paths) == len(shards):
            places: dict[str, _Place] = {}
            for shard, path in zip(shards, paths, strict=True):
                places |= {
                    n: p for n, p in _places_in(path).items() if shard_of.get(p.key) == shard
                }
            return cls(files.source, places)
        # Saving one file over a sharded checkpoint leaves its index behind.
        if single := _download(files, [WEIGHTS], on_progress):
            return cls.in_file(single[0], files.source)
        if shards:
            raise files.lacks(shards[len(paths)], f", which {INDEX} names")
        raise files.lacks(f"{WEIGHTS} or {INDEX}", NO_PICKLES)

    def restore_root(self, root: str, head: str) -> None:
        """A base model was saved without the prefix that it has inside a language model."""
        if not any(name.startswith(root) for name in self._places):
            self._places = {
                name if name.startswith(head) else root + name: place
                for name, place in self._places.items()
            }

    def __contains__(self, name: str) -> bool:
        return name in self._places

    @property
    def names(self) -> Collection[str]:
        return self._places.keys()

    def view(
        self, name: str, shape: tuple[int, ...] | None, dtypes: Collection[torch.dtype] = FLOATS
    ) -> Tensor:
        """A tensor that must have this shape and one of these types. Copy what is to be kept."""
        if name not in self._places:
            raise StartupError(f"{self.source} lacks the tensor {name}, which its config calls for")
        tensor = self._map(self._places[name])
        if shape is not None and tensor.shape != shape:
            raise StartupError(
                f"{name} in {self.source} has shape {list(tensor.shape)}, "
                f"but the config calls for {list(shape)}"
            )
        if tensor.dtype not in dtypes:
            raise StartupError(
                f"{name} in {self.source} is {tensor.dtype}, "
                f"but the config calls for one of {', '.join(map(str, dtypes))}"
            )
        return tensor

    def _map(self, place: _Place) -> Tensor:
        # The pages that were read count as this process's memory until their file is unmapped.
        if self._mapped_bytes > MAX_MAPPED_BYTES:
            self._mapped, self._mapped_bytes = {}, 0
        if place.path not in self._mapped:
            self._mapped[place.path] = _open(place.path)
        tensor = self._mapped[place.path].get_tensor(place.key)
        if place.expert is not None:
            tensor = tensor[place.expert]
        self._mapped_bytes += tensor.nbytes
        return tensor


def release_freed_memory() -> None:
    """glibc keeps the passing copies of weights for reuse: some 200 MB for a billion of them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{path} is truncated or damaged ({error}): fetch it again") from None


def _places_in(path: Path) -> dict[str, _Place]:
    file = _open(path)
    places = {}
    for key in file.keys():  # noqa: SIM118
        if match := STACKED_EXPERTS.fullmatch(key):
            for expert in range(file.get_slice(key).get_shape()[0]):
                places[match.expand(rf"\1.{expert}.\2.weight\3")] = _Place(path, key, expert)
        else:
            places[key] = _Place(path, key)
    return places


def _read_index(path: Path) -> dict[str, str]:
    shard_of = read_json(path).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise StartupError(f"{path} has no weight_map")
    for shard in map(str, shard_of.values()):
        if Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise StartupError(f"{path} names {shard!r}, which is no safetensors file beside it")
    return shard_of


def _download(files: Files, names: list[str], on_progress: OnProgress) -> list[Path]:
    """The files' paths, up to the first that is missing."""

    def report(earlier: int, num_left: int, done: int, size: int) -> None:
        # Shards are of about one size, so the current one stands for those to come.
        on_progress(Progress("download", earlier + done, earlier + num_left * size))

    paths: list[Path] = []
    for name in names:
        earlier = sum(path.stat().st_size for path in paths)
        path = files.find(name, partial(report, earlier, len(names) - len(paths)))
        if path is None:
            break
        paths.append(path)
    return paths

"""Reads parts of tensors from safetensors files."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gaudi_serve.errors import StartupError
from gaudi_serve.messages import Progress
from gaudi_serve.models.files import Files, read_json

OnProgress = Callable[[Progress], None]

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


class Tensors:
    """A file is mapped for one read at a time, so that its pages do not pile up in the process."""

    def __init__(self, source: str, paths: dict[str, Path]) -> None:
        self.source = source
        self._paths = paths

    @classmethod
    def in_file(cls, path: Path, source: str) -> "Tensors":
        with _open(path) as file:
            return cls(source, dict.fromkeys(file.keys(), path))

    @classmethod
    def of_model(cls, files: Files, on_progress: OnProgress) -> "Tensors":
        if path := files.find(WEIGHTS):
            return cls.in_file(path, files.source)
        index = files.find(INDEX)
        if index is None:
            raise StartupError(f"{files.source} has neither {WEIGHTS} nor {INDEX}")
        shard_names = read_json(index)["weight_map"]
        shards = {name: files.find(name) for name in set(shard_names.values())}
        return cls(files.source, {name: shards[shard] for name, shard in shard_names.items()})

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def names(self) -> Iterable[str]:
        return self._paths.keys()

    def read(self, name: str, shape: tuple[int, ...], *part: slice) -> Tensor:
        """A copy of that part of the tensor, which must have this shape."""
        if name not in self._paths:
            raise StartupError(f"{self.source} lacks the tensor {name}")
        with _open(self._paths[name]) as file:
            stored = file.get_tensor(name)
            if stored.shape != shape:
                raise StartupError(f"{name} has shape {list(stored.shape)}, not {list(shape)}")
            return stored[part].clone(memory_format=torch.contiguous_format)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{path} is truncated or damaged: {error}") from None

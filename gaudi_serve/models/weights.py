"""One rank's share of a checkpoint's weights, in the form that kernels take."""

import torch
from torch import Tensor

from gaudi_serve.kernels.interface import LinearWeights, NormWeights
from gaudi_serve.models.checkpoint import Checkpoint
from gaudi_serve.models.tensors import OnProgress, Tensors


class Weights:
    def __init__(self, checkpoint: Checkpoint, on_progress: OnProgress) -> None:
        self.architecture = checkpoint.architecture
        self.tensors = Tensors.of_model(checkpoint.files, on_progress)

    def table(self, module: str, rows: int) -> Tensor:
        return self.tensors.read(f"{module}.weight", (rows, self.architecture.hidden_size))

    def norm(self, module: str) -> NormWeights:
        weight = self.tensors.read(f"{module}.weight", (self.architecture.hidden_size,))
        return NormWeights(weight, self.architecture.norm_eps)

    def linear(self, modules: list[str], sizes: list[int], inputs: int, bias: bool, **options):
        parts = list(zip(modules, sizes, strict=True))
        weight = torch.cat([self.tensors.read(f"{m}.weight", (n, inputs)) for m, n in parts])
        biases = [self.tensors.read(f"{m}.bias", (n,)) for m, n in parts if bias]
        return LinearWeights(weight, torch.cat(biases) if bias else None, **options)

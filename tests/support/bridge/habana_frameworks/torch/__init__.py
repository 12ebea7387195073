import os
from pathlib import Path

import torch

from habana_frameworks.torch import _compiler, _ops, hpu  # noqa: F401
from habana_frameworks.torch.distributed import hccl  # noqa: F401

_file = Path(os.environ["GAUDI_DOUBLE"], "habana_frameworks/torch/required_version.txt")
assert _file.read_text().split(".")[:2] == torch.__version__.split(".")[:2], (
    f"built for torch {_file.read_text()}, not {torch.__version__}"
)

"""The ranks of a tensor-parallel worker: rank 0 announces each batch, and all compute it."""

import os
from datetime import timedelta
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
import torch.distributed as dist

from gaudi_serve.kernels.interface import Batch, Shape

# Ranks wait as long as the worker is idle. The worker's health check finds one that hangs.
_FOREVER = timedelta(days=3650)


class RankGroup:
    def __init__(self, backend: str, rank: int, num_ranks: int, rendezvous: Path) -> None:
        # All ranks are on one node, so nothing needs to listen beyond loopback.
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(
            backend, rendezvous.absolute().as_uri(), _FOREVER, world_size=num_ranks, rank=rank
        )
        hosts = dist.new_group(backend="gloo", timeout=_FOREVER)
        assert isinstance(hosts, dist.ProcessGroup)  # every rank is a member
        self._hosts = hosts

    def minimum(self, value: int) -> int:
        values = torch.tensor(value)
        dist.all_reduce(values, dist.ReduceOp.MIN, self._hosts)
        return int(values)

    def announce(self, batch: Batch, shape: Shape | None) -> None:
        arrays = {name: np.ascontiguousarray(array) for name, array in vars(batch).items()}
        if shape:
            arrays[shape.phase] = np.array([shape.num_tokens, shape.num_blocks])
        message = bytearray(safetensors.numpy.save(arrays))
        self._broadcast(torch.tensor(len(message)))
        self._broadcast(torch.frombuffer(message, dtype=torch.uint8))

    def announce_end(self) -> None:
        self._broadcast(torch.tensor(0))

    def listen(self) -> tuple[Batch, Shape | None] | None:
        """What rank 0 announces next, or None at the end."""
        size = int(self._broadcast(torch.tensor(0)))
        if not size:
            return None
        message = self._broadcast(torch.empty(size, dtype=torch.uint8))
        arrays = safetensors.numpy.load(message.numpy().tobytes())
        shape = None
        for phase in ("prefill", "decode"):
            if phase in arrays:
                shape = Shape(phase, *arrays.pop(phase).tolist())
        return Batch(**arrays), shape

    def close(self) -> None:
        dist.destroy_process_group()

    def _broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        dist.broadcast(tensor, 0, self._hosts)
        return tensor

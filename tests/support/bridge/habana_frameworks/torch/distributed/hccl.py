"""HCCL, as gloo."""

import os

import torch
import torch.distributed as dist
from habana_frameworks import require


def initialize_distributed_hpu(world_size=None, rank=None, local_rank=None):
    if "HLS_MODULE_ID" not in os.environ and world_size > 1:
        modules = os.environ.get("HABANA_VISIBLE_MODULES", "0,1,2,3,4,5,6,7").split(",")
        require(local_rank < len(modules), "there are too few visible modules for this rank")
        os.environ["HLS_MODULE_ID"] = modules[local_rank]
    os.environ.update(WORLD_SIZE=str(world_size), RANK=str(rank), LOCAL_RANK=str(local_rank))
    return world_size, rank, local_rank


def _create_group(store, rank, size, timeout):
    require(os.environ.get("RANK") == str(rank), "initialize_distributed_hpu must come first")
    return torch._C._distributed_c10d.ProcessGroupGloo(store, rank, size, timeout)


dist.Backend.register_backend("hccl", _create_group, devices=["cpu"])

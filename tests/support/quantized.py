"""Writes 8-bit checkpoints as llm-compressor, AutoFP8 and transformers lay them out."""

import torch
import torch.nn.functional as F

from tests.support.checkpoints import edit_json, edited_tensors

INT8, FP8 = torch.int8, torch.float8_e4m3fn
TENSOR, CHANNEL = (None, None), (1, None)  # blocks that share a scale; None is the whole side


def round_trip(weight, dtype, block):
    """The 8-bit values, the grid of their scales, and the floats that they stand for."""
    rows, columns = weight.shape
    height, width = block[0] or rows, block[1] or columns
    largest = F.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    grid = largest / (127 if dtype == INT8 else 448)
    scales = grid.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
    values = (weight / scales).round().to(dtype) if dtype == INT8 else (weight / scales).to(dtype)
    return values, grid, values.float() * scales


def is_projection(name):
    return name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))


def dequantize_in_place(folder, dtype, block, applies=is_projection):
    with edited_tensors(folder / "model.safetensors") as tensors:
        for name in filter(applies, list(tensors)):
            tensors[name] = round_trip(tensors[name], dtype, block)[2]


def quantize_in_place(folder, storage, dtype, block, applies=is_projection):
    """`storage` is "fp8", or a format of compressed-tensors."""
    with edited_tensors(folder / "model.safetensors") as tensors:
        for name in filter(applies, list(tensors)):
            values, grid, _ = round_trip(tensors.pop(name), dtype, block)
            stored = _module_tensors(storage, values, grid, block)
            tensors |= {name.removesuffix("weight") + key: t for key, t in stored.items()}
    edit_json(folder / "config.json", quantization_config=describe(storage, dtype, block))


def describe(storage, dtype, block, **weight_fields):
    """The quantization_config of config.json."""
    if storage == "fp8":
        blocks = {"weight_block_size": block} if block != TENSOR else {}
        return {"quant_method": "fp8", "activation_scheme": "dynamic", **blocks}
    if block in (TENSOR, CHANNEL):
        strategy = {"strategy": "tensor" if block == TENSOR else "channel"}
    elif block[0] == 1:
        strategy = {"strategy": "group", "group_size": block[1]}
    else:
        strategy = {"strategy": "block", "block_structure": block}
    weights = {"num_bits": 8, "type": "int" if dtype == INT8 else "float", "symmetric": True}
    group = {"targets": ["Linear"], "weights": weights | strategy | weight_fields}
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def _module_tensors(storage, values, grid, block):
    if storage == "fp8" and block == TENSOR:
        return {
            "weight": values,
            "weight_scale": grid.reshape(()),
            "input_scale": torch.tensor(0.1),
        }
    if storage == "fp8":
        return {"weight": values, "weight_scale_inv": grid}
    scale = {"weight_scale": grid.reshape(1) if block == TENSOR else grid}
    if storage != "pack-quantized":
        return {"weight": values, **scale}
    fours = F.pad(values.int() + 128, (0, -values.shape[1] % 4)).unflatten(1, (-1, 4))
    packed = (fours << torch.tensor([0, 8, 16, 24], dtype=torch.int32)).sum(-1, dtype=torch.int32)
    return {"weight_packed": packed, "weight_shape": torch.tensor(values.shape), **scale}

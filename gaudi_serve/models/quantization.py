"""8-bit weights: as checkpoints store them, and as they are made from wider ones at load."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaudi_serve.errors import StartupError
from gaudi_serve.models.tensors import FLOATS, Part, Tensors

DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}
SUPPORTED = "8-bit symmetric weights, in the compressed-tensors or fp8 format"
FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized")
STRATEGIES = (None, "tensor", "channel", "group", "block")
ROWS_AT_A_TIME = 256  # keeps the float32 copy in the processor's cache


class Matrix(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    scales: Tensor | None = None  # [outputs, groups]

    def widened(self) -> Tensor:
        if self.scales is None:
            return self.weight
        groups = self.weight.float().unflatten(1, (self.scales.shape[1], -1))
        return groups.mul_(self.scales[:, :, None]).flatten(1)


def stack(matrices: list[Matrix]) -> Matrix:
    """A copy of their rows, one matrix after another."""
    weights = [matrix.weight for matrix in matrices]
    scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
    if not scales or len({weight.dtype for weight in weights}) > 1:
        return Matrix(torch.cat([matrix.widened() for matrix in matrices]))
    num_groups = math.lcm(*(s.shape[1] for s in scales))
    scales = [s.repeat_interleave(num_groups // s.shape[1], dim=1) for s in scales]
    return Matrix(torch.cat(weights), torch.cat(scales))


def quantize(weight: Tensor, dtype: torch.dtype) -> Matrix:
    """Round to the nearest value, with one scale for each row."""
    result = torch.empty(weight.shape, dtype=dtype)
    scales = torch.empty(len(weight), 1)
    for start in range(0, len(weight), ROWS_AT_A_TIME):
        rows = slice(start, start + ROWS_AT_A_TIME)
        values = weight[rows].to(torch.float32, copy=True)
        scales[rows] = values.abs().amax(dim=1, keepdim=True).clamp(min=1e-20) / LARGEST[dtype]
        values /= scales[rows]
        result[rows] = values if dtype.is_floating_point else values.round_()
    return Matrix(result, scales)


@dataclass(frozen=True)
class Scheme:
    """What a quantised checkpoint declares. Each module's own tensors show if it follows that."""

    kinds: frozenset[str]  # keys of DTYPES
    blocks: tuple[tuple[int, int], ...]  # [rows, columns] that may share a scale

    def read(self, tensors: Tensors, part: Part) -> Matrix | None:
        """A view of the part, or None if its module was left unquantised."""
        module, shape, rows, columns = part
        dtypes = [DTYPES[kind] for kind in sorted(self.kinds)]
        if f"{module}.weight_g_idx" in tensors:
            raise _refusal(f"{module} has reordered groups (weight_g_idx)")
        if f"{module}.weight_packed" in tensors:
            packed_shape = (shape[0], math.ceil(shape[1] / 4))
            packed = tensors.view(f"{module}.weight_packed", packed_shape, [torch.int32])
            # Four values to a little-endian word, each with 128 added.
            stored = packed.view(torch.uint8)[rows, : shape[1]][:, columns]
            return Matrix((stored ^ 128).view(torch.int8), self._scales(tensors, part))
        weight = tensors.view(f"{module}.weight", shape, [*dtypes, *FLOATS])
        if weight.dtype in dtypes:
            return Matrix(weight[rows, columns], self._scales(tensors, part))
        if _scale_name(tensors, module) in tensors:
            raise _refusal(f"{module} has scales, but its weight is {weight.dtype}")
        return None

    def _scales(self, tensors: Tensors, part: Part) -> Tensor:
        name = _scale_name(tensors, part.module)
        stored = tensors.view(name, None).float()
        grid = stored.reshape(-1, 1) if stored.ndim < 2 else stored
        outputs, inputs = part.shape
        for height, width in (part.shape, (1, inputs), *self.blocks):
            if grid.shape == (math.ceil(outputs / height), math.ceil(inputs / width)):
                break
        else:
            raise StartupError(
                f"{name} has shape {list(stored.shape)}, which fits neither its weight's "
                f"{list(part.shape)} nor the blocks of quantization_config"
            )
        # Kernels take groups of one size, even where a share or the matrix ends within a block.
        start, stop, _ = part.columns.indices(inputs)
        group = stop - start if width >= inputs else math.gcd(width, start, stop)
        rows, groups = torch.arange(outputs)[part.rows], torch.arange(start, stop, group)
        return grid[rows // height][:, groups // width]


def _scale_name(tensors: Tensors, module: str) -> str:
    # Despite its name, weight_scale_inv multiplies the stored values too.
    name = f"{module}.weight_scale_inv"
    return name if name in tensors else f"{module}.weight_scale"


def read_scheme(config: dict[str, Any], wanted: str | None) -> Scheme | None:
    """The scheme in config.json, which must agree with the `quantization` setting."""
    declared = config.get("quantization_config") or config.get("compression_config")
    if not declared:
        return None
    method = declared.get("quant_method")
    if method == "fp8":
        height, width = declared.get("weight_block_size") or (128, 128)
        scheme = Scheme(frozenset({"fp8"}), ((height, width),))
    elif method == "compressed-tensors":
        scheme = _compressed_tensors(declared)
    else:
        raise _refusal(f"the checkpoint is quantised with {method or declared!r}")
    if any(size < 1 for block in scheme.blocks for size in block):
        raise _refusal(f"quantization_config has blocks of {scheme.blocks}")
    if wanted and scheme.kinds != {wanted}:
        stored = " and ".join(sorted(scheme.kinds))
        raise StartupError(f"the checkpoint is already {stored}: leave out quantization={wanted}")
    return scheme


def _compressed_tensors(declared: dict[str, Any]) -> Scheme:
    for field in ("transform_config", "moe_sparsity_config"):
        if declared.get(field):
            raise _refusal(f"quantization_config has a {field}")
    if (sparse := (declared.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _refusal(f"the weights are stored as {sparse!r}")
    kinds, blocks = set(), []
    for group in (declared.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        _check_weights(weights, group.get("format") or declared.get("format"))
        kinds.add("int8" if weights.get("type", "int") == "int" else "fp8")
        if block := weights.get("block_structure"):
            height, width = map(int, block.split("x") if isinstance(block, str) else block)
            blocks.append((height, width))
        elif (weights.get("group_size") or -1) > 0:  # -1 is a whole row
            blocks.append((1, weights["group_size"]))
    if not kinds:
        raise _refusal("quantization_config describes no quantised weights")
    return Scheme(frozenset(kinds), tuple(blocks))


def _check_weights(weights: dict[str, Any], storage: str | None) -> None:
    checks = {
        "num_bits": weights.get("num_bits", 8) == 8,
        "type": weights.get("type", "int") in ("int", "float"),
        "symmetric": weights.get("symmetric", True),
        "strategy": weights.get("strategy") in STRATEGIES,
        "actorder": weights.get("actorder") not in ("group", "dynamic", True),
    }
    for field, passed in checks.items():
        if not passed:
            raise _refusal(f"the weights are quantised with {field}={weights[field]!r}")
    if storage not in FORMATS:
        raise _refusal(f"the weights are stored as {storage!r}")


def _refusal(reason: str) -> StartupError:
    return StartupError(f"{reason}, but only unquantised weights work, or {SUPPORTED}")

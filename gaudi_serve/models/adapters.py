"""LoRA adapters in PEFT's format."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from gaudi_serve.errors import StartupError
from gaudi_serve.kernels.interface import LowRank
from gaudi_serve.models.architecture import Architecture
from gaudi_serve.models.files import Files
from gaudi_serve.models.tensors import NO_PICKLES, Part, Tensors

WEIGHTS = "adapter_model.safetensors"

# Any other field that is set turns on a variant of LoRA, perhaps one that is newer than this list.
APPLIED_FIELDS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "bias", "init_lora_weights"),
}
HARMLESS_FIELDS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "layers_pattern", "megatron_core"),
    *("eva_config", "qalora_group_size", "ensure_weight_tying", "runtime_config"),
}
# The others, such as PiSSA's and LoftQ's, also change the base model's weights.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora")


class Adapter:
    """One adapter's config: which projections it changes, at what rank and how strongly."""

    def __init__(self, name: str, source: str, architecture: Architecture) -> None:
        self.name = name
        self.files = Files(source, None, "adapter_config.json")
        config = self.files.config
        self._check(config)
        self.ranks = {
            module: _for_module(config.get("rank_pattern"), module, config["r"])
            for layer in range(architecture.num_layers)
            for module in architecture.projections(layer)
            if _is_target(config, module, layer)
        }
        if not self.ranks:
            raise self._refusal(f"targets {config['target_modules']}, of which the model has none")
        self.scales = {module: self._scale(module, rank) for module, rank in self.ranks.items()}

    def open(self) -> Tensors:
        path = self.files.find(WEIGHTS)
        if path is None:
            raise self.files.lacks(WEIGHTS, NO_PICKLES)
        tensors = Tensors.in_file(path, f"adapter {self.name!r}")
        applied = {name for module in self.ranks for name in _tensor_names(module)}
        if others := set(tensors.names) - applied:
            raise self._refusal(f"holds {min(others)}, which would not be applied")
        return tensors

    def _scale(self, module: str, rank: int) -> float:
        if not isinstance(rank, int) or rank < 1:
            raise StartupError(f"adapter {self.name!r} gives {module} the rank {rank!r}")
        config = self.files.config
        alpha = _for_module(config.get("alpha_pattern"), module, config["lora_alpha"])
        return alpha / (rank**0.5 if config.get("use_rslora") else rank)

    def _check(self, config: dict[str, Any]) -> None:
        plain = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": PLAIN_INITS}
        for field, value in config.items():
            is_variant = value and field not in APPLIED_FIELDS | HARMLESS_FIELDS
            if is_variant or value not in plain.get(field, [value]):
                raise self._refusal(f"sets {field}={value!r}")

    def _refusal(self, reason: str) -> StartupError:
        return StartupError(
            f"adapter {self.name!r} {reason}. Plain LoRA and rsLoRA work, on the attention and "
            "dense MLP projections; merge any other adapter into its base model"
        )


class AdapterWeights:
    """The weights of all adapters, stacked for the kernels."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self._adapters = [(adapter, adapter.open()) for adapter in adapters]
        # Each layer gets the same shapes, so that one graph serves them all.
        self._ranks: dict[str, int] = defaultdict(int)
        for adapter in adapters:
            for module, rank in adapter.ranks.items():
                self._ranks[_role(module)] = max(self._ranks[_role(module)], rank)

    def low_rank(self, parts: list[Part]) -> LowRank | None:
        """For the parts' rows, one after another. Each module has its own stretch of the rank."""
        if not any(self._ranks[_role(part.module)] for part in parts):
            return None
        modules = [list(group) for _, group in groupby(parts, lambda part: part.module)]
        downs, ups = [], []
        for adapter, tensors in self._adapters:
            pairs = [self._pair(adapter, tensors, module_parts) for module_parts in modules]
            downs.append(torch.cat([down for down, _ in pairs]))
            ups.append(torch.block_diag(*[up for _, up in pairs]))
        return LowRank(down=torch.stack(downs), up=torch.stack(ups))

    def _pair(self, adapter: Adapter, tensors: Tensors, parts: list[Part]) -> tuple[Tensor, Tensor]:
        """One adapter's down and up matrices, for these parts of one module."""
        module, (outputs, inputs), _, columns = parts[0]
        padded_rank = self._ranks[_role(module)]
        down, up = torch.zeros(padded_rank, inputs), torch.zeros(outputs, padded_rank)
        if rank := adapter.ranks.get(module):
            down_name, up_name = _tensor_names(module)
            down[:rank] = tensors.view(down_name, (rank, inputs))
            up[:, :rank] = tensors.view(up_name, (outputs, rank)).float() * adapter.scales[module]
        # One product serves every adapter, so a NaN would reach the others' requests too.
        if not (down.isfinite().all() and up.isfinite().all()):
            raise StartupError(f"adapter {adapter.name!r} has non-finite weights for {module}")
        return down[:, columns], torch.cat([up[part.rows] for part in parts])


def _tensor_names(module: str) -> tuple[str, str]:
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


def _role(module: str) -> str:
    return re.sub(r"\.\d+\.", ".", module, count=1)


def _is_target(config: dict[str, Any], module: str, layer: int) -> bool:
    targets, layers = config["target_modules"], config.get("layers_to_transform")
    if _matches(config.get("exclude_modules") or [], module):
        return False
    if targets == "all-linear" or (isinstance(targets, list) and module in targets):
        return True
    layers = [layers] if isinstance(layers, int) else layers
    return _matches(targets, module) and (not layers or layer in layers)


def _matches(pattern_or_endings: str | list[str], module: str) -> bool:
    if isinstance(pattern_or_endings, str):
        return bool(re.fullmatch(pattern_or_endings, module))
    return any(f".{module}".endswith(f".{ending}") for ending in pattern_or_endings)


def _for_module(by_pattern: dict[str, Any] | None, module: str, default: Any) -> Any:
    matching = (v for p, v in (by_pattern or {}).items() if re.fullmatch(rf"(.*\.)?({p})", module))
    return next(matching, default)

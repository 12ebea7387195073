"""Settings that say which model to load."""

from typing import Any, Literal

from pydantic import Field, field_validator

from gaudi_serve.config.base import SettingsGroup


class ModelSettings(SettingsGroup):
    model: str = Field(min_length=1)
    """A name on the Hugging Face Hub, or a folder."""

    revision: str | None = Field(default=None, min_length=1)
    """A branch, tag or commit of the model on the Hub. Default: main."""

    max_model_len: int | None = Field(default=None, ge=2)
    """The most tokens in a request, prompt and output together. Default: the model's own limit."""

    quantization: Literal["fp8", "int8"] | None = None
    """Store the layers' weights in 8 bits: fp8 or int8. A quantised checkpoint needs no flag."""

    lora_modules: dict[str, str] = {}
    """A LoRA adapter in PEFT's format, as NAME=PATH; repeat for more. A request's `model` picks
    one by its name. PATH is a folder or a name on the Hub."""

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _split_pairs(cls, value: Any) -> Any:
        if not isinstance(value, str | list | tuple):
            return value
        paths = {}
        for pair in [value] if isinstance(value, str) else value:
            name, _, path = str(pair).partition("=")
            if name in paths:
                raise ValueError(f"two adapters are named {name!r}")
            paths[name] = path
        return paths

    @field_validator("lora_modules")
    @classmethod
    def _sort_by_name(cls, paths: dict[str, str]) -> dict[str, str]:
        for name, path in paths.items():
            if not name or not path:
                raise ValueError(f"write an adapter as NAME=PATH, not {name or path!r}")
        # Requests name an adapter by its index, which every process must agree on.
        return dict(sorted(paths.items()))

"""An LLM serving cluster for Intel Gaudi, which also runs on CPU and CUDA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gaudi_serve.frontend.params import SamplingParams
    from gaudi_serve.pipeline import Pipeline

__all__ = ["Pipeline", "SamplingParams"]

_MODULES = {"Pipeline": "gaudi_serve.pipeline", "SamplingParams": "gaudi_serve.frontend.params"}


def __getattr__(name: str) -> Any:
    # Lazy, since Gaudi's environment must be set before anything imports torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)

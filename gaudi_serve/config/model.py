"""Settings that say which model to load."""

from pydantic import Field

from gaudi_serve.config.base import SettingsGroup


class ModelSettings(SettingsGroup):
    model: str = Field(min_length=1)
    """A name on the Hugging Face Hub, or a folder."""

    max_model_len: int | None = Field(default=None, ge=2)
    """The most tokens in a request, prompt and output together. Default: the model's own limit."""

"""Settings of the text and HTTP interfaces."""

from gaudi_serve.config.base import SettingsGroup


class TextSettings(SettingsGroup):
    pass


class ApiSettings(SettingsGroup):
    served_model_name: str | None = None
    """The model's name in requests and metrics. Default: the `model` setting."""

"""Settings of the text and HTTP interfaces."""

from pydantic import PositiveInt

from gaudi_serve.config.base import SettingsGroup


class TextSettings(SettingsGroup):
    chat_template: str | None = None
    """A Jinja chat template, or the file that holds one. Default: the model's own."""


class NameSettings(SettingsGroup):
    served_model_name: str | None = None
    """The model's name in requests and metrics. Default: the `model` setting."""


class ApiSettings(NameSettings):
    max_body_bytes: PositiveInt = 8 * 2**20
    """The size of the largest request body."""

    allowed_origins: tuple[str, ...] = ()
    """Origins whose web pages may call the API from a browser, or * for all. Default: none."""

"""Settings of the text and HTTP interfaces."""

from typing import Annotated

from pydantic import Field, PositiveInt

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

    max_token_hold_s: Annotated[float, Field(ge=0, le=1)] | None = None
    """How long a busy ingress may hold a stream's token, to send it with the next ones. That leaves
    more of the cores to a model that runs on them. Default: 0.05 on a CPU, and 0 on a card."""

    allowed_origins: tuple[str, ...] = ()
    """Origins whose web pages may call the API from a browser, or * for all. Default: none."""

"""What every group of settings has in common."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from gaudi_serve.errors import StartupError


class SettingsGroup(BaseModel):
    """A field's docstring is its help text, on the command line and in the manual."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False
    )

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """Validate flags, YAML or keyword arguments, naming each key that is wrong."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            # Pydantic's own text quotes the input, which may hold an API key.
            raise StartupError("; ".join(map(_describe, error.errors()))) from None


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"unknown setting {key!r}"
    message: str = problem["msg"].removeprefix("Value error, ")
    return f"setting {key!r}: {message}" if key else message

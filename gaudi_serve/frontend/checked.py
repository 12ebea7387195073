"""The base of everything that a user sends."""

from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from gaudi_serve.errors import InvalidRequestError

_Item = TypeVar("_Item")
# Validation holds the GIL, so a million bad items must make one error, and at once.
Items = Annotated[list[_Item], Field(fail_fast=True)]
Many = Annotated[Items[_Item], Field(max_length=16384)]
MAX_KEYS = 4096


class Checked(BaseModel):
    """Null means omitted. A field's docstring is its description in the OpenAPI schema."""

    model_config = ConfigDict(use_attribute_docstrings=True, allow_inf_nan=False)

    # Fields that other servers know, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if len(values) > MAX_KEYS:
            raise ValueError(f"an object may have at most {MAX_KEYS} keys")
        given = {name: value for name, value in values.items() if value is not None}
        for name, value in given.items():
            if type(value) is dict and len(value) > MAX_KEYS:
                raise InvalidRequestError(f"it may have at most {MAX_KEYS} keys", name[:64])
        for name in given.keys() & cls.unsupported:
            if given.pop(name) not in cls.unsupported[name]:
                raise InvalidRequestError("this is not supported", name)
        return given

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Validate, raising InvalidRequestError with the name of the field that is wrong."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = max(error.errors(include_input=False), key=_relevance)
        path = _path(values, problem["loc"], is_missing=problem["type"] == "missing")
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, InvalidRequestError) and cause.field:
            path.append(cause.field)
        field = ".".join(path)
        reason = problem["msg"].removeprefix("Value error, ")
        raise InvalidRequestError(f"{field}: {reason}" if field else reason, field or None)


def invalid(field: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field}: {reason}", field)


def _relevance(problem: Any) -> tuple[bool, int]:
    """Of a union's members, the one that got furthest is the one that was meant."""
    return problem["type"] == "too_long", len(problem["loc"])


def _path(value: Any, location: tuple[int | str, ...], is_missing: bool) -> list[str]:
    """Pydantic's location, less the steps that name a member of a union."""
    path = []
    for step in location:
        try:
            value = value[step]
        except (LookupError, TypeError):
            continue
        path.append(str(step)[:64])
    return [*path, str(location[-1])] if is_missing else path

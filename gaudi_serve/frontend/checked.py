"""The base of everything that a user sends."""

from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from gaudi_serve.errors import InvalidRequestError

_Item = TypeVar("_Item")
Many = Annotated[list[_Item], Field(fail_fast=True)]  # a million bad items make one error


class Checked(BaseModel):
    """Null means omitted. A field's docstring is its description in the OpenAPI schema."""

    model_config = ConfigDict(use_attribute_docstrings=True, allow_inf_nan=False)

    # Fields that other servers know, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {name: value for name, value in values.items() if value is not None}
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
            # Of a union's members, the one that got furthest is the one that was meant.
            problem = max(error.errors(include_input=False), key=lambda one: len(one["loc"]))
        path = _path(values, problem["loc"], is_missing=problem["type"] == "missing")
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, InvalidRequestError) and cause.field:
            path.append(cause.field)
        field = ".".join(path)
        reason = problem["msg"].removeprefix("Value error, ")
        raise InvalidRequestError(f"{field}: {reason}" if field else reason, field or None)


def invalid(field: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field}: {reason}", field)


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

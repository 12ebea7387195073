"""Turns a group of settings into command-line flags, so that each setting is declared once."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from gaudi_serve.config.base import SettingsGroup

Command = Callable[..., None]


def setting_flags(
    group: type[SettingsGroup], only: Collection[str] | None = None
) -> Callable[[Command], Command]:
    """Add a flag for each setting that the command does not itself take.

    The command's `**settings` receives the flags that were given, as text for `group.parse`.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        flags = {
            name: _flag(name, field)
            for name, field in group.model_fields.items()
            if name not in signature.parameters and (only is None or name in only)
        }

        @wraps(command)
        def with_flags(**values: Any) -> None:
            command(**{k: v for k, v in values.items() if k not in flags or v is not None})

        parameters = [*own, *flags.values()]
        with_flags.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {p.name: p.annotation for p in parameters}
        return with_flags

    return decorate


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    kind: Any = str
    if field.annotation in (bool, bool | None):
        kind = bool
    elif get_origin(field.annotation) in (list, tuple, dict):
        kind = list[str]
    is_choice = get_origin(field.annotation) is Literal
    option = typer.Option(
        help=" ".join((field.description or "").split()),
        metavar="|".join(get_args(field.annotation)) if is_choice else "VALUE",
        show_default=str(field.default) if field.default and not field.is_required() else False,
        rich_help_panel="Settings",
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )

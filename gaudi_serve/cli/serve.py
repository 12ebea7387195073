"""`gaudi-serve serve`."""

import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from gaudi_serve.cli.flags import setting_flags
from gaudi_serve.config import ServerSettings


@setting_flags(ServerSettings)
def serve(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face Hub, or a folder.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(help="A key that clients may use; repeat for more. Or: GAUDI_SERVE_API_KEY."),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(help="Join this Ray cluster, from one of its nodes. Default: a private one."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The Serve application's name. Default: gaudi-serve-PORT.")
    ] = None,
    **values: Any,
) -> None:
    """Serve a model over OpenAI's API."""
    from gaudi_serve.cluster.api_keys import checked_keys, gather_keys
    from gaudi_serve.cluster.embedded import confine_ray
    from gaudi_serve.cluster.listening import reserve
    from gaudi_serve.logs import set_up_logging

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` ignores it
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if Path(model).is_dir():  # replicas on a joined cluster have another working directory
        values.setdefault("served_model_name", model)
        model = str(Path(model).absolute())
    settings = ServerSettings.parse({"model": model, **values})
    set_up_logging(settings.log_format, settings.log_level)
    keys = gather_keys(checked_keys(api_key, "--api-key") if api_key else [], settings.api_key_file)
    settings = settings.model_copy(update={"api_key_file": None})
    with reserve(host, port) as endpoint:
        if not address:
            confine_ray()
        from gaudi_serve.cluster.launch import launch

        launch(settings, keys, endpoint, address, name or f"gaudi-serve-{endpoint.port}")

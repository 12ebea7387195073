"""The command line. Commands import what is heavy only when they run, so `--help` is quick."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from gaudi_serve.cli.batch import batch
from gaudi_serve.cli.bench import bench
from gaudi_serve.cli.buckets import buckets
from gaudi_serve.cli.chat import chat
from gaudi_serve.cli.doctor import doctor
from gaudi_serve.cli.serve import serve
from gaudi_serve.errors import InvalidRequestError, StartupError
from gaudi_serve.kernels.registry import DeviceError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(chat)
app.command()(batch)
app.command()(bench)
app.command()(buckets)
app.command()(doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gaudi-serve {version('gaudi-serve')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve language models on Intel Gaudi, CUDA or a CPU."""


def main() -> None:
    try:
        app(prog_name="gaudi-serve")
    except (StartupError, DeviceError, InvalidRequestError) as error:
        sys.exit(f"error: {error}")

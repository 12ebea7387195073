"""The Ray Serve application. A Serve config imports `gaudi_serve.cluster:build_app`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application


def build_app(args: dict[str, Any]) -> "Application":
    """The application behind Serve's proxy, from the settings under a config's `args`."""
    # Imported late, since embedded Ray sets its environment before Ray is imported.
    from gaudi_serve.cluster.application import build_from_args

    return build_from_args(args)

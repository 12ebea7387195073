"""`gaudi-serve doctor`."""

import platform
from collections.abc import Iterable
from importlib.metadata import entry_points, version
from typing import Annotated, Any

import typer

from gaudi_serve.cli.flags import setting_flags
from gaudi_serve.config.worker import WorkerSettings
from gaudi_serve.kernels.registry import ENTRY_POINT_GROUP, Finding, find_device

_PACKAGES = ("gaudi-serve", "torch", "transformers", "ray")


@setting_flags(WorkerSettings, only=("device", "dtype"))
def doctor(
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Compare the device with the portable kernels.")
    ] = False,
    **values: Any,
) -> None:
    """Check versions, cards and caches, and print a report for a bug. Exits with 1 on a problem."""
    settings = WorkerSettings.parse(values)
    name, plugin = find_device(settings.device)
    python = Finding("python", f"{platform.python_version()} on {platform.platform()}")
    _report("Software", [python, *(Finding(package, version(package)) for package in _PACKAGES)])
    if settings.device == "auto":
        _report_absent_devices()
    is_sound = _report(f"Device {name}", [Finding("count", str(plugin.count())), *plugin.examine()])
    if is_sound and self_test:
        plugin.prepare()
        from gaudi_serve.doctor.self_test import self_test as run

        dtype = settings.dtype_name
        is_sound = _report(f"Self-test in {dtype}", run(plugin.load(), dtype))
    print("No problem found." if is_sound else "There are problems: see above.")
    raise typer.Exit(0 if is_sound else 1)


def _report_absent_devices() -> None:
    names = sorted(entry_points(group=ENTRY_POINT_GROUP).names)
    absent = [name for name in names if not find_device(name)[1].count()]
    if absent:
        _report("Not found", [Finding(n, f"see `gaudi-serve doctor --device {n}`") for n in absent])


def _report(title: str, findings: Iterable[Finding]) -> bool:
    """Print each finding as it comes. Returns whether none is a problem."""
    print(title)
    is_sound = True
    for name, value, problem in findings:
        print(f"  {name:<30}{value}", flush=True)
        if problem:
            print(f"    PROBLEM: {problem}", flush=True)
            is_sound = False
    print()
    return is_sound

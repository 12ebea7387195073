"""Draws tokens per second by workload and server."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

OURS, PEERS, INK = "#1d6fdc", "#aab3c0", "#24292f"


def draw(
    speeds: dict[str, dict[str, float]], rooflines: dict[str, float], title: str, path: Path
) -> None:
    """`speeds` is by workload and then by server, ours first."""
    figure = Figure(figsize=(2.1 * len(speeds) + 1, 2.3), layout="constrained")
    figure.suptitle(title, fontsize=10, color=INK)
    panels = figure.subplots(1, len(speeds), sharey=True, squeeze=False)[0]
    for panel, (workload, by_server) in zip(panels, speeds.items(), strict=True):
        ours, *peers = by_server.values()
        bars = panel.barh(list(by_server), [ours, *peers], color=[OURS] + [PEERS] * len(peers))
        panel.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9, color=INK)
        panel.axvline(rooflines[workload], color=INK, linestyle=":", linewidth=0.8)
        ratio = f": {ours / max(peers):.1f}x" if peers else ""
        panel.set_title(workload + ratio, fontsize=10, color=INK, loc="left")
        panel.set(xticks=[], xlim=(0, 1.3 * max(ours, *peers, rooflines[workload])))
        panel.spines[:].set_visible(False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()
    with rc_context({"svg.hashsalt": "gaudi-serve"}):
        figure.savefig(path, metadata={"Date": None})

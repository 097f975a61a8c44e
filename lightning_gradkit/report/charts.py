"""The report's chart. This module is imported only where matplotlib is installed."""

import io
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from lightning_gradkit.report.history import History
from lightning_gradkit.report.summary import CAUSES

MARKS = {
    "overflow": "#8a8a8a",
    "nonfinite": "#c62828",
    "spike": "#ef6c00",
    "out_of_memory": "#6a1b9a",
    "empty": "#00838f",
}
# Text stays text in the SVG, and a `$` in a module's name is no formula.
STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "text.usetex": False, "font.size": 9}
PLAIN = FuncFormatter(lambda value, _: f"{value:g}")


def draw(history: History) -> str:
    """The heatmap, the norm, the loss scale and the events over one axis of steps, as an SVG element."""
    events = {f"skipped: {CAUSES[cause]}": (history.total(cause), colour) for cause, colour in MARKS.items()}
    events["memory ran out"] = (history.total("oom"), MARKS["out_of_memory"])
    events = {name: event for name, event in events.items() if event[0].any()}
    panels = [(_heatmap, max(1.2, 0.2 * len(history.groups))), (_norm, 2.0)]
    if np.isfinite(history.peak("scale")).any():
        panels.append((_scale, 1.0))
    if events:
        panels.append((lambda axes, history: _events(axes, history, events), 0.15 + 0.2 * len(events)))

    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # missing glyphs, which the browser draws, and axes without data
        heights = [height for _, height in panels]
        figure = Figure(figsize=(10.5, sum(heights) + 0.4 * len(panels) + 0.3), layout="constrained")
        column: Any = figure.subplots(len(panels), sharex=True, height_ratios=heights)
        for axes, (panel, _) in zip(column, panels, strict=True):
            panel(axes, history)
            axes.spines[["top", "right"]].set_visible(False)
        column[-1].set_xlabel("optimizer step" + (f" ({history.width} to a column)" if history.width > 1 else ""))
        column[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = buffer.getvalue()
    return svg[svg.index("<svg") :]


def _log_axis(axis: Any) -> None:
    axis.set_major_formatter(PLAIN)
    low, high = sorted(axis.get_view_interval())
    axis.set_minor_formatter(PLAIN if high < 8 * low else NullFormatter())


def _heatmap(axes: Any, history: History) -> None:
    values = np.ma.masked_where(~(history.group_peaks.T > 0), history.group_peaks.T)
    axes.set_title("Gradient norm by block (largest in each column)", loc="left")
    if not values.count():
        return
    span = (history.origin - 0.5, history.origin + history.used * history.width - 0.5, len(history.groups) - 0.5, -0.5)
    # One huge spike takes the top colour and leaves the range to the rest.
    scale = LogNorm(values.min(), max(np.quantile(values.compressed(), 0.998), 1.01 * values.min()))
    image = axes.imshow(values, aspect="auto", interpolation="none", extent=span, norm=scale, cmap="viridis")
    names = [name if len(name) <= 44 else f"...{name[-41:]}" for name in history.groups]
    axes.set_yticks(range(len(names)), labels=names)
    _log_axis(axes.figure.colorbar(image, ax=axes, pad=0.01, aspect=12).ax.yaxis)


def _norm(axes: Any, history: History) -> None:
    axes.set_title("Gradient norm before clipping", loc="left")
    if history.width > 1:
        axes.plot(history.steps, history.peak("norm"), color="#9ecae1", linewidth=0.8, label="largest")
    axes.plot(
        history.steps, history.mean_norms, color="#1565c0", linewidth=1, label="mean" if history.width > 1 else "norm"
    )
    if np.isfinite(history.peak("limit")).any():
        axes.plot(
            history.steps, history.peak("limit"), color="#c62828", linestyle="--", linewidth=1, label="clip threshold"
        )
    if (history.peak("norm") > 0).any():
        axes.set_yscale("log")
        _log_axis(axes.yaxis)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=3, frameon=False, borderaxespad=0)


def _scale(axes: Any, history: History) -> None:
    axes.set_title("Loss scale", loc="left")
    axes.step(history.steps, history.peak("scale"), where="post", color="#2e7d32", linewidth=1)
    if (history.peak("scale") > 0).any():
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda scale, _: f"2^{np.log2(scale):.0f}"))


def _events(axes: Any, history: History, events: dict[str, tuple[np.ndarray, str]]) -> None:
    axes.set_title("Events", loc="left")
    for row, (counts, colour) in enumerate(events.values()):
        axes.vlines(history.steps[counts > 0], row - 0.35, row + 0.35, color=colour, linewidth=1.5)
    axes.set_yticks(range(len(events)), labels=list(events))
    axes.set_ylim(len(events) - 0.5, -0.5)

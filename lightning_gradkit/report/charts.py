"""The report's charts. This module is imported only where matplotlib is installed."""

import io
import math
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from lightning_gradkit.report.history import History
from lightning_gradkit.report.run import CAUSES, Track, label
from lightning_gradkit.report.series import EVENT, RATE, RMS, ZEROS, Series

SKIP_COLOURS = {
    "overflow": "#8a8a8a",
    "nonfinite": "#c62828",
    "spike": "#ef6c00",
    "out_of_memory": "#6a1b9a",
    "empty": "#00838f",
}
LINE, PALE, LIMIT, ROLLBACK = "#1565c0", "#9ecae1", "#c62828", "#2e7d32"
# Text stays text in the SVG, and a `$` in a module's name is no formula.
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1,
}
# In inches. The layout is by hand, because matplotlib's own takes longer than all the drawing.
WIDTH, RIGHT, GAP, ROW, LETTER = 9.0, 0.8, 0.42, 0.17, 0.078
MOST_LABELS, LONGEST_LABEL = 48, 40

# The style and the filter of warnings are the whole process's.
_DRAWING = threading.Lock()


class Panel(NamedTuple):
    """A chart over the axis of steps. `labels` are the names of its rows, which need room on the left."""

    title: str
    height: float
    fill: Callable[[Axes], None]
    labels: Sequence[str] = ()


class Marks(NamedTuple):
    name: str
    steps: np.ndarray
    colour: str


def draw(track: Track) -> str:
    """One optimizer's loss, events, rate, gradients and loss scale, and the activations, as an SVG element."""
    history, curves, marks = track.history, track.run.curves, _marks(track)
    panels = []
    if track.losses is not None:
        panels.append(Panel("Loss", 1.9, partial(_loss, track, track.losses, marks)))
    if marks:
        panels.append(Panel("Events", 0.05 + ROW * len(marks), partial(_events, marks), [each.name for each in marks]))
    if (rates := curves.of(RATE).get(track.suffix)) is not None and rates.varies:
        panels.append(Panel("Learning rate", 0.8, partial(_rate, rates)))
    panels.append(Panel("Gradient norm before clipping", 1.5, partial(_norm, history)))
    span = (history.origin - 0.5, history.origin + max(history.used, 1) * history.width - 0.5)
    panels += _heatmap("Gradient norm by block (largest in each column)", history.groups, history.group_peaks.T, span)
    if track.suffix == next(iter(track.run.histories)):
        panels += _heatmap("Activation RMS", *_grid(curves.of(RMS), span), span)
        if any(series.peaks.max() > 0.01 for series in curves.of(ZEROS).values()):
            panels += _heatmap("Activations that are zero", *_grid(curves.of(ZEROS), span), span, is_share=True)
    if (history.peak("scale") > 0).any():
        panels.append(Panel("Loss scale", 0.8, partial(_scale, history)))
    return _svg(panels, "optimizer step" + (f" ({history.width} to a column)" if history.width > 1 else ""))


def compare(tracks: Sequence[Track]) -> str:
    """The losses and the gradient norms of several runs, on shared axes."""
    titles = _told_apart([track.run.title for track in tracks], 70)
    names = [title + label(track.suffix) for title, track in zip(titles, tracks, strict=True)]
    losses = {i: (track.losses.steps, track.losses.means) for i, track in enumerate(tracks) if track.losses is not None}
    norms = {i: (track.history.steps, track.history.mean_norms) for i, track in enumerate(tracks)}
    panels = [Panel("", ROW * len(names), partial(_key, names))]
    panels += [Panel("Loss", 2.2, partial(_lines, losses))] if losses else []
    return _svg([*panels, Panel("Gradient norm before clipping", 1.7, partial(_lines, norms))], "optimizer step")


def _svg(panels: Sequence[Panel], x_label: str) -> str:
    left = 0.2 + LETTER * max([8, *(len(name) for panel in panels for name in panel.labels)])
    height = sum(panel.height + GAP for panel in panels) + 0.4
    with _DRAWING, matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        # Missing glyphs, which the browser draws, and axes without data.
        warnings.filterwarnings("ignore", module=rf"matplotlib|numpy|{__name__}")
        figure, top = Figure(figsize=(WIDTH, height)), height + 0.1
        for panel in panels:
            top -= GAP + panel.height
            box = (left / WIDTH, top / height, 1 - (left + RIGHT) / WIDTH, panel.height / height)
            axes = figure.add_axes(box, sharex=figure.axes[0] if figure.axes else None, title=panel.title)
            axes.tick_params(labelbottom=panel is panels[-1])
            panel.fill(axes)
            if panel.labels:
                every = math.ceil(len(panel.labels) / MOST_LABELS)
                axes.set_yticks(range(0, len(panel.labels), every), labels=panel.labels[::every])
                axes.set_ylim(len(panel.labels) - 0.5, -0.5)
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = buffer.getvalue()
    return svg[svg.index("<svg") :]


def _marks(track: Track) -> list[Marks]:
    history, events = track.history, track.run.curves.of(EVENT)
    marks = [
        Marks(f"skipped: {CAUSES[cause]}", history.steps[history.total(cause) > 0], colour)
        for cause, colour in SKIP_COLOURS.items()
    ]
    marks.append(Marks("memory ran out", history.steps[history.total("oom") > 0], SKIP_COLOURS["out_of_memory"]))
    counted = {"split_batches": ("batch split", "#ab47bc"), "bad_samples": ("bad samples dropped", "#8d6e63")}
    marks += [Marks(name, events[key].steps, colour) for key, (name, colour) in counted.items() if key in events]
    marks.append(Marks("rolled back", np.array([each["step"] for each in track.run.stats.rollbacks]), ROLLBACK))
    return [each for each in marks if len(each.steps)]


def _loss(track: Track, losses: Series, marks: Sequence[Marks], axes: Axes) -> None:
    if losses.counts.max() > 1:
        axes.plot(losses.steps, losses.peaks, color=PALE, linewidth=0.8, label="largest")
    name = "mean" if losses.counts.max() > 1 else None
    axes.plot(losses.steps, losses.means, color=LINE, marker="." if len(losses) == 1 else "", label=name)
    for index, jump in enumerate(track.run.stats.rollbacks):
        name = None if index else "undone by a rollback"
        axes.axvspan(jump["restored_step"], jump["step"], color=ROLLBACK, alpha=0.15, linewidth=0, label=name)
    for each in marks:
        if len(each.steps) <= 30:  # more would hide the curve, and the panel of events has them all
            heights = np.interp(each.steps, losses.steps, losses.means)
            axes.plot(each.steps, heights, "o", color=each.colour, markersize=4)
    _fit_scale(axes, np.concatenate([losses.means, losses.peaks]))
    _legend(axes)


def _events(marks: Sequence[Marks], axes: Axes) -> None:
    for row, each in enumerate(marks):
        # One line with gaps is far smaller in SVG than an element for each mark.
        heights = np.tile([row - 0.35, row + 0.35, np.nan], len(each.steps))
        axes.plot(each.steps.repeat(3), heights, color=each.colour, linewidth=1.5, solid_capstyle="butt")


def _rate(rates: Series, axes: Axes) -> None:
    axes.plot(rates.steps, rates.peaks, color="#455a64")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_locator(MaxNLocator(3))
    axes.yaxis.set_major_formatter("{x:g}")


def _norm(history: History, axes: Axes) -> None:
    if history.width > 1:
        axes.plot(history.steps, history.peak("norm"), color=PALE, linewidth=0.8, label="largest")
    axes.plot(*_finite(history.steps, history.mean_norms), color=LINE, label="mean" if history.width > 1 else "norm")
    if np.isfinite(history.peak("limit")).any():
        axes.plot(*_finite(history.steps, history.peak("limit")), "--", color=LIMIT, label="clip threshold")
    if (history.peak("norm") > 0).any():
        axes.set_yscale("log")
        _log_ticks(axes.yaxis)
    _legend(axes)


def _scale(history: History, axes: Axes) -> None:
    axes.step(*_finite(history.steps, np.log2(history.peak("scale"))), where="post", color="#455a64")
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter("2^{x:.0f}")


def _grid(named: Mapping[str, Series], span: tuple[float, float]) -> tuple[list[str], np.ndarray]:
    """The names, and for each the nearest reading at evenly spaced steps."""
    steps = np.linspace(*span, 256)
    rows = [each.means[np.searchsorted((each.steps[1:] + each.steps[:-1]) / 2, steps)] for each in named.values()]
    return list(named), np.array(rows)


def _heatmap(
    title: str, names: Sequence[str], values: np.ndarray, span: tuple[float, float], *, is_share: bool = False
) -> list[Panel]:
    shown = np.ma.masked_where(~(np.isfinite(values) & ((values > 0) | is_share)), values)
    if not shown.count():
        return []
    # One huge spike takes the top colour and leaves the range to the rest.
    scale = LogNorm(shown.min(), max(np.quantile(shown.compressed(), 0.998), 1.01 * shown.min()))

    def fill(axes: Axes) -> None:
        colours: Any = {"norm": Normalize(0, 1), "cmap": "cividis"} if is_share else {"norm": scale, "cmap": "viridis"}
        extent = (*span, len(names) - 0.5, -0.5)
        image = axes.imshow(shown, aspect="auto", interpolation="none", extent=extent, **colours)
        bar = axes.figure.colorbar(image, cax=axes.inset_axes((1.012, 0, 0.016, 1))).ax.yaxis
        if is_share:
            bar.set_major_formatter(PercentFormatter(1))
        else:
            _log_ticks(bar)

    return [Panel(title, max(0.7, ROW * min(len(names), MOST_LABELS)), fill, [_short(name) for name in names])]


def _key(names: Sequence[str], axes: Axes) -> None:
    axes.set_axis_off()
    lines = [axes.plot([], [], color=f"C{index}", linewidth=2)[0] for index in range(len(names))]
    # A label that begins with an underscore would be left out.
    axes.legend(lines, [f" {name}" for name in names], loc="lower left", frameon=False, borderaxespad=0, borderpad=0)


def _lines(lines: Mapping[int, tuple[np.ndarray, np.ndarray]], axes: Axes) -> None:
    for index, (steps, values) in lines.items():
        axes.plot(*_finite(steps, values), color=f"C{index}")
    _fit_scale(axes, np.concatenate([_finite(*line)[1] for line in lines.values()]))


def _finite(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Optimizers that take turns have a value only at every other step, and lone points draw no line."""
    return steps[np.isfinite(values)], values[np.isfinite(values)]


def _fit_scale(axes: Axes, values: np.ndarray) -> None:
    if len(values) and values.min() >= 0 and values.any() and values.max() > 10 * values[values > 0].min():
        axes.set_yscale("log")
        _log_ticks(axes.yaxis)


def _log_ticks(axis: Axis) -> None:
    low, high = sorted(axis.get_view_interval())
    axis.set_major_locator(
        MaxNLocator(4) if high < 8 * low else LogLocator(subs=(1, 3) if high < 200 * low else (1,), numticks=5)
    )
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


def _legend(axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=3, frameon=False, borderaxespad=0)


def _told_apart(paths: Sequence[str], longest: int) -> list[str]:
    """Long ones lose the folders and names that all of them have."""
    parts = [path.split("/") for path in paths]
    if max(map(len, paths)) > longest and len(set(paths)) > 1:
        shared = set(parts[0]).intersection(*parts)
        parts = [[part for part, _ in groupby("..." if part in shared else part for part in each)] for each in parts]
    return [_short("/".join(each), longest) for each in parts]


def _short(name: str, longest: int = LONGEST_LABEL) -> str:
    return name if len(name) <= longest else f"...{name[3 - longest :]}"

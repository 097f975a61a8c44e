"""The report as one HTML page that needs no other file and runs no script."""

import re
import time
from collections.abc import Iterable, Sequence
from html import escape

from lightning_gradkit.report.findings import findings
from lightning_gradkit.report.history import History
from lightning_gradkit.report.run import Run, Track, label
from lightning_gradkit.report.series import ACTIVATION, LARGEST, RMS, ZEROS
from lightning_gradkit.report.summary import rows

MOST_EVENTS_SHOWN = 20
# How often a browser looks for a newer page, at the least and at the most, in seconds.
RELOAD = (5, 60)

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2329; background: #fff; max-width: 960px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: break-word }
body.several { max-width: 1900px } .several > svg { max-width: 960px }
.runs { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(600px, 100%), 1fr)); gap: 0 2.5em }
.runs section { display: grid; grid: subgrid / minmax(0, 1fr); grid-row: span 3 }
h1 { font-size: 1.5em } h2 { font-size: 1.1em; margin: 1.5em 0 .4em }
h2.run { font-size: 1.3em; border-bottom: 2px solid #1d2329 }
table { border-collapse: collapse } th, .status { color: #56606b } th { font-weight: 600 }
td, th { padding: .2em 1.4em .2em 0; text-align: left; vertical-align: top; border-bottom: 1px solid #e4e7eb }
td { max-width: 32em } :is(td, th):last-child { padding-right: 0 }
.numbers :is(td, th):not(:first-child) { text-align: right }
.findings { list-style: none; padding: 0; margin: 0 }
.findings li, .healthy { margin: .3em 0; padding: .35em .7em; border-left: 4px solid #ef6c00; background: #fff6ec }
.findings strong { display: block; font-weight: 600 } code { font-size: .92em }
.healthy { border-color: #2e7d32; background: #eff8f0 }
.scroll { overflow-x: auto } svg { width: 100%; height: auto; overflow: visible }
@media (max-width: 560px) { body { padding: 0 .6em } table { font-size: 13px } svg text { font-size: 11px !important } }
"""


def render(runs: Sequence[Run], refresh_seconds: float | None = None) -> bytes:
    """One run, or several side by side. The page of a run that is still going reloads itself."""
    title = escape("Gradient report: " + " | ".join(run.title for run in runs))
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    if len(runs) > 1:
        body = f'<body class="several"><h1>Gradient report: {len(runs)} runs</h1>\n{_side_by_side(runs)}'
    else:
        (run,) = runs
        status = ""
        if run.is_live:
            seconds = min(max(refresh_seconds or 0, RELOAD[0]), RELOAD[1])
            head += f'<meta http-equiv="refresh" content="{seconds:.0f}">'
            status = f'<p class="status">Still running at {escape(time.strftime("%Y-%m-%d %H:%M:%S %Z"))}.</p>'
        parts = [status, _findings(run), _section("Summary", _table((), rows(run))), *_details(run)]
        body = f"<body><h1>{title}</h1>\n" + "\n".join(parts)
    head += f"<title>{title}</title><style>{_STYLE}</style>"
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head>{body}\n</body></html>\n'.encode(errors="replace")


def _side_by_side(runs: Sequence[Run]) -> str:
    summaries = [dict(rows(run)) for run in runs]
    names = dict.fromkeys(name for summary in sorted(summaries, key=len, reverse=True) for name in summary)
    body: list[list[object]] = [["Findings", *(len(findings(run)) for run in runs)]]
    body += [[name, *(summary.get(name) for summary in summaries)] for name in names]
    columns = [
        f'<section><h2 class="run">{escape(run.title)}</h2><div>{_findings(run)}</div>'
        f"<div>{''.join(_details(run))}</div></section>"
        for run in runs
    ]
    tracks = [Track(run, suffix) for run in runs for suffix in run.histories]
    parts = [_chart(tracks), _section("Summary", _table(["", *(run.title for run in runs)], body))]
    return "\n".join([*parts, '<div class="runs">', *columns, "</div>"])


def _findings(run: Run) -> str:
    items = "".join(f"<li><strong>{_prose(text)}</strong> {_prose(remedy)}</li>" for text, remedy in findings(run))
    return f'<ul class="findings">{items}</ul>' if items else '<p class="healthy">No findings.</p>'


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def _details(run: Run) -> list[str]:
    return [
        *(_section(f"The run{label(suffix)}", _chart([Track(run, suffix)])) for suffix in run.histories),
        _section("Rollbacks", _rollbacks(run)),
        _section("Incidents", _incidents(run)),
        _section("Latest bad samples", _bad_samples(run)),
        _section("Latest out-of-memory events", _events(run)),
        *(_section(f"Blocks{label(suffix)}", _blocks(run, history)) for suffix, history in run.histories.items()),
        _section("Latest activations", _activations(run)),
    ]


def _section(title: str, body: str) -> str:
    return f"<h2>{escape(title)}</h2>{body}" if body else ""


def _table(header: Sequence[str], body: Iterable[Sequence[object]], kind: str = "plain") -> str:
    def line(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(_text(cell))}</{tag}>" for cell in cells) + "</tr>"

    lines = "".join(line(cells, "td") for cells in body)
    table = f'<table class="{kind}">{line(header, "th") if header else ""}{lines}</table>'
    return f'<div class="scroll">{table}</div>' if lines else ""


def _text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.3g}"
    return "-" if cell is None else f"{cell:,}" if isinstance(cell, int) else str(cell)


def _chart(tracks: Sequence[Track]) -> str:
    try:
        from lightning_gradkit.report.charts import compare, draw
    except ImportError:
        return "<p>Install matplotlib, or this package's <code>report</code> extra, to get the charts.</p>"
    return draw(tracks[0]) if len(tracks) == 1 else compare(tracks)


def _rollbacks(run: Run) -> str:
    body = [(each["step"], each["restored_step"], each["cause"]) for each in run.stats.rollbacks]
    return _table(("Step", "Back to step", "Cause"), body)


def _incidents(run: Run) -> str:
    body = []
    for incident in run.stats.incidents:
        finding = incident["finding"] or {}
        where = [incident[key] for key in ("step", "micro_batch", "rank")]
        name = (incident["file"] or "").rpartition("/")[2] or None
        body.append([*where, finding.get("phase"), finding.get("module"), name])
    return _table(("Step", "Micro-batch", "Rank", "Phase", "Module", "File"), body)


def _bad_samples(run: Run) -> str:
    keys = ("step", "rank", "batch_index", "row", "dataset_index", "cause")
    # As text, since an index is for pasting into code, where it takes no commas.
    latest = list(run.stats.bad_samples)[-MOST_EVENTS_SHOWN:]
    body = [[None if row[key] is None else str(row[key]) for key in keys] for row in latest]
    return _table(("Step", "Rank", "Batch", "Row", "Dataset index", "Cause"), body)


def _events(run: Run) -> str:
    events = list(run.stats.events)[-MOST_EVENTS_SHOWN:]
    body = [(e["step"], e["rank"], e["phase"], ", ".join(e["shapes"][:4]), e["outcome"]) for e in events]
    return _table(("Step", "Rank", "Phase", "Shapes", "Outcome"), body)


def _blocks(run: Run, history: History) -> str:
    latest = history.latest
    # A block outside the optimizer is not measured, and 0 would say that it has no gradient.
    idle = run.model.sizes.keys() - run.model.learning
    norms = {group: norm for group, norm in history.recent_group_norms().items() if norm or group not in idle}
    columns = (run.model.sizes, norms, latest["weight_norm"], latest["update_ratio"])
    header = ("Block", "Parameters", "Gradient norm (mean of the later half)", "Weight norm", "Update ratio")
    return _table(header, ([group, *(column.get(group) for column in columns)] for group in history.groups), "numbers")


def _activations(run: Run) -> str:
    latest: dict[str, dict[str, object]] = {
        kind: {name: series.means[-1] for name, series in run.curves.of(kind).items()} for kind in ACTIVATION
    }
    latest[LARGEST] = {name: series.peaks[-1] for name, series in run.curves.of(LARGEST).items()}
    latest[ZEROS] = {name: f"{share:.1%}" for name, share in latest[ZEROS].items()}
    body = ([name, *(column.get(name) for column in latest.values())] for name in latest[RMS])
    return _table(("Module", "RMS", "Largest magnitude", "Zeros", "Gradient RMS"), body, "numbers")

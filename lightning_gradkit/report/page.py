"""The report as one HTML page that needs no other file and runs no script."""

from collections.abc import Iterable, Sequence
from html import escape

from lightning_gradkit.report.history import History
from lightning_gradkit.report.summary import Run, findings, label, rows

MOST_EVENTS_SHOWN = 20

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2329; background: #fff; max-width: 1020px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.1em; margin: 1.5em 0 .4em }
table { border-collapse: collapse } th { color: #56606b; font-weight: 600 }
td, th { padding: .2em 1.4em .2em 0; text-align: left; vertical-align: top; border-bottom: 1px solid #e4e7eb }
td:first-child { min-width: 4em } .numbers :is(td, th):not(:first-child) { text-align: right }
.findings { list-style: none; padding: 0; margin: 0 }
.findings li, .healthy { margin: .3em 0; padding: .35em .7em; border-left: 4px solid #ef6c00; background: #fff6ec }
.healthy { border-color: #2e7d32; background: #eff8f0 }
svg { width: 100%; height: auto; margin-top: 1em }
"""


def render(run: Run) -> str:
    found = "".join(f"<li>{escape(finding)}</li>" for finding in findings(run))
    parts = [
        f"<h1>Gradient report: {escape(run.title)}</h1>",
        f'<ul class="findings">{found}</ul>' if found else '<p class="healthy">No findings.</p>',
        _section("Summary", _table((), rows(run))),
        *(_section(f"The run{label(suffix)}", _chart(history)) for suffix, history in run.histories.items()),
        _section("Incidents", _incidents(run)),
        _section("Latest out-of-memory events", _events(run)),
        *(_section(f"Blocks{label(suffix)}", _blocks(run, history)) for suffix, history in run.histories.items()),
    ]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Gradient report: {escape(run.title)}</title><style>{_STYLE}</style>"
    )
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>\n' + "\n".join(parts) + "\n</body></html>\n"


def _section(title: str, body: str) -> str:
    return f"<h2>{escape(title)}</h2>{body}" if body else ""


def _table(header: Sequence[str], body: Iterable[Sequence[object]], kind: str = "plain") -> str:
    def line(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(_text(cell))}</{tag}>" for cell in cells) + "</tr>"

    lines = [line(cells, "td") for cells in body]
    return f'<table class="{kind}">{line(header, "th") if header else ""}{"".join(lines)}</table>' if lines else ""


def _text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.3g}"
    return "-" if cell is None else f"{cell:,}" if isinstance(cell, int) else str(cell)


def _chart(history: History) -> str:
    try:
        from lightning_gradkit.report.charts import draw
    except ImportError:
        return "<p>Install matplotlib, or this package's <code>report</code> extra, to get the charts.</p>"
    return draw(history)


def _incidents(run: Run) -> str:
    body = []
    for incident in run.stats.incidents:
        finding = incident["finding"] or {}
        where = [incident[key] for key in ("step", "micro_batch", "rank")]
        name = (incident["file"] or "").rpartition("/")[2] or None
        body.append([*where, finding.get("phase"), finding.get("module"), name])
    return _table(("Step", "Micro-batch", "Rank", "Phase", "Module", "File"), body)


def _events(run: Run) -> str:
    events = list(run.stats.events)[-MOST_EVENTS_SHOWN:]
    body = [(e["step"], e["rank"], e["phase"], ", ".join(e["shapes"][:4]), e["outcome"]) for e in events]
    return _table(("Step", "Rank", "Phase", "Shapes", "Outcome"), body)


def _blocks(run: Run, history: History) -> str:
    columns = (run.sizes, history.recent_group_norms(), history.latest["weight_norm"], history.latest["update_ratio"])
    header = ("Block", "Parameters", "Gradient norm (mean of the later half)", "Weight norm", "Update ratio")
    return _table(header, ([group, *(column.get(group) for column in columns)] for group in history.groups), "numbers")

"""A report as one HTML page, which loads nothing and runs no script."""

from html import escape
from statistics import median

from lazyxla._diagnostics.report import PHASES, Cause, PaddedProgram, Report, duration

_MOST_BARS = 240
#: One compile takes as long as hundreds of steps, so bars are cut off at this many times the median.
_TALLEST = 4

_STYLE = """
:root { color-scheme: light dark; --faint: color-mix(in srgb, currentColor 18%, transparent) }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; margin: 0 } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
h1, td { overflow-wrap: anywhere } p { margin: .25rem 0 } small { opacity: .75 }
.record { --c: #56b4e9 } .compile { --c: #d55e00 } .execute { --c: #009e73 } .transfer { --c: #e6b400 }
.legend span { margin-right: 1.2rem; white-space: nowrap }
.legend span::before { content: ""; display: inline-block; width: .7em; height: .7em; margin-right: .4em;
  background: var(--c) }
#timeline { display: flex; align-items: flex-end; gap: 1px; height: 11rem; margin-top: 1rem;
  border-bottom: 1px solid var(--faint) }
.step { flex: 1; max-width: 2.5rem; min-height: 1px; display: flex; flex-direction: column-reverse }
.step div { background: var(--c) } .cut { border-top: 3px dotted }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .55rem .6rem; border-top: 1px solid var(--faint) }
td:nth-child(-n+3) { white-space: nowrap; font-variant-numeric: tabular-nums }
meter { display: block; width: 5rem } code { background: var(--faint); padding: .1em .3em; border-radius: 3px }
"""


def render(report: Report, title: str) -> str:
    totals = {phase: sum(step[phase] for step in report.steps) for phase in PHASES}
    legend = "".join(f'<span class="{phase}">{phase} {duration(total)}</span>' for phase, total in totals.items())
    causes = report.causes
    rows = "".join(_row(cause, causes[0].seconds) for cause in causes)
    table = f'<table id="causes"><tr><th>Time lost<th>Kind<th>Count<th>Where, why, and what to do</tr>{rows}</table>'
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(title)}</title><style>{_STYLE}</style>
<h1>{escape(title)}</h1><p>{report.headline}</p>
<h2>Steps</h2><p class="legend">{legend}</p>{_timeline(report.steps)}
<h2>Causes, by cost</h2>{table if causes else "<p>Nothing compiled, was read or fell back.</p>"}
{_padding(report.padded)}
</html>
"""


def _padding(programs: list[PaddedProgram]) -> str:
    rows = "".join(
        f"<tr><td>{each.launches}<td>{each.padding_share:.0%}<td>{escape(each.sizes)}</tr>" for each in programs
    )
    head = "<tr><th>Launches<th>Work spent on padding, roughly<th>Sizes and bounds</tr>"
    return f'<h2>Sizes that became dynamic</h2><table id="padding">{head}{rows}</table>' if programs else ""


def _timeline(steps: list[dict[str, float]]) -> str:
    if not steps:
        return "<p>No program ran.</p>"
    group = -(-len(steps) // _MOST_BARS)
    bars = []
    for start in range(0, len(steps), group):
        part = steps[start : start + group]
        name = f"steps {start + 1} to {start + len(part)}, on average" if len(part) > 1 else f"step {start + 1}"
        bars.append((name, {phase: sum(step[phase] for step in part) / len(part) for phase in PHASES}))
    heights = [sum(spent.values()) for _, spent in bars]
    top = min(max(heights), _TALLEST * median(heights)) or 1.0
    drawn = "".join(_bar(name, spent, height, top) for (name, spent), height in zip(bars, heights))
    return (
        f'<div id="timeline">{drawn}</div><p><small>{len(steps)} steps, as the host spent them. The full height is '
        f"{duration(top)}, and a dotted top marks a taller bar. Record is all work in Python; execute is launching "
        "programs and waiting for them. Point at a bar for its figures.</small></p>"
    )


def _bar(name: str, spent: dict[str, float], height: float, top: float) -> str:
    tip = f"{name}: {', '.join(f'{phase} {duration(seconds)}' for phase, seconds in spent.items())}"
    parts = "".join(f'<div class="{phase}" style="flex:{spent[phase] / (height or 1):.4f}"></div>' for phase in PHASES)
    kind = "step cut" if height > top else "step"
    return f'<div class="{kind}" style="height:{min(height / top, 1):.1%}" title="{tip}">{parts}</div>'


def _row(cause: Cause, dearest: float) -> str:
    source = f"<p><code>{escape(cause.place.source)}</code></p>" if cause.place and cause.place.source else ""
    reasons = "".join(f"<p>{escape(reason)}</p>" for reason in cause.shown_reasons)
    return (
        f'<tr><td>{duration(cause.seconds)}<meter value="{cause.seconds / (dearest or 1):.3f}"></meter>'
        f"<td>{cause.kind}<td>{cause.count}<td><p><b>{escape(str(cause.place or 'no line of the program'))}</b></p>"
        f"{source}{reasons}<p><small>Remedy: {escape(cause.remedy)}</small></p></tr>"
    )

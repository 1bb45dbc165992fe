"""The nightly report: one HTML page that needs no other file."""

import base64
import datetime
import io
from html import escape

from matplotlib.figure import Figure

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100% } img { max-width: 100% }
td, th { text-align: left; padding: .25rem .6rem; border-bottom: 1px solid #ddd }
td:first-child { overflow-wrap: anywhere }
pre { background: #f4f4f4; padding: 1rem; overflow-x: auto }
.passed { color: #17692f } .failed { color: #b3261e; font-weight: bold }
"""


def write_report(page, data, reports, not_run):
    """`reports` are pytest's; `not_run` holds (name, reason)."""
    tests = {}
    for report in reports:
        tests.setdefault(report.nodeid, []).append(report)
    rows, curves, logs, not_run = [], {}, [], list(not_run)
    for name, phases in tests.items():
        if skipped := [phase for phase in phases if phase.skipped]:
            not_run.append((name, skipped[0].longrepr[2]))
            continue
        failed = [phase for phase in phases if phase.failed]
        facts = dict(phases[-1].user_properties)
        short = name.rpartition("/")[2].replace(".py::test_", ": ").removeprefix("test_")
        if "curve" in facts:
            short = short.partition("[")[2][:-1]
            curves[short] = facts
        verdict = "failed" if failed else "passed"
        figures = (
            [f"{facts['curve'][-1][1]:.1%}", f"{facts['floor']:.1%}"]
            if "curve" in facts
            else ["", ""]
        )
        seconds = f"{sum(phase.duration for phase in phases):.0f} s"
        rows.append([escape(short), f'<span class="{verdict}">{verdict}</span>', *figures, seconds])
        for phase in failed:
            logs.append(
                f"<h3>{escape(short)}</h3><pre>{escape(phase.longreprtext)}\n\n"
                f"{escape(phase.capstdout)}</pre>"
            )
    failures = sum("failed" in row[1] for row in rows)
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><style>{STYLE}</style>',
        '<meta name="viewport" content="width=device-width"><title>gluondist nightly</title>',
        f"<h1>gluondist nightly, on {escape(data)}</h1>",
        f"<p>{datetime.datetime.now().astimezone():%Y-%m-%d %H:%M %Z}: "
        f"{len(rows) - failures} passed, {failures} failed, {len(not_run)} not run.</p>",
        _table(["case", "result", "accuracy", "floor", "time"], rows),
        *(["<h2>Accuracy against time</h2>", _plot(curves)] if curves else []),
        *(["<h2>Failures</h2>", *logs] if logs else []),
        *(
            ["<h2>Not run</h2>", _table(["case", "why"], [map(escape, r) for r in not_run])]
            if not_run
            else []
        ),
    ]
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text("\n".join(parts), encoding="utf-8")


def _table(heading, rows):
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>\n" for row in rows)
    return f"<table><tr>{''.join(f'<th>{cell}</th>' for cell in heading)}</tr>\n{body}</table>"


def _plot(curves):
    lines = -(-len(curves) // 4)
    figure, picture = Figure(figsize=(10, 2 * lines + 0.4), layout="constrained"), io.BytesIO()
    for place, (name, facts) in enumerate(curves.items(), start=1):
        axes = figure.add_subplot(lines, 4, place, title=name, ylim=(0, 1.02))
        axes.plot(*zip(*facts["curve"], strict=True), marker="o", markersize=3)
        axes.axhline(facts["floor"], color="C3", linestyle=":")
        axes.set_xlim(left=0)
    figure.supxlabel("seconds; the dotted line is the floor")
    figure.savefig(picture)
    source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    return f'<img alt="Each case\'s accuracy against time" src="{source}">'

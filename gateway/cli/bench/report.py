"""A result as a table, as JSON and as a plot."""

from dataclasses import asdict
from typing import Any

import numpy as np

from gateway.cli.bench.load import PERCENTILES, Result

_PANEL_WIDTH, _PANEL_HEIGHT, _MARGIN = 340, 200, 50
_COLOURS = ("#2563eb", "#dc2626", "#16a34a", "#9333ea", "#ea580c", "#0891b2", "#a16207", "#475569")


def title(result: Result) -> str:
    return f"{result.clients} at once" if result.clients else f"{result.rate:g} a second"


def table(result: Result) -> str:
    failed = sum(result.errors.values())
    counts = f"{result.requests} requests in {result.seconds:.1f} s, {failed} failed, {result.underruns} underruns"
    lines = [f"{title(result)}: {counts}"]
    if result.measures:
        lines.append(" " * 26 + "".join(f"{f'p{percentile}':>10}" for percentile in PERCENTILES))
        for name in result.measures:
            digits = 1 if name.endswith("ms") else 3
            lines.append(f"  {name:24}" + "".join(f"{value:10.{digits}f}" for value in result.percentiles(name)))
        lines.append("  each second: " + ", ".join(f"{rate:.1f} {name}" for name, rate in result.per_second.items()))
    lines += [f"  {count} failed: {error!r}" for error, count in result.errors.items()]
    return "\n".join(lines)


def as_json(result: Result) -> dict[str, Any]:
    keys = [f"p{percentile}" for percentile in PERCENTILES]
    percentiles = {name: dict(zip(keys, result.percentiles(name), strict=True)) for name in result.measures}
    return {**asdict(result), "percentiles": percentiles}


def plot(results: list[Result]) -> str:
    """An SVG with a panel for each measure: its value against the percentile, with a line for each load."""
    results = sorted(results, key=lambda result: result.clients or 0)[-len(_COLOURS) :]
    names = list(dict.fromkeys(name for result in results for name in result.measures))
    step = _PANEL_WIDTH + 2 * _MARGIN
    parts = [
        f'<g transform="translate({index * step + 1.4 * _MARGIN},{_MARGIN})">{_panel(name, results)}</g>'
        for index, name in enumerate(names)
    ]
    bottom = _PANEL_HEIGHT + 2 * _MARGIN
    parts += [
        f'<text x="{1.4 * _MARGIN + 100 * index}" y="{bottom}" fill="{colour}">{title(result)}</text>'
        for index, (result, colour) in enumerate(zip(results, _COLOURS, strict=False))
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{step * len(names)}" height="{bottom + 20}" '
        f'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>{"".join(parts)}</svg>'
    )


def _panel(name: str, results: list[Result]) -> str:
    """The SVG for one measure's plot."""
    top = max(value for result in results for value in result.measures.get(name, ())) * 1.05 or 1
    parts = [f'<text y="-14" font-size="14" font-weight="bold">{name}</text>']
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y = share * _PANEL_WIDTH, (1 - share) * _PANEL_HEIGHT
        parts.append(
            f'<path d="M0 {y}H{_PANEL_WIDTH}" stroke="#ddd"/>'
            f'<text x="-6" y="{y + 4}" text-anchor="end">{float(f"{share * top:.3g}"):g}</text>'
            f'<text x="{x}" y="{_PANEL_HEIGHT + 18}" text-anchor="middle">p{100 * share:g}</text>'
        )
    for result, colour in zip(results, _COLOURS, strict=False):
        if values := result.measures.get(name):
            heights = _PANEL_HEIGHT * (1 - np.percentile(values, range(101)) / top)
            points = " ".join(f"{index * _PANEL_WIDTH / 100:.1f},{y:.1f}" for index, y in enumerate(heights))
            parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
    return "".join(parts)

"""Draws the rates in a figures file: `python -m benchmarks.chart FIGURES.json > docs/benchmarks.svg`."""

import json
import sys
from pathlib import Path

from benchmarks.rows import ROWS

_LEFT, _UNIT, _ROW = 120, 300, 22
_CAPTION = "Rate as a share of Redis's own replication (grey line). Red marks the target."


def chart(rows: dict[str, dict[str, dict[str, float]]]) -> str:
    bars = [
        (row.name, both["rreplay"]["value"] / both["redis"]["value"], row.target)
        for row in ROWS
        if row.more_is_better
        and not row.versus
        and {"redis", "rreplay"} <= (both := rows.get(row.name, {})).keys()
    ]
    width = _LEFT + round(_UNIT * max(1.0, *(ratio for _, ratio, _ in bars))) + 70
    height = _ROW * (len(bars) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
        ' font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="8" y="16">{_CAPTION}</text>',
        f'<path d="M{_LEFT + _UNIT} {_ROW + 2}V{height - 8}" stroke="grey"/>',
    ]
    for number, (name, ratio, target) in enumerate(bars):
        top = _ROW * (number + 1) + 8
        label_at = _LEFT + _UNIT * max(ratio, target or 0) + 6
        parts += [
            f'<text x="{_LEFT - 8}" y="{top + 12}" text-anchor="end">{name}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{_UNIT * ratio:.0f}" height="16" fill="steelblue"/>',
            f'<text x="{label_at:.0f}" y="{top + 12}">{ratio:.2f}</text>',
        ]
        if target:
            parts.append(
                f'<path d="M{_LEFT + _UNIT * target:.0f} {top - 2}v20" stroke="crimson" stroke-width="2"/>'
            )
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(chart(json.loads(Path(sys.argv[1]).read_text())["rows"]))

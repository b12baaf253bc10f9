"""Draws the ratios of the table of text generation in docs/performance.md, so that no figure is written twice.

python -m benchmarks.chart
"""

import re
from pathlib import Path

from benchmarks.command import parser_for

DOCS = Path(__file__).parents[1] / "docs"
CHART = DOCS / "pictures" / "speed.svg"
_ROW = re.compile(r"^\| `(int\d)` \| ([^|]+) \|[^|]+\|[^|]+\|[^|]+\| ([\d.]+)× \|", re.MULTILINE)
_COLOURS = {"int8": "#2563eb", "int4": "#d97706"}
_LEFT, _UNIT, _LINE, _WIDTH = 70, 120, 17, 560


def draw(page):
    by_work = {}
    for weights, work, ratio in _ROW.findall(page):
        by_work.setdefault(work, []).append((weights, _COLOURS[weights], ratio))
    marks, y = [], 28
    for work, bars in by_work.items():
        y += _LINE + 8
        marks.append(f'<text x="10" y="{y}" font-weight="bold">{work}</text>')
        for label, colour, ratio in bars:
            y, width = y + _LINE, round(float(ratio) * _UNIT)
            marks += [
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{label}</text>',
                f'<rect x="{_LEFT}" y="{y - 11}" width="{width}" height="13" fill="{colour}"/>',
                f'<text x="{_LEFT + max(width, _UNIT) + 6}" y="{y}">{ratio}×</text>',
            ]
    size = f'width="{_WIDTH}" height="{y + 14}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
            f'<rect {size} fill="white"/>',
            *marks,
            f'<path d="M{_LEFT + _UNIT} 30V{y + 6}" stroke="black" stroke-dasharray="3"/>',
            f'<text x="{_LEFT + _UNIT}" y="22" text-anchor="middle">the faster peer</text>',
            "</svg>\n",
        ]
    )


def main():
    parser_for(__doc__).parse_args()
    CHART.write_text(draw((DOCS / "performance.md").read_text()))


if __name__ == "__main__":
    main()

"""The ratios of a run as an SVG chart, on a log scale."""

import math
from html import escape

WIDTH, LABELS, TOP, LINE, GAP = 960, 600, 64, 21, 10
TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)
# It brings its own background, since a page's theme need not be the system's.
STYLE = """
svg { --paper: #fff; --ink: #1f2328; --soft: #59636e; --grid: #dde1e6;
      --ahead: #0969da; --behind: #bc4c00; font: 12px system-ui, sans-serif }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --soft: #9aa4af; --grid: #2a313a;
        --ahead: #58a6ff; --behind: #f0883e }
}
rect { fill: var(--paper) }
text { fill: var(--ink) }
.soft { fill: var(--soft) }
.grid { stroke: var(--grid) }
.even { stroke: var(--soft) }
.ahead { fill: var(--ahead) }
.behind { fill: var(--behind) }
.heading { font-weight: 600 }
"""


def text(x: float, y: float, content: str, anchor: str = "start", kind: str = "") -> str:
    position = f'x="{x:.1f}" y="{y + 4}" text-anchor="{anchor}"'
    return f'<text class="{kind}" {position}>{escape(content)}</text>'


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 2 else 1 if ratio < 10 else 0}f}x"


def chart(sections: dict[str, list[tuple[str, str, float]]]) -> str:
    """Under each heading, a bar from 1x for each label, peer and ratio."""
    ratios = [1, *(ratio for bars in sections.values() for _, _, ratio in bars)]
    low, high = min(ratios) / 1.2, max(ratios) * 1.2

    def x(ratio: float) -> float:
        return LABELS + math.log(ratio / low, high / low) * (WIDTH - LABELS - 60)

    lines, y = [], TOP
    for heading, bars in sections.items():
        lines.append(text(16, y, heading, kind="heading"))
        for label, peer, ratio in bars:
            y += LINE
            left, right = sorted([x(1), x(ratio)])
            kind = "ahead" if ratio >= 1 else "behind"
            size = f'width="{max(1, right - left):.1f}" height="12"'
            lines += [
                text(16, y, label),
                text(LABELS - 10, y, peer, "end", "soft"),
                f'<rect class="{kind}" x="{left:.1f}" y="{y - 6}" {size}/>',
                text(WIDTH - 16, y, times(ratio), "end"),
            ]
        y += LINE + GAP

    frame = [text(16, 22, "How many times better midstream is, on a log scale", kind="heading")]
    for tick in TICKS:
        if low <= tick <= high:
            kind = "even" if tick == 1 else "grid"
            frame.append(f'<path class="{kind}" d="M{x(tick):.1f} {TOP - 10}V{y - LINE}"/>')
            frame.append(text(x(tick), TOP - 22, f"{tick:g}x", "middle", "soft"))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y}" width="{WIDTH}">',
            "<title>midstream beside its peers</title>",
            f'<style>{STYLE}</style>\n<rect width="100%" height="100%" rx="6"/>',
            *frame,
            *lines,
            "</svg>\n",
        ]
    )

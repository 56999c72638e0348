"""The ratios of a run as an SVG chart, on a log scale and with their goals."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

WIDTH, LABELS, TOP, LINE, GAP = 940, 480, 72, 21, 12
TICKS = (0.25, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)
# It brings its own background, since a page's theme need not be the system's.
STYLE = """
svg { --paper: #fff; --ink: #1f2328; --soft: #59636e; --grid: #dde1e6;
      --met: #0969da; --missed: #bc4c00; font: 12px system-ui, sans-serif }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --soft: #9aa4af; --grid: #2a313a;
        --met: #58a6ff; --missed: #f0883e }
}
rect { fill: var(--paper) }
text { fill: var(--ink) }
.soft { fill: var(--soft) }
.grid { stroke: var(--grid) }
.even { stroke: var(--soft) }
.goal { stroke: var(--ink); stroke-width: 2 }
.met { stroke: var(--met); fill: var(--met); stroke-width: 2 }
.missed { stroke: var(--missed); fill: var(--paper); stroke-width: 2 }
"""


@dataclass(frozen=True)
class Mark:
    """The cases of one kind of work that share a peer and a goal."""

    label: str
    peer: str
    goal: float
    ratios: list[float]


def marks(rows: list[dict]) -> Iterator[Mark]:
    groups = defaultdict(list)
    for row in rows:
        if row["ratio"] is not None and row["goal"] is not None:
            groups[row["work"], row["peer"], row["goal"], row["unit"]].append(row)
    for (work, peer, goal, _), group in groups.items():
        yield Mark(f"{work}: {summary(group)}", peer, goal, [row["ratio"] for row in group])


def summary(rows: list[dict]) -> str:
    """What the rows' cases begin with, up to a comma, and how many they are."""
    if len(rows) == 1:
        return rows[0]["case"]
    openings = {row["case"].partition(", ")[0] for row in rows}
    shared = f"{openings.pop()}, " if len(openings) == 1 else ""
    return f"{shared}{len(rows)} cases"


def dot(x: float, y: float, *, met: bool) -> str:
    return f'<circle class="{"met" if met else "missed"}" cx="{x:.1f}" cy="{y}" r="3.5"/>'


def upright(kind: str, x: float, top: float, bottom: float) -> str:
    return f'<path class="{kind}" d="M{x:.1f} {top}V{bottom}"/>'


def text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y + 4}" text-anchor="{anchor}">{content}</text>'


def chart(suites: list[list[dict]]) -> str:
    """A line for each kind of work that has a peer and a goal, and on it a dot for each case."""
    groups = [group for rows in suites if (group := list(marks(rows)))]
    values = [value for group in groups for mark in group for value in (*mark.ratios, mark.goal)]
    low, high = min(1, *values) / 1.2, max(values) * 1.2

    def x(ratio: float) -> float:
        return LABELS + math.log(ratio / low, high / low) * (WIDTH - LABELS - 70)

    lines, y = [], TOP
    for group in groups:
        for mark in group:
            peer = f'<tspan class="soft"> · {escape(mark.peer)}</tspan>'
            mean = statistics.geometric_mean(mark.ratios)
            lines += [
                text(LABELS - 10, y, escape(mark.label) + peer, "end"),
                f'<path class="grid" d="M{LABELS} {y}H{x(high):.1f}"/>',
                upright("goal", x(mark.goal), y - 7, y + 7),
                *(dot(x(ratio), y, met=ratio >= mark.goal) for ratio in mark.ratios),
                text(WIDTH - 16, y, f"{mean:.3g}x", "end"),
            ]
            y += LINE
        y += GAP

    frame = [
        text(16, 22, '<tspan font-weight="600">Times better than the peer</tspan>, log scale'),
        dot(LABELS + 4, 22, met=True) + text(LABELS + 14, 22, "a case"),
        dot(LABELS + 84, 22, met=False) + text(LABELS + 94, 22, "a case short of its goal"),
        upright("goal", LABELS + 264, 15, 29) + text(LABELS + 274, 22, "the goal"),
        text(WIDTH - 16, TOP - 24, "mean", "end"),
    ]
    for tick in TICKS:
        if low <= tick <= high:
            frame.append(upright("even" if tick == 1 else "grid", x(tick), TOP - 12, y - GAP - 8))
            frame.append(text(x(tick), TOP - 24, f"{tick:g}x", "middle"))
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

"""The README's chart: decode speed of one request, by weight format and server."""

from html import escape

from .results import TOLERATED_LOAD, Results, number
from .setup import GGUF_TYPES
from .trial import DRAFTED, PLAIN

_WIDTH = 760
_LEFT = 270
_LONGEST_BAR = 290
_LINE = 24
_COLOURS = {DRAFTED: "#d9662b", PLAIN: "#edb48f"}
_PEER_COLOUR = "#9aa5b1"


def draw_chart(results: Results) -> str | None:
    """Draw the chart as SVG, or return None if no `single` row has been measured."""
    rows = {fmt: results.rows[f"single/{fmt}"] for fmt in GGUF_TYPES if f"single/{fmt}" in results.rows}
    if not rows:
        return None
    groups = {
        fmt: {name: summary["decode_speed"] for name, summary in row["measurements"]["single"].items()}
        for fmt, row in rows.items()
    }
    scale = _LONGEST_BAR / max(max(speeds.values()) for speeds in groups.values())
    conditions = next(iter(rows.values()))["conditions"]
    about = "{model}, {threads} threads of {cpu} ({instruction_set}), greedy, over HTTP".format(**conditions)
    parts = [_text(20, 32, "Tokens per second, one request", size=18, weight=600), _text(20, 54, about, size=12)]
    y = 62
    for fmt, speeds in groups.items():
        y += _LINE // 2
        parts.append(_text(20, y + 14, fmt, size=15, weight=600))
        if rows[fmt]["conditions"]["other_load"] > TOLERATED_LOAD:
            parts.append(_text(20, y + 14 + _LINE, "busy machine", size=12))
        best_peer = max(speed for name, speed in speeds.items() if name not in _COLOURS)
        for name, speed in speeds.items():
            ours = name == DRAFTED
            label = number(speed) + (f"  ({speed / best_peer:.1f}x the faster peer)" if ours else "")
            colour = _COLOURS.get(name, _PEER_COLOUR)
            width = speed * scale
            parts.append(_text(_LEFT - 10, y + 14, _short_name(name), anchor="end"))
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="18" rx="3" fill="{colour}"/>')
            parts.append(_text(round(_LEFT + width + 8), y + 14, label, weight=600 if ours else 400))
            y += _LINE
    size = f'width="{_WIDTH}" height="{y + 14}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="Helvetica, Arial, sans-serif" fill="#1f2933">'
    return "\n".join([head, f'<rect {size} rx="8" fill="#fff"/>', *parts, "</svg>\n"])


def _short_name(server: str) -> str:
    name, _, flags = server.partition(" `")
    if server in _COLOURS:
        return name
    return f"{name} with the draft" if "--spec" in flags else f"{name} plain"


def _text(x: int, y: int, text: str, size: int = 13, weight: int = 400, anchor: str = "start") -> str:
    style = f'font-size="{size}" font-weight="{weight}" text-anchor="{anchor}"'
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'

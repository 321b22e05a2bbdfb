"""The README's bar chart of speedups, as SVG."""

from pathlib import Path

WIDTH, MARGIN, ROW_HEIGHT = 640, 210, 22


def write_bars(path: Path, ratios: list[tuple[str, float]]) -> None:
    unit = (WIDTH - MARGIN - 50) / max(ratio for _, ratio in ratios)
    height = ROW_HEIGHT * len(ratios) + 30
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"',
        ' font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>',
    ]
    for row, (name, ratio) in enumerate(ratios):
        y, end = ROW_HEIGHT * row + 6, MARGIN + unit * ratio
        lines += [
            f'<text x="{MARGIN - 8}" y="{y + 13}" text-anchor="end">{name}</text>',
            f'<rect x="{MARGIN}" y="{y}" width="{unit * ratio:.1f}" height="17" fill="#2461b8"/>',
            f'<text x="{max(end, MARGIN + unit) + 6:.1f}" y="{y + 13}">{ratio:.1f}×</text>',
        ]
    lines += [
        f'<path d="M{MARGIN + unit:.1f} 0v{height - 20}" stroke="#e0a030" stroke-width="2"/>',
        f'<text x="{MARGIN + unit:.1f}" y="{height - 6}" >as fast as the peer</text></svg>',
    ]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")

"""The HTML representation of a model in a notebook."""

from collections.abc import Iterable
from html import escape

MAX_DISPLAYED_ROWS = 30


def format_html_table(title: str, header: list[str], rows: Iterable[Iterable[object]]) -> str:
    def format_row(cells: Iterable[object], tag: str) -> str:
        elements = (f'<{tag} style="text-align:left">{escape(str(cell))}</{tag}>' for cell in cells)
        return f"<tr>{''.join(elements)}</tr>"

    body = "".join(format_row(cells, "td") for cells in rows)
    # These classes keep Jupyter from reading dollar signs as mathematics.
    opening = '<table class="tex2jax_ignore mathjax_ignore">'
    caption = f"<caption>{escape(title.strip('<>'))}</caption>"
    return f"{opening}{caption}{format_row(header, 'th')}{body}</table>"

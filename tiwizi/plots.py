"""The charts of cards, as static SVG files. Pygal imports in a tenth of the time that Matplotlib takes."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tiwizi.utils.files import write_atomically

_WIDTH = 720
_COLORS = ("#1f6fb2", "#d9730d", "#2a9d55", "#a23b9b", "#c0392b", "#6b6b6b")
_MAX_LABEL_LENGTH = 32
_INVALID_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def write_bar_chart(path: Path, values: Mapping[str, float], *, title: str) -> None:
    """Write to `path` one horizontal bar for each label in `values`, from the top down."""
    chart = _create_chart("HorizontalBar", title, height=110 + 24 * len(values), show_legend=False)
    labels = [f"{_shorten_label(label)}: {_format_number(value)}" for label, value in values.items()]
    chart.x_labels = labels[::-1]
    chart.add("", [value if math.isfinite(value) else None for value in values.values()][::-1])
    _write_chart(path, chart, max_scale=4, min_scale=2, margin_right=40)


def write_line_chart(
    path: Path, lines: Mapping[str, Sequence[tuple[float, float]]], *, title: str, x_label: str, y_label: str
) -> None:
    """Write to `path` one line for each label in `lines`, through its finite (x, y) points."""
    chart = _create_chart("XY", title, height=400, x_title=x_label, y_title=y_label, legend_at_bottom=True)
    for label, points in lines.items():
        finite_points = [point for point in points if math.isfinite(point[1])]
        chart.add(
            _shorten_label(label),
            finite_points,
            show_dots=len(finite_points) == 1,
        )
    _write_chart(path, chart, max_scale=8)


def _shorten_label(label: str) -> str:
    label = _INVALID_IN_XML.sub("", label)
    return label if len(label) <= _MAX_LABEL_LENGTH else label[: _MAX_LABEL_LENGTH - 1] + "…"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _create_chart(chart_type: str, title: str, **options: Any) -> Any:
    import pygal
    from pygal.style import Style

    font_sizes = {f"{name}_font_size": 13 for name in ("label", "major_label", "legend")}
    style = Style(
        background="#fff",
        colors=_COLORS,
        opacity=1,
        stroke_width=2,
        guide_stroke_color="#ccc",
        major_guide_stroke_color="#ccc",
        font_family="sans-serif",
        **font_sizes,
    )
    return getattr(pygal, chart_type)(
        title=_INVALID_IN_XML.sub("", title),
        style=style,
        width=_WIDTH,
        explicit_size=True,
        value_formatter=_format_number,
        truncate_label=-1,
        truncate_legend=-1,
        no_prefix=True,
        js=[],
        **options,
    )


def _write_chart(path: Path, chart: Any, **options: Any) -> None:
    chart.uuid = "tiwizi"  # A random id would change the hash of a release on every build.
    svg = chart.render(is_unicode=True, **options)
    # The comments contain the date, and a static image needs no script.
    svg = re.sub(r"(?s)<!--.*?-->|<script\b.*?</script>", "", svg)
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(svg, encoding="utf-8", newline="\n")

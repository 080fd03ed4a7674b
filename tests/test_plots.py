import math
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tiwizi.plots import write_bar_chart, write_line_chart

SVG = "{http://www.w3.org/2000/svg}"


def read_texts(path):
    return [element.text for element in ElementTree.parse(path).iter(f"{SVG}text")]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(label=st.text())
@example(label="</text><script>alert(1)</script><!--")
@example(label="a\x00\x0b\udc80]]>&lt;")
def test_a_label_cannot_add_markup(tmp_path_factory, label):
    path = tmp_path_factory.getbasetemp() / "chart.svg"
    for write in (
        lambda: write_bar_chart(path, {label: 1}, title=label),
        lambda: write_line_chart(path, {label: [(0, 1), (1, 2)]}, title=label, x_label="x", y_label="y"),
    ):
        write()
        tags = {element.tag.removeprefix(SVG) for element in ElementTree.parse(path).iter()}
        assert tags <= {
            "svg",
            "defs",
            "style",
            "title",
            "desc",
            "g",
            "rect",
            "path",
            "circle",
            "text",
            "tspan",
        }


def test_labels_and_values_are_shown_as_text_and_the_file_is_reproducible(tmp_path):
    values = {"<b>ɣ & </b>": 12345, "&amp; <!-- -->": 0.5, "سلام": 0}
    for name in "ab":
        write_bar_chart(tmp_path / name, values, title="Rows")
    assert {"<b>ɣ & </b>: 12,345", "&amp; <!-- -->: 0.5", "سلام: 0", "Rows"} <= set(
        read_texts(tmp_path / "a")
    )
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert b"<!--" not in (tmp_path / "a").read_bytes()


@pytest.mark.parametrize("points", [[], [(1, 2.0)], [(1, math.nan), (2, math.inf)], [(1, 2.0), (2, 2.0)]])
def test_degenerate_series_give_a_chart(tmp_path, points):
    write_line_chart(
        tmp_path / "line.svg", {"training": points}, title="Loss", x_label="step", y_label="loss"
    )
    write_bar_chart(tmp_path / "bar.svg", {str(x): y for x, y in points}, title="Loss")
    assert "Loss" in read_texts(tmp_path / "line.svg") and "Loss" in read_texts(tmp_path / "bar.svg")

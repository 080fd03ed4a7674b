"""Page analysis: evens out the lighting, splits two-page sheets, removes skew, and finds and crops lines."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import tesserocr
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from tesserocr import PSM, PT, RIL

from tiwizi.dataset_builders.ocr.network import ASCENDER_HEIGHT, BASELINE, LINE_HEIGHT, STRETCH, Floats

BACKGROUND_CELLS = 100
"""The paper's brightness is estimated on a grid with this many cells along the longer side."""
MIN_CONTRAST = 0.2
MIN_SHEET_ASPECT_RATIO = 1.1
MAX_SKEW_DEGREES = 12
NOMINAL_DPI = 250
TEXT_BLOCK_TYPES = (PT.FLOWING_TEXT, PT.HEADING_TEXT, PT.PULLOUT_TEXT, PT.CAPTION_TEXT, PT.TABLE, PT.EQUATION)
MIN_LINE_PIXELS = 6
ASCENDER_TO_X_HEIGHT = 1.45
SIZE_TOLERANCE = 0.09
"""A line whose measured size is within this fraction of the page's has the page's size."""
CROP_MARGIN = 10
"""In pixels of the network's input."""


@dataclass(frozen=True)
class LineBox:
    """The position of a line of text, in pixels of its page."""

    left: float
    right: float
    baseline: float
    """At the middle of the line."""
    slope: float
    height: float
    """The height of its ascenders above the baseline."""
    drop_capital: "LineBox | None" = None


def extract_ink(image: Image.Image) -> Image.Image:
    """Return the grayscale `image` with paper as 0 and ink as 255, whatever the paper's color and shadows."""
    cell_size = max(max(image.size) // BACKGROUND_CELLS, 4)
    cells = np.asarray(image.reduce(cell_size // 4), np.float32)
    cells = np.pad(cells, ((0, -len(cells) % 4), (0, -cells.shape[1] % 4)), "edge")
    brightest = cells.reshape(len(cells) // 4, 4, -1, 4).max(axis=(1, 3))
    # The lower bound keeps large letters and pictures from being taken for paper in shadow.
    paper = Image.fromarray(brightest.clip(min=0.4 * np.percentile(brightest, 90) + 1).astype(np.uint8))
    paper = paper.filter(ImageFilter.MaxFilter(3)).resize(image.size, Image.Resampling.BILINEAR)
    ink = 1 - np.asarray(image, np.float32) / np.maximum(np.asarray(paper, np.float32), 1)
    samples = ink[::3, ::3]
    samples = samples[samples > MIN_CONTRAST]
    contrast = np.percentile(samples, 85) if len(samples) else 1.0
    return Image.fromarray((ink * np.float32(255 / contrast)).clip(0, 255).astype(np.uint8))


def split_sheet(ink: Image.Image) -> list[tuple[int, Image.Image]]:
    """Return the one or two pages of the sheet `ink`, from left to right, each with its horizontal offset."""
    if ink.width < MIN_SHEET_ASPECT_RATIO * ink.height or ink.width > 2.2 * ink.height:
        return [(0, ink)]
    # Counting the edges of strokes ignores the binding's shadow, which has ink but few edges.
    edge_counts = _find_stroke_edges(ink).sum(axis=0)
    window = max(ink.width // 60, 1)
    density = np.convolve(edge_counts, np.ones(window) / window, "same")
    start, stop = ink.width * 2 // 5, ink.width * 3 // 5 + 1
    offsets = np.abs(np.arange(start, stop) - ink.width / 2) / ink.width
    typical_density = np.percentile(density, 80)
    fold = start + int(np.argmin(density[start:stop] + 0.3 * typical_density * offsets))
    if density[fold] >= 0.06 * typical_density:
        return [(0, ink)]
    return [(0, ink.crop((0, 0, fold, ink.height))), (fold, ink.crop((fold, 0, ink.width, ink.height)))]


def estimate_skew(ink: Image.Image) -> float:
    """Return the counterclockwise rotation, in degrees, that gives `ink` the sharpest row profile."""
    rows, columns = np.nonzero(_find_stroke_edges(ink))
    step = len(rows) // 20_000 + 1
    rows, columns = rows[::step], columns[::step]
    if len(rows) < 200:
        return 0.0

    def measure_sharpness(angle: float) -> float:
        projected = rows - columns * np.tan(np.radians(angle)) + ink.width
        return float(np.square(np.bincount((projected / 3).astype(np.int64))).sum())

    coarse = max(np.arange(-MAX_SKEW_DEGREES, MAX_SKEW_DEGREES + 0.1, 0.5).tolist(), key=measure_sharpness)
    return float(max((coarse + np.arange(-8, 9) / 20).tolist(), key=measure_sharpness))


def remove_skew(ink: Image.Image) -> Image.Image:
    angle = estimate_skew(ink)
    if abs(angle) < 0.1:
        return ink
    return ink.rotate(angle, Image.Resampling.BICUBIC, expand=abs(angle) > 2)


@contextmanager
def open_tesseract(
    ink: Image.Image, model_path: Path | None = None, is_one_block: bool = False
) -> Iterator[tesserocr.PyTessBaseAPI]:
    """Yield Tesseract with the page `ink` loaded. Without `model_path`, it can only analyze the layout."""
    tesserocr.set_leptonica_log_level(tesserocr.LeptLogLevel.NONE)  # It reports harmless clipping as errors.
    with tesserocr.PyTessBaseAPI(init=False) as api:
        if model_path:
            api.Init(str(model_path.parent), model_path.stem)
        else:
            api.InitForAnalysePage()
        api.SetPageSegMode(PSM.SINGLE_BLOCK if is_one_block else PSM.AUTO)
        pixels = ImageOps.invert(ink).tobytes()
        api.SetImageBytes(pixels, ink.width, ink.height, 1, ink.width)
        api.SetSourceResolution(NOMINAL_DPI)
        yield api


def iterate_lines(iterator: tesserocr.PyPageIterator | None) -> Iterator[LineBox]:
    """Advance Tesseract's `iterator` to each horizontal line of text, and yield its box."""
    for line in tesserocr.iterate_level(iterator, RIL.TEXTLINE) if iterator else ():
        box, baseline = line.BoundingBox(RIL.TEXTLINE), line.Baseline(RIL.TEXTLINE)
        if not box or not baseline or line.BlockType() not in TEXT_BLOCK_TYPES:
            continue
        (left, top, right, _), ((x0, y0), (x1, y1)) = box, baseline
        if abs(x1 - x0) > 5 * abs(y1 - y0):
            slope = (y1 - y0) / (x1 - x0)
            middle_y = y0 + slope * ((left + right) / 2 - x0)
            if middle_y - top >= MIN_LINE_PIXELS:
                yield LineBox(left, right, middle_y, slope, middle_y - top)


def find_lines(ink: Image.Image, is_one_block: bool = False) -> list[LineBox]:
    """Return the lines of the upright page `ink`."""
    with open_tesseract(ink, is_one_block=is_one_block) as api:
        boxes = list(iterate_lines(api.AnalyseLayout()))
    for index, (box, below) in enumerate(pairwise(boxes)):
        if (capital := _find_drop_capital(ink, box, below)) and capital.right < box.right - box.height:
            boxes[index] = replace(box, left=max(box.left, capital.right + 1), drop_capital=capital)
    return _refine_heights(boxes, [_measure_x_height(ink, box) for box in boxes]) if boxes else []


def erase_lines(ink: Image.Image, boxes: Iterable[LineBox]) -> Image.Image | None:
    """Return `ink` without the lines `boxes`, or None if too little is left to be text."""
    remainder = ink.copy()
    draw = ImageDraw.Draw(remainder)
    for box in boxes:
        for part in filter(None, (box, box.drop_capital)):
            above, below = part.height + 0.35 * box.height, 0.55 * box.height
            draw.rectangle((part.left - 4, part.baseline - above, part.right + 4, part.baseline + below), 0)
    # A row through text crosses many strokes, unlike a row through specks, rules or a shadow.
    return remainder if (_find_stroke_edges(remainder).sum(axis=1) >= 8).sum() >= MIN_LINE_PIXELS else None


def _find_stroke_edges(ink: Image.Image) -> NDArray[np.bool_]:
    """Return a mask of the pixels where a stroke starts, from left to right."""
    is_ink = np.asarray(ink) > 128
    return is_ink[:, 1:] & ~is_ink[:, :-1]


def _find_drop_capital(ink: Image.Image, box: LineBox, below: LineBox) -> LineBox | None:
    """Return the shape that may be a drop capital left of the line `box` and of the line `below` it.

    Tesseract either omits a drop capital or includes it in `box`.
    """
    height = box.height
    if not (height < below.baseline - box.baseline < 3 * height and box.left < below.left + height / 2):
        return None
    left, top = round(below.left - 8 * height), round(box.baseline - 2 * height)
    region = np.asarray(ink.crop((left, top, round(below.left) - 2, round(top + 10 * height)))) > 128
    column_runs = _list_runs(region[round(height) : round(below.baseline) - top].any(axis=0))
    if not column_runs or column_runs[-1][1] < 5 * height:
        return None
    start, stop = column_runs[-1]
    for first_row, last_row in _list_runs(region[:, start:stop].any(axis=1)):
        if 0 < first_row < 1.5 * height and below.baseline - height / 3 < top + last_row < top + len(region):
            stop = _list_runs(region[first_row:last_row].any(axis=0))[-1][1]  # The foot of L is wider.
            return LineBox(left + start, left + stop, top + last_row, 0, last_row - first_row)
    return None


def _list_runs(mask: NDArray[np.bool_]) -> list[list[int]]:
    """Return `[start, stop]` for each run of true values in `mask`."""
    runs: list[list[int]] = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
    return runs


def _measure_x_height(ink: Image.Image, box: LineBox) -> float:
    """Return the height of the band that holds most of the ink of `box`. For capitals, it is their height."""
    densities = crop_line(ink, box)[BASELINE - 1 :: -1].sum(axis=1)[: ASCENDER_HEIGHT + 1]
    threshold = 0.62 * float(np.median(densities[: ASCENDER_HEIGHT // 2]))
    if not threshold:
        return box.height
    top = int(np.flatnonzero(densities >= threshold)[-1])
    above = densities[top + 1] if top + 1 < len(densities) else 0
    rows = top + 0.5 + float((densities[top] - threshold) / (densities[top] - above))
    return max(rows, ASCENDER_HEIGHT / 3) * box.height / ASCENDER_HEIGHT


def _refine_heights(boxes: list[LineBox], x_heights: list[float]) -> list[LineBox]:
    """Derive each height from `x_heights`, since specks, accents and missing ascenders move a box."""
    ratios = [box.height / x_height for box, x_height in zip(boxes, x_heights, strict=True)]
    ratio = median([value for value in ratios if 1.2 < value < 1.8] or [ASCENDER_TO_X_HEIGHT])
    heights = [
        x_height * ratio if own_ratio > 1.2 else box.height
        for box, x_height, own_ratio in zip(boxes, x_heights, ratios, strict=True)
    ]
    widths = [max(round((box.right - box.left) / 20), 1) for box in boxes]
    page_height = float(np.median(np.repeat(heights, widths)))
    refined = []
    for box, x_height, height in zip(boxes, x_heights, heights, strict=True):
        deviation = min(
            abs(candidate / page_height - 1) for candidate in (height, x_height * ratio, x_height)
        )
        refined.append(replace(box, height=page_height if deviation < SIZE_TOLERANCE else height))
    return refined


def crop_line(ink: Image.Image, box: LineBox) -> Floats:
    """Return the line `box` of the page `ink`, level and at the scale of the network's input."""
    scale = box.height / ASCENDER_HEIGHT
    width = round((box.right - box.left) * STRETCH / scale) + 2 * CROP_MARGIN
    left = round(box.left - CROP_MARGIN * scale / STRETCH)
    top = box.baseline + box.slope * (left - (box.left + box.right) / 2) - BASELINE * scale
    size = round(width * scale / STRETCH), round(LINE_HEIGHT * scale)
    matrix = 1, 0, left, box.slope, LINE_HEIGHT * scale / size[1], top
    strip = ink.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    return np.asarray(strip.resize((width, LINE_HEIGHT), Image.Resampling.BILINEAR), np.float32) / 255

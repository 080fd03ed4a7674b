"""Simulated scans of Kabyle text, in a typeface that the recognizer was not trained on."""

import io

import numpy as np
import pymupdf
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from tests.support.legacy_pdf import load_builtin_font

PAGE_SIZE = 1000, 1100
LINE_PITCH = 40


def draw_page(lines, size=PAGE_SIZE, left=70, top=120):
    """Return a 200 dpi page of `lines` in 10-point Noto Serif."""
    font = ImageFont.truetype(io.BytesIO(load_builtin_font()), 27)
    page = Image.new("L", size, 255)
    for row, line in enumerate(lines):
        ImageDraw.Draw(page).text((left, top + LINE_PITCH * row), line, 0, font)
    return page


def degrade_page(page, skew=0.0):
    """Return `page` rotated by `skew` degrees, blurred and noisy, on gray paper with a shadow."""
    page = page.rotate(skew, Image.Resampling.BICUBIC, fillcolor=255).filter(ImageFilter.GaussianBlur(0.6))
    pixels = (40 + 0.75 * np.asarray(page)) * np.linspace(1, 0.7, page.width)
    pixels += np.random.default_rng(0).normal(0, 4, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_scanned_pdf(path, images, stamp="", hidden_text=""):
    """Write a page for each of `images`, with a visible `stamp` and an invisible `hidden_text`."""
    with pymupdf.open() as document:
        for image in images:
            page = document.new_page(width=image.width * 0.36, height=image.height * 0.36)
            image.save(stream := io.BytesIO(), "JPEG")
            page.insert_image(page.rect, stream=stream.getvalue())
            page.insert_text((25, 25), stamp)
            page.insert_text((25, 60), hidden_text, fontsize=6, render_mode=3)
        document.save(path)
    return path

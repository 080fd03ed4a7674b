"""Page images: which files are such, their order in a directory, and rendering them and PDF pages."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from tiwizi.utils.files import hash_path, hash_text

if TYPE_CHECKING:
    import pymupdf
    from PIL import Image

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".jp2", ".pbm", ".pgm", ".ppm")
VECTOR_DPI = 250
MIN_PIXELS, MAX_PIXELS = 1600, 3600
"""The range of the longer side of a rendered page."""
MAX_UPSCALING = 2


def is_image_name(name: str) -> bool:
    path = Path(name)
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def list_page_images(path: Path) -> list[Path]:
    """Return `path` if it is an image, or the images in the directory `path`: `2.png` before `10.png`."""
    files = [file for file in (path.iterdir() if path.is_dir() else [path]) if is_image_name(file.name)]
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda run: run[0].zfill(20), file.stem), file))


def hash_book(path: Path) -> str:
    """Return the SHA-256 of the file `path`, or of the page images in the directory `path`."""
    return hash_text(" ".join(map(hash_path, list_page_images(path)))) if path.is_dir() else hash_path(path)


def render_page(page: "pymupdf.Page") -> tuple["Image.Image", float]:
    """Return `page` in grayscale, near the resolution of its scan, and the number of pixels per point."""
    import pymupdf
    from PIL import Image

    # A compressed scan has a coarse background image under a fine text mask.
    scales = [
        (image["width"] * image["height"] / area) ** 0.5
        for image in page.get_image_info()
        if (area := abs(pymupdf.Rect(image["bbox"]))) > abs(page.rect) / 20
    ]
    scale, length = max(scales, default=VECTOR_DPI / 72), max(page.rect.width, page.rect.height)
    scale = min(max(scale, min(MIN_PIXELS / length, MAX_UPSCALING * scale)), MAX_PIXELS / length)
    pixmap = page.get_pixmap(matrix=pymupdf.Matrix(scale, scale), colorspace=pymupdf.csGRAY, annots=False)
    return Image.frombytes("L", (pixmap.width, pixmap.height), pixmap.samples), scale

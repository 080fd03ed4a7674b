"""Synthetic training data: random lines of a language's words, typeset and degraded like a scan."""

import io
import string
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from tiwizi.dataset_builders.ocr.network import (
    ASCENDER_HEIGHT,
    BASELINE,
    LINE_HEIGHT,
    STRETCH,
    UNKNOWN,
    Floats,
)

Pixels = NDArray[np.uint8]

LINE_WIDTH = 320
OVERSAMPLING = 2
ASCENDER = ASCENDER_HEIGHT * OVERSAMPLING
"""The height of `d` while typesetting, in pixels."""
CANVAS_HEIGHT, CANVAS_BASELINE = 96, 62
SYMBOLS = string.digits + ".,;:!?-–'\"«»()[]/=*+%&°•"
SYMBOL_VARIANTS = {"'": "’’‘", '"': "“”", "–": "—"}
"""Glyphs that share a label, since a scan hardly distinguishes them."""
UNKNOWN_GLYPHS = "αβδζθλξπφψΔΘΞΦΨΩжфщыюяБДЖЯⴰⴱⴳⴷⴹⴼⴽⵃⵄⵇⵉⵊⵍⵎⵖⵙⵛⵜⵟⵡⵢⵣبحخشصضطعغقكلمي§¶#@{}<>→√∞□■¥$£"
DOT_BELOW, CEDILLA, CARON, BREVE = "\u0323", "\u0327", "\u030c", "\u0306"
SPACING_MARKS = {DOT_BELOW: ".", CEDILLA: ",", CARON: "ˇ", BREVE: "˘"}
WORD_TEMPLATES = {
    "{}": 560, "{},": 55, "{}.": 50, "{}-": 70, "{}'": 6, "{} :": 7, "{}:": 5, "{} ;": 5, "{};": 4, "{} !": 6,
    "{}!": 4, "{} ?": 5, "{}?": 4, "{}...": 8, "{} ...": 4, "{}…": 4, "{} .": 5, "{} ,": 4, "« {}": 5,
    "{} »": 5, "«{}": 4, "{}».": 2, "{}.»": 2, '"{}': 5, '{}"': 5, '" {}': 2, "({}": 7, "{})": 5, "( {}": 2,
    "{} )": 2, "{}),": 2, "{}).": 2, "[{}": 2, "{}]": 2, "- {}": 8, "– {}": 6, "{} =": 3, "{}/": 3,
    "{}¹": 2, "{}²": 2, "{}³": 2, "{}⁴": 1, "l'{}": 16, "d'{}": 10, "L'{}": 3, "n'{}": 3, "s'{}": 3,
    "qu'{}": 3, "j'{}": 2, "(l)": 1, "Il": 2,
}  # fmt: skip


@dataclass(frozen=True)
class Vocabulary:
    """What the lines are made of."""

    letters: str
    """Lowercase letters of the language and of those that it quotes."""
    word_weights: Mapping[str, float]
    lookalikes: Mapping[str, str]
    """For each character that books print instead of a letter, that letter."""

    @cached_property
    def alphabet(self) -> str:
        capitals = "".join(capital for letter in self.letters if len(capital := letter.upper()) == 1)
        return "".join(dict.fromkeys(" " + UNKNOWN + self.letters + capitals + SYMBOLS))


class Glyph(NamedTuple):
    pixels: Pixels
    left: int
    top: int
    """Relative to the baseline, so negative for most glyphs."""
    advance: float


class Typeface:
    """The glyphs of the font file `path`, scaled to a common ascender height."""

    def __init__(self, path: Path) -> None:
        font = ImageFont.truetype(path, 100, layout_engine=ImageFont.Layout.BASIC)
        self.family, style = font.getname()
        self.is_regular = not any(word in (style or "") for word in ("Bold", "Italic", "Oblique"))
        self._font = font.font_variant(size=100 * ASCENDER / max(-font.getbbox("dH", anchor="ls")[1], 30))
        self._missing_glyph = self._render_glyph("\U0010fffd")
        self._glyphs: dict[str, Glyph | None] = {}
        self.space_width = self._font.getlength(" ")
        self.is_monospaced = self._font.getlength("i") == self._font.getlength("m")

    def get_glyph(self, character: str) -> Glyph | None:
        """Return the glyph of `character`, cropped to its ink, or None if the font lacks it."""
        if character not in self._glyphs:
            glyph, missing = self._render_glyph(character), self._missing_glyph
            is_missing = glyph and missing and np.array_equal(glyph.pixels, missing.pixels)
            self._glyphs[character] = None if is_missing else glyph
        return self._glyphs[character]

    def _render_glyph(self, character: str) -> Glyph | None:
        image = Image.new("L", (4 * ASCENDER, CANVAS_HEIGHT))
        ImageDraw.Draw(image).text((ASCENDER, CANVAS_BASELINE), character, 255, self._font, anchor="ls")
        if not (box := image.getbbox()):
            return None
        advance = self._font.getlength(character)
        return Glyph(np.asarray(image.crop(box)), box[0] - ASCENDER, box[1] - CANVAS_BASELINE, advance)


class LineGenerator:
    """Generates labelled line images from `vocabulary` and the font files `font_paths`."""

    def __init__(self, vocabulary: Vocabulary, font_paths: Sequence[Path], seed: int) -> None:
        self.vocabulary, self.random = vocabulary, Random(seed)
        self._words = list(vocabulary.word_weights)
        self._word_weights = list(accumulate(vocabulary.word_weights.values()))
        self._templates = [template for template, count in WORD_TEMPLATES.items() for _ in range(count)]
        self._variants: dict[str, str] = defaultdict(str, SYMBOL_VARIANTS)
        for lookalike, letter in vocabulary.lookalikes.items():
            if unicodedata.category(lookalike) != "Co":
                self._variants[letter] += lookalike
        self._letters_by_base: dict[str, str] = defaultdict(str)
        for letter in vocabulary.letters:
            self._letters_by_base[_get_base_letter(letter)] += letter
        self.typefaces = [Typeface(path) for path in font_paths]
        # Each family is equally likely, and its regular style most of all.
        totals: dict[str | None, int] = defaultdict(int)
        for typeface in self.typefaces:
            totals[typeface.family] += 1 + 3 * typeface.is_regular
        self._typeface_weights = [(1 + 3 * face.is_regular) / totals[face.family] for face in self.typefaces]
        self._sources: dict[str, list[Typeface]] = {}
        self._noise = np.random.default_rng(seed).standard_normal((400, 2400), np.float32)
        coarse = Image.fromarray(self._noise[:60, :360])
        self._blotches = np.asarray(coarse.resize((2400, 400), Image.Resampling.BICUBIC))

    def generate_line(self) -> tuple[Floats, str]:
        """Return an image of `LINE_HEIGHT` by `LINE_WIDTH` pixels, and its text."""
        random = self.random
        scale = OVERSAMPLING * random.triangular(0.84, 1.24, 1.0)
        canvas, text = self._typeset(
            self._sample_text(), int(LINE_WIDTH * scale / STRETCH * random.uniform(0.88, 1.14))
        )
        self._add_clutter(canvas)
        return self._simulate_scan(canvas, scale), text

    def find_sources(self, character: str) -> list[Typeface]:
        """Return the typefaces that have a glyph for `character`."""
        if character not in self._sources:
            self._sources[character] = [face for face in self.typefaces if face.get_glyph(character)]
        return self._sources[character]

    def _sample_text(self) -> str:
        """Return words with random case and punctuation. Random letters and marks prevent guessing."""
        random = self.random
        capitals_rate = random.choices((0.01, 0.5, 1.0), (86, 7, 7))[0]
        text = ""
        for word in random.choices(self._words, cum_weights=self._word_weights, k=16):
            kind = random.random()
            if kind < 0.07:
                word = "".join(random.choices(self.vocabulary.letters, k=random.randint(1, 6)))
            elif kind < 0.11:
                word = str(random.randrange(10 ** random.randint(1, 4)))
            elif kind < 0.125:
                word = "".join(random.choices(self.vocabulary.alphabet[2:], k=random.randint(1, 3)))
            elif kind < 0.133:
                word = UNKNOWN
            elif kind < 0.19:
                index = random.randrange(len(word))
                word = word[:index] + random.choice(self.vocabulary.letters) + word[index + 1 :]
            elif kind < 0.29:
                letter = random.choice(word)
                word = word.replace(letter, random.choice(self._letters_by_base[_get_base_letter(letter)]))
            if random.random() < capitals_rate:
                word = word.upper()
            elif random.random() < 0.14:
                word = word.capitalize()
            template = random.choice(self._templates)
            text += template.format(word) + " " * (template[-1] not in "-'/")
        return text[: random.randint(1, 20)] if random.random() < 0.06 else text

    def _typeset(self, text: str, width: int) -> tuple[Pixels, str]:
        """Draw as much of `text` as fits in `width` pixels, and return the image and the drawn text."""
        random = self.random
        face = random.choices(self.typefaces, self._typeface_weights)[0]
        is_typewritten = random.random() < (0.6 if face.is_monospaced else 0.04)
        tracking = random.triangular(-2.5, 3.5, -0.5)
        space_width = face.space_width * (
            random.uniform(0.85, 1.2) if face.is_monospaced else random.choice((0.8, 1, 1, 1, 1.2, 1.5, 2.4))
        )
        marks = {DOT_BELOW: CEDILLA} if random.random() < (0.4 if is_typewritten else 0.03) else {}
        marks |= {CARON: BREVE} if random.random() < 0.2 else {}
        canvas = np.zeros((CANVAS_HEIGHT, width), np.uint8)
        glyphs: dict[str, list[Glyph]] = {}
        if not face.is_monospaced and face.get_glyph("ﬁ") and random.random() < 0.4:
            text = text.replace("fi", "ﬁ")
        x, label = random.uniform(4, 30), ""
        for character in text:
            if character == " ":
                x += tracking + space_width * (random.uniform(1, 5) if random.random() < 0.03 else 1)
                label += " "
                continue
            if character not in glyphs:
                glyphs[character] = self._select_glyphs(character, face, marks)
            parts = glyphs[character]
            is_class = character in self.vocabulary.alphabet
            characters = character if is_class else unicodedata.normalize("NFKC", character)
            if not parts or not all(part in self.vocabulary.alphabet for part in characters):
                continue
            if x + parts[0].advance + 8 > width:
                break
            y = CANVAS_BASELINE + (round(random.gauss(0, 0.9)) if is_typewritten else 0)
            for glyph in parts:
                pixels = glyph.pixels
                if is_typewritten:
                    pixels = (pixels * random.uniform(0.65, 1)).astype(np.uint8)
                _draw_pixels(canvas, pixels, round(x) + glyph.left, y + glyph.top)
            x += parts[0].advance + tracking + random.uniform(-1, 1) * (1.8 if is_typewritten else 0.7)
            label += characters
        return canvas, " ".join(label.split())

    def _select_glyphs(self, character: str, face: Typeface, marks: Mapping[str, str]) -> list[Glyph]:
        """Return the glyphs that draw `character` as old books do: in any font, or with a separate mark.

        `marks` replaces combining marks, unless the result is another letter of the alphabet.
        """
        random = self.random
        base, *own_marks = list(unicodedata.normalize("NFD", character))
        if len(own_marks) == 1 and own_marks[0] in SPACING_MARKS and (body := face.get_glyph(base)):
            mark = marks.get(own_marks[0], own_marks[0])
            if unicodedata.normalize("NFC", base + mark) in self.vocabulary.alphabet:
                mark = own_marks[0]
            is_composed = mark != own_marks[0] or not face.get_glyph(character) or random.random() < 0.4
            if is_composed and (accent := face.get_glyph(SPACING_MARKS[mark])):
                return [body, self._position_mark(accent, body, mark)]
        if character == UNKNOWN:
            character = random.choice(UNKNOWN_GLYPHS)
        elif self._variants[character] and random.random() < 0.6:
            variants = self._variants[character]
            character = random.choice([other for other in variants if face.get_glyph(other)] or character)
        is_borrowed = character.isalpha() and not character.isascii() and random.random() < 0.08
        if is_borrowed or not face.get_glyph(character):
            face = random.choice(self.find_sources(character) or [face])
        glyph = face.get_glyph(character)
        return [glyph] if glyph else []

    def _position_mark(self, accent: Glyph, body: Glyph, mark: str) -> Glyph:
        random, (height, width) = self.random, accent.pixels.shape
        left = body.left + (body.pixels.shape[1] - width) // 2 + round(random.gauss(0, 1.8))
        if mark in (CARON, BREVE):
            return accent._replace(left=left, top=body.top - height - random.randint(1, 5))
        if mark == CEDILLA:
            return accent._replace(pixels=accent.pixels[-13:], left=left, top=random.randint(-1, 3))
        return accent._replace(left=left, top=random.randint(2, 7))

    def _add_clutter(self, canvas: Pixels) -> None:
        """Add parts of the neighboring lines, an underline and specks to `canvas`."""
        random, width = self.random, canvas.shape[1]
        line, pitch = canvas.copy(), round(ASCENDER * random.triangular(1.42, 2.2, 1.6))
        for offset in (-pitch, pitch):
            if random.random() < 0.7:
                _draw_pixels(canvas, np.roll(line, random.randrange(width), axis=1), 0, offset)
        if random.random() < 0.04:
            top = CANVAS_BASELINE + random.randint(3, 14)
            canvas[top : top + random.randint(1, 3), random.randrange(width // 2) :] = 255
        for _ in range(random.choice((0, 0, 0, 0, 2, 6, 20))):
            x, y = random.randrange(width), random.randrange(CANVAS_HEIGHT)
            canvas[y : y + random.randint(1, 3), x : x + random.randint(1, 3)] = 255

    def _simulate_scan(self, canvas: Pixels, scale: float) -> Floats:
        """Degrade `canvas`, and reduce it by the factor `scale` to the network's input size."""
        random, image = self.random, Image.fromarray(canvas)
        if random.random() < 0.35:
            shear, slope = random.choice((0, 0, random.uniform(-0.05, 0.25))), random.gauss(0, 0.004)
            matrix = 1, shear, -shear * CANVAS_BASELINE, slope, 1, -slope * image.width / 2
            image = image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.NEAREST)
        resolution = random.triangular(0.36, 1.0, 0.55)
        size = round(image.width * resolution), round(image.height * resolution)
        image = image.resize(size, Image.Resampling.BOX)
        image = image.filter(ImageFilter.BoxBlur(random.uniform(0.1, 1.7) * resolution))
        ink = np.asarray(image, np.float32) / 255
        ink *= 1 + random.triangular(0, 0.3, 0) * self._crop_randomly(self._blotches, size)
        ink += random.triangular(0, 0.12, 0) * self._crop_randomly(self._noise, size)
        if random.random() < 0.55:
            threshold = random.triangular(0.2, 0.6, 0.42) * min(float(ink.max()), 1)
            ink = (ink - max(threshold, 0.2)) * random.choice((3, 6, 100, 100)) + 0.5
        else:
            ink = ink * random.uniform(0.8, 1.5) + random.uniform(-0.1, 0.1)
        image = Image.fromarray((ink.clip(0, 1) * 255).astype(np.uint8))
        if random.random() < 0.15:
            image.save(stream := io.BytesIO(), "JPEG", quality=random.randint(20, 70))
            image = Image.open(stream)
        row_scale = scale * size[1] / CANVAS_HEIGHT
        top = CANVAS_BASELINE * size[1] / CANVAS_HEIGHT - (BASELINE + random.triangular(-2, 2)) * row_scale
        top = min(max(top, 0), size[1] - LINE_HEIGHT * row_scale - 0.01)
        box = 0, top, size[0], top + LINE_HEIGHT * row_scale
        image = image.resize((LINE_WIDTH, LINE_HEIGHT), Image.Resampling.BILINEAR, box)
        return np.asarray(image, np.float32) * np.float32(random.uniform(0.75, 1.1) / 255)

    def _crop_randomly(self, texture: Floats, size: tuple[int, int]) -> Floats:
        x, y = (
            self.random.randrange(total - part) for total, part in zip(texture.shape[::-1], size, strict=True)
        )
        return texture[y : y + size[1], x : x + size[0]]


def _get_base_letter(letter: str) -> str:
    return unicodedata.normalize("NFD", letter)[0]


def _draw_pixels(canvas: Pixels, pixels: Pixels, x: int, y: int) -> None:
    """Overlay `pixels` on `canvas` with their top left corner at `(x, y)`, clipped to the canvas."""
    pixels, x, y = pixels[max(-y, 0) :, max(-x, 0) :], max(x, 0), max(y, 0)
    target = canvas[y : y + pixels.shape[0], x : x + pixels.shape[1]]
    np.maximum(target, pixels[: target.shape[0], : target.shape[1]], out=target)

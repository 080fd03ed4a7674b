"""Reads a page image with Tiwizi's recognizer or, for a script that has none, with a model of Tesseract's."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median

import numpy as np
from PIL import Image
from tesserocr import PyResultIterator

from tiwizi.dataset_builders.ocr.network import (
    ASCENDER_HEIGHT,
    FRAME_WIDTH,
    STRETCH,
    UNKNOWN,
    Segment,
    WordScorer,
    choose_readings,
    find_segments,
    read_network,
)
from tiwizi.dataset_builders.ocr.pages import (
    CROP_MARGIN,
    LineBox,
    crop_line,
    erase_lines,
    extract_ink,
    find_lines,
    iterate_lines,
    open_tesseract,
    remove_skew,
    split_sheet,
)

ROTATIONS = (0, 180, 90, 270)
MIN_UPRIGHT_CONFIDENCE = 0.7
MIN_UPRIGHT_CHARACTERS = 20
"""A page with fewer characters, or a lower mean confidence, is also tried in the other `ROTATIONS`."""
RETRY_BELOW_PROBABILITY = 0.85
RETRY_SCALES = (0.87, 1.15)
MAX_RETRIES_PER_PAGE = 12
CHARACTER_HALF_WIDTH = 0.6
"""In ascender heights."""
TSV_LINE_LEVEL = "4"
TESSERACT_CONFIDENCE_RANGE = 50, 88
"""Mapped to 0 and 1: Tesseract seldom exceeds 93, and often gives a wrong word over 50."""
_search_letters = re.compile(r"[^\W\d_]{4}").search


@dataclass(frozen=True)
class Word:
    text: str
    left: float
    right: float
    confidence: float
    """The estimated probability that it is right."""


@dataclass(frozen=True)
class RecognizedLine:
    box: LineBox
    words: list[Word]
    """In logical order."""


@dataclass(frozen=True)
class RecognizedPage:
    left: int
    """Its offset on the sheet, in pixels."""
    lines: list[RecognizedLine]


class Engine(ABC):
    @abstractmethod
    def read_lines(self, ink: Image.Image, is_one_block: bool = False) -> list[RecognizedLine]:
        """Return the lines of the upright, deskewed page `ink`. `is_one_block` skips the column analysis."""

    def read_page(self, ink: Image.Image) -> list[RecognizedLine]:
        """Return the lines of `ink`, with the legible ones that the column analysis took for pictures."""
        lines = self.read_lines(ink)
        if not (remainder := erase_lines(ink, [line.box for line in lines])):
            return lines
        return lines + [
            line
            for line in self.read_lines(remainder, is_one_block=True)
            if any(
                word.confidence > MIN_UPRIGHT_CONFIDENCE and _search_letters(word.text) for word in line.words
            )
        ]

    def read_sheet(self, image: Image.Image) -> list[RecognizedPage]:
        """Return the one or two pages of the grayscale `image`, from left to right, in any orientation."""
        ink = extract_ink(image)
        attempts: list[tuple[float, list[RecognizedPage]]] = []
        for rotation in ROTATIONS:
            halves = split_sheet(ink.rotate(rotation, expand=True))
            pages = [RecognizedPage(left, self.read_page(remove_skew(half))) for left, half in halves]
            words = [word for page in pages for line in page.lines for word in line.words]
            character_count = sum(len(word.text) for word in words)
            # Counts the characters in confident words. Sideways text gives many confident single symbols.
            score = sum(word.confidence**2 * len(word.text) for word in words if len(word.text) > 2)
            if (
                character_count >= MIN_UPRIGHT_CHARACTERS
                and score > MIN_UPRIGHT_CONFIDENCE**2 * character_count
            ):
                return pages
            attempts.append((score * (1 if rotation else 2), pages))
        return max(attempts, key=lambda attempt: attempt[0])[1]


class NetworkEngine(Engine):
    """Reads with the recognizer file `model_path`. `score_words` chooses among the readings of a word."""

    def __init__(self, model_path: Path, score_words: WordScorer | None = None) -> None:
        self.network, self.score_words = read_network(model_path), score_words

    def read_lines(self, ink: Image.Image, is_one_block: bool = False) -> list[RecognizedLine]:
        boxes = find_lines(ink, is_one_block)
        lines = [(box, self._read_segments(ink, box)) for box in boxes]
        # A low probability often comes from a wrong estimate of the line's size.
        doubtful = sorted(range(len(lines)), key=lambda index: _score_line(lines[index]))
        for index in doubtful[:MAX_RETRIES_PER_PAGE]:
            box, page_height = boxes[index], median(box.height for box in boxes)
            heights = [page_height] * (0.5 < page_height / box.height < 2 and page_height != box.height)
            for height in (*heights, *(box.height * scale for scale in RETRY_SCALES)):
                if _score_line(lines[index]) < RETRY_BELOW_PROBABILITY:
                    rescaled = replace(box, height=height)
                    retry = rescaled, self._read_segments(ink, rescaled)
                    lines[index] = max(lines[index], retry, key=_score_line)
            if lines[index][0].height == page_height:
                boxes[index] = lines[index][0]
        readings = iter(choose_readings([segment for _, line in lines for segment in line], self.score_words))
        recognized = []
        for box, (read_box, segments) in zip(boxes, lines, strict=True):
            words = [_locate_word(read_box, segment, *next(readings)) for segment in segments]
            recognized.append(RecognizedLine(box, [word for word in words if word.text]))
        return [line for line in recognized if line.words]

    def _read_segments(self, ink: Image.Image, box: LineBox) -> list[Segment]:
        log_probabilities = self.network.compute_log_probabilities(crop_line(ink, box))
        segments = find_segments(log_probabilities, self.network.alphabet)
        if segments and (initial := self._read_drop_capital(ink, box.drop_capital)):
            # The language model decides whether the capital is a word of its own.
            candidates = {
                initial + space + text: probability / 2
                for text, probability in segments[0].candidates.items()
                for space in ("", " ")
            }
            segments[0] = replace(segments[0], candidates=candidates)
        return segments

    def _read_drop_capital(self, ink: Image.Image, box: LineBox | None) -> str:
        """Return the letter in `box`, or "" if it has something else, such as a rule or a picture."""
        if box is None:
            return ""
        # The margin of the crop would otherwise show the text beside the capital.
        segments = self._read_segments(ink.crop((0, 0, round(box.right) + 1, ink.height)), box)
        text = "".join(next(iter(segment.candidates)) for segment in segments)
        is_letter = len(text) == 1 and text.isalpha() and segments[0].optical_probability > 0.5
        is_rule = box.right - box.left < 0.2 * box.height
        return text.upper() if is_letter and not is_rule else ""


def _score_line(line: tuple[LineBox, list[Segment]]) -> float:
    """Return the mean probability of the best readings of a line, weighted by their widths."""
    segments = line[1]
    widths = [segment.last_frame - segment.first_frame + 1 for segment in segments]
    return fmean([segment.optical_probability for segment in segments], widths) if segments else 0.0


def _locate_word(box: LineBox, segment: Segment, text: str, confidence: float) -> Word:
    first, last = (
        box.left + ((frame + 0.5) * FRAME_WIDTH - CROP_MARGIN) * box.height / ASCENDER_HEIGHT / STRETCH
        for frame in (segment.first_frame, segment.last_frame)
    )
    margin = CHARACTER_HALF_WIDTH * box.height
    left, right = max(first - margin, box.left), min(last + margin, box.right)
    return Word(text, left, right, 0.0 if UNKNOWN in text else confidence)


class TesseractEngine(Engine):
    """Reads with the `.traineddata` file `model_path`."""

    def __init__(self, model_path: Path) -> None:
        self.model_path = model_path

    def read_lines(self, ink: Image.Image, is_one_block: bool = False) -> list[RecognizedLine]:
        lines = []
        with open_tesseract(ink, self.model_path, is_one_block) as api:
            # The iterator gives a right-to-left word backward, and the TSV output has no baselines.
            words_by_corner = _parse_words(api.GetTSVText(0))
            iterator = api.GetIterator()
            for box in iterate_lines(iterator):
                if words := words_by_corner.get((box.left, round(box.baseline - box.height))):
                    lines.append(RecognizedLine(replace(box, height=get_row_height(iterator)), words))
        return lines


def get_row_height(iterator: PyResultIterator) -> float:
    """Return Tesseract's estimate of the ascender height of the line at `iterator`."""
    attributes = iterator.RowAttributes()
    return float(max(attributes["row_height"] - abs(attributes["descenders"]), 1))


def _parse_words(tsv: str) -> dict[tuple[float, float], list[Word]]:
    """Return the words of each line in Tesseract's `tsv` output, by the line's top left corner."""
    lines: dict[tuple[float, float], list[Word]] = {}
    for row in tsv.splitlines():
        level, *_, left, top, width, _, confidence, text = row.split("\t")
        if level == TSV_LINE_LEVEL:
            words = lines[int(left), int(top)] = []
        elif text := text.strip(" \u200e\u200f"):
            probability = float(np.interp(float(confidence), TESSERACT_CONFIDENCE_RANGE, (0, 1)))
            words.append(Word(text, int(left), int(left) + int(width), probability))
    return lines

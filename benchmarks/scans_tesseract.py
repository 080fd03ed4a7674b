"""The design that `benchmarks.scans` compares with the recognizer: Tesseract's Latin model, corrected.

Each symbol's candidates are Tesseract's alternatives and the letters that the model lacks. A dot or a caron
is added where the image has one, and the language model chooses among the resulting words.
"""

import math
import unicodedata
from dataclasses import replace
from heapq import nlargest
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from tesserocr import RIL, PyResultIterator

from tiwizi.dataset_builders.ocr.engines import Engine, RecognizedLine, Word, get_row_height
from tiwizi.dataset_builders.ocr.network import Segment, WordScorer, choose_readings
from tiwizi.dataset_builders.ocr.pages import LineBox, iterate_lines, open_tesseract

SUBSTITUTES = {
    "y": "ɣ",
    "Y": "Ɣɣ",
    "v": "ɣ",
    "e": "ɛ",
    "s": "ɛ",
    "c": "ɛ",
    "g": "ɛ",
    "z": "ɛ",
    "E": "Ɛ",
    "€": "ɛƐ",
    "£": "ɛƐ",
}
SUBSTITUTE_PROBABILITY = 0.2
LETTERS_BY_MARK = {"\u0323": "dhrstzDHRSTZ", "\u030c": "cgCG"}
MARK_ERROR_RATE = 0.03
CANDIDATE_COUNT = 150
Symbol = tuple[float, dict[str, float]]
"""Its horizontal center, and the probability of each reading."""


class CorrectedTesseractEngine(Engine):
    def __init__(self, model_path: Path, score_words: WordScorer) -> None:
        self.model_path, self.score_words = model_path, score_words

    def read_lines(self, ink: Image.Image, is_one_block: bool = False) -> list[RecognizedLine]:
        labels, _ = ndimage.label(np.asarray(ink) > 110, np.ones((3, 3)))
        components = np.array([(y.start, y.stop, x.start, x.stop) for y, x in ndimage.find_objects(labels)])
        lines = []
        with open_tesseract(ink, self.model_path, is_one_block) as api:
            api.SetVariable("lstm_choice_mode", "2")
            api.Recognize()
            iterator = api.GetIterator()
            for box in iterate_lines(iterator):
                if words := _read_symbols(iterator):
                    box = replace(box, height=get_row_height(iterator))
                    _add_marks([symbol for word in words for symbol in word], box, components)
                    readings = choose_readings(list(map(_list_candidates, words)), self.score_words)
                    located = [
                        Word(text, word[0][0] - box.height / 3, word[-1][0] + box.height / 3, confidence)
                        for word, (text, confidence) in zip(words, readings, strict=True)
                    ]
                    lines.append(RecognizedLine(box, located))
        return lines


def _read_symbols(iterator: PyResultIterator) -> list[list[Symbol]]:
    """Return the symbols of each word in the line at `iterator`."""
    words: list[list[Symbol]] = []
    while not iterator.Empty(RIL.SYMBOL):
        if iterator.IsAtBeginningOf(RIL.WORD):
            words.append([])
        options = {
            choice.GetUTF8Text(): 0.3 * choice.Confidence() / 100 for choice in iterator.GetChoiceIterator()
        }
        options[iterator.GetUTF8Text(RIL.SYMBOL)] = 1.0
        options = {text: probability for text, probability in options.items() if text.strip() and probability}
        for text, probability in list(options.items()):
            for letter in SUBSTITUTES.get(text, ""):
                options[letter] = max(options.get(letter, 0), SUBSTITUTE_PROBABILITY * probability)
            base = unicodedata.normalize("NFD", text)[0]
            options[base] = max(options.get(base, 0), 0.5 * probability)
        left, _, right, _ = iterator.BoundingBox(RIL.SYMBOL)
        words[-1].append(((left + right) / 2, options))
        if iterator.IsAtFinalElement(RIL.TEXTLINE, RIL.SYMBOL) or not iterator.Next(RIL.SYMBOL):
            break
    return words


def _add_marks(symbols: list[Symbol], box: LineBox, components: np.ndarray) -> None:
    """Weight the marked forms of `symbols` by whether one of the page's `components` is such a mark."""
    top, bottom, left, right = components.T
    x = (left + right) / 2
    depth = ((top + bottom) / 2 - box.baseline - box.slope * (x - (box.left + box.right) / 2)) / box.height
    height, width = (bottom - top) / box.height, (right - left) / box.height
    is_small = (height > 0.07) & (height < 0.35) & (box.left < x) & (x < box.right)
    masks = {
        "\u0323": is_small & (width < 0.35) & (depth > 0.08) & (depth < 0.4),
        "\u030c": is_small & (width > 0.25) & (width < 0.7) & (depth > -1.35) & (depth < -0.7),
    }
    for mark, letters in LETTERS_BY_MARK.items():
        hosts = [symbol for symbol in symbols if not set(letters).isdisjoint(symbol[1])]
        # Tesseract's symbol boxes are inexact, so a mark supports every candidate near it.
        for center, options in hosts:
            distance = np.abs(x[masks[mark]] - center).min(initial=math.inf) / box.height
            probability = min(max(1.3 - 1.6 * distance, MARK_ERROR_RATE), 1 - MARK_ERROR_RATE)
            for letter in set(letters).intersection(options):
                marked = unicodedata.normalize("NFC", letter + mark)
                options[marked] = max(options.get(marked, 0), options[letter] * probability)
                options[letter] *= 1 - probability


def _list_candidates(word: list[Symbol]) -> Segment:
    beam = {"": 1.0}
    for _, options in word:
        extended = (
            (prefix + text, total * probability)
            for prefix, total in beam.items()
            for text, probability in options.items()
        )
        beam = dict(nlargest(CANDIDATE_COUNT, extended, key=lambda item: item[1]))
    return Segment(0, 0, beam)

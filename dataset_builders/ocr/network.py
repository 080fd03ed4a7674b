"""The line recognizer: a small convolutional network, its file format, and CTC beam search on its output."""

import math
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import nlargest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tiwizi.errors import TiwiziError, check_format_version
from tiwizi.utils.files import write_atomically

Floats = NDArray[np.float32]

FORMAT = 1
LINE_HEIGHT, BASELINE, ASCENDER_HEIGHT = 32, 23, 16
"""The geometry of an input line, in pixels. Ink is 1 and paper is 0."""
STRETCH = 1.12
"""A line is widened by this factor, so that a narrow double letter spans three frames."""
FRAME_WIDTH = 4
"""The number of pixel columns per output frame."""
UNKNOWN = "\ufffd"
"""The label of a glyph outside the alphabet."""


class Layer(NamedTuple):
    """A convolution followed by ReLU. It is residual if it preserves the shape of its input."""

    width_ratio: float
    """Its channel count, relative to the network's width."""
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: int = 1


LAYERS = (
    Layer(1 / 8, (4, 4), (2, 2), (1, 1)),
    Layer(1 / 4, (3, 3), (2, 2), (1, 1)),
    Layer(1 / 2, (3, 3), (2, 1), (1, 1)),
    Layer(1, (4, 1), (1, 1), (0, 0)),
    *(Layer(1, (1, 3), (1, 1), (0, dilation), dilation) for dilation in (1, 2, 1, 4, 1)),
)


@dataclass(frozen=True)
class Network:
    alphabet: str
    """The character of each class after class 0, which is the CTC blank."""
    weights: list[Floats]
    """For each of `LAYERS` and then the classifier: `(rows, columns, input channels, output channels)`."""
    biases: list[Floats]

    def compute_log_probabilities(self, line: Floats) -> Floats:
        """Return `(frames, classes)` log-probabilities for `line`, an image of `LINE_HEIGHT` rows."""
        features = line[:, :, None]
        for layer, weight, bias in zip(LAYERS, self.weights, self.biases, strict=False):
            output = np.maximum(_convolve(features, layer, weight) + bias, 0)
            features = features + output if output.shape == features.shape else output
        logits = features[0] @ self.weights[-1][0, 0] + self.biases[-1]
        logits -= logits.max(axis=1, keepdims=True)
        return np.asarray(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))


def _convolve(features: Floats, layer: Layer, weight: Floats) -> Floats:
    """Convolve `(rows, columns, channels)` `features` with `weight`, as one matrix product."""
    padded = np.pad(features, (*((size, size) for size in layer.padding), (0, 0)))
    extent = layer.kernel[0], (layer.kernel[1] - 1) * layer.dilation + 1
    windows = sliding_window_view(padded, extent, axis=(0, 1))
    windows = windows[:: layer.stride[0], :: layer.stride[1], :, :, :: layer.dilation]
    return np.asarray(np.tensordot(windows.transpose(0, 1, 3, 4, 2), weight, 3))


def write_network(network: Network, path: Path) -> None:
    """Write `network` to `path` atomically, with 16-bit weights."""
    arrays: dict[str, Any] = {"format": np.array(FORMAT), "alphabet": np.array(network.alphabet)}
    for index, (weight, bias) in enumerate(zip(network.weights, network.biases, strict=True)):
        arrays |= {f"weight_{index}": weight.astype(np.float16), f"bias_{index}": bias}
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        np.savez_compressed(stream, allow_pickle=False, **arrays)


def read_network(path: Path) -> Network:
    indexes = range(len(LAYERS) + 1)
    try:
        with path.open("rb") as stream, np.load(stream) as arrays:
            check_format_version(int(arrays["format"]), FORMAT, path)
            return Network(
                str(arrays["alphabet"]),
                [arrays[f"weight_{index}"].astype(np.float32) for index in indexes],
                [arrays[f"bias_{index}"] for index in indexes],
            )
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise TiwiziError(f"{path} is corrupt: train it again with `tiwizi recognizer`") from error


WordScorer = Callable[[Sequence[str]], NDArray[np.float64]]
"""Returns the log-probability of each token, which is a word with its punctuation."""

BLANK, SPACE = 0, 1
BEAM_WIDTH = 12
MIN_CLASS_PROBABILITY = 1e-3
MIN_CERTAIN_SPACE_PROBABILITY = 0.9
MIN_OPTICAL_RATIO = 0.02
"""The language model chooses only among readings with at least this fraction of the best probability."""
LANGUAGE_MODEL_WEIGHT = 0.5
MISSPELLING_COST, MAX_LOG_DISCOUNT = 2.8, 1.5
"""In nats: per character of a misspelled word, and the most by which a known word outweighs it."""


@dataclass(frozen=True)
class Segment:
    """The frames of a line between two certain spaces."""

    first_frame: int
    last_frame: int
    candidates: dict[str, float]
    """The probability of each reading that the image supports, the best first."""

    @property
    def optical_probability(self) -> float:
        return next(iter(self.candidates.values()))


def find_segments(log_probabilities: Floats, alphabet: str) -> list[Segment]:
    """Split the `(frames, classes)` `log_probabilities` of a line at its spaces, and list the readings."""
    probabilities = np.exp(log_probabilities)
    # The network may spread one space over adjacent frames.
    no_space = 1 - probabilities[:, SPACE]
    is_certain = 1 - no_space * np.roll(no_space, 1) * np.roll(no_space, -1) > MIN_CERTAIN_SPACE_PROBABILITY
    best_classes = probabilities.argmax(axis=1)
    cuts = np.flatnonzero(is_certain & (best_classes <= SPACE) & (no_space < 0.7)).tolist()
    segments = []
    for start, stop in zip([0, *(cut + 1 for cut in cuts)], [*cuts, len(probabilities)], strict=True):
        character_frames = np.flatnonzero(best_classes[start:stop] > SPACE)
        if len(character_frames):
            first, last = (start + int(character_frames[index]) for index in (0, -1))
            segments.append(Segment(first, last, search_beam(probabilities[start:stop], alphabet)))
    return segments


def search_beam(probabilities: Floats, alphabet: str) -> dict[str, float]:
    """Return the most probable strings of the `(frames, classes)` `probabilities`, the best first."""
    frames: list[list[tuple[str, float]]] = [[] for _ in probabilities]
    labels = ["", *alphabet]
    for frame, index in np.argwhere(probabilities > MIN_CLASS_PROBABILITY).tolist():
        frames[frame].append((labels[index], float(probabilities[frame, index])))
    # A state is a prefix and the label of its last frame, which is "" for a blank.
    beam = {("", ""): 1.0}
    for options in frames:
        extended: dict[tuple[str, str], float] = defaultdict(float)
        for (prefix, previous), total in beam.items():
            for label, probability in options:
                extended[prefix if label == previous else prefix + label, label] += total * probability
        beam = dict(nlargest(2 * BEAM_WIDTH, extended.items(), key=lambda item: item[1]))
    totals: dict[str, float] = defaultdict(float)
    for (prefix, _), total in beam.items():
        totals[" ".join(prefix.split())] += total
    best = nlargest(BEAM_WIDTH, totals.items(), key=lambda item: item[1])
    return {text: total for text, total in best if total >= MIN_OPTICAL_RATIO * best[0][1]}


def choose_readings(segments: Sequence[Segment], score_words: WordScorer | None) -> list[tuple[str, float]]:
    """Return the most probable reading of each of `segments`, and the probability that it is right."""
    tokens = list(
        {token: None for segment in segments for text in segment.candidates for token in text.split()}
    )
    scores = dict(zip(tokens, score_words(tokens).tolist(), strict=True)) if score_words and tokens else {}
    readings = []
    for segment in segments:
        priors = {text: sum(scores.get(token, 0.0) for token in text.split()) for text in segment.candidates}
        best_prior = max(priors.values())
        weights = {
            text: probability * math.exp(LANGUAGE_MODEL_WEIGHT * (priors[text] - best_prior))
            for text, probability in segment.candidates.items()
        }
        text = max(weights, key=weights.__getitem__)
        # The readings outside the candidates are many for an illegible word. They count as one misspelling.
        advantage = best_prior + MISSPELLING_COST * (len(text) + 1) if scores else 0.0
        discount = math.exp(-min(max(LANGUAGE_MODEL_WEIGHT * advantage, 0), MAX_LOG_DISCOUNT))
        other_weight = max(1 - sum(segment.candidates.values()), 0) * discount
        readings.append((text, weights[text] / (sum(weights.values()) + other_weight)))
    return readings

"""The network, its decoding, its training data and the `recognizer` command."""

from collections import Counter
from itertools import groupby, product

import numpy as np
import pytest
import torch

from tests.support.legacy_pdf import load_builtin_font
from tiwizi.dataset_builders.ocr.models import RECOGNIZER_FILENAME, build_vocabulary, find_recognizer
from tiwizi.dataset_builders.ocr.network import (
    LINE_HEIGHT,
    Segment,
    choose_readings,
    read_network,
    search_beam,
    write_network,
)
from tiwizi.dataset_builders.ocr.rendering import LINE_WIDTH, LineGenerator
from tiwizi.dataset_builders.ocr.training import TrainableNetwork
from tiwizi.errors import TiwiziError
from tiwizi.profiles import load_profile


@pytest.fixture
def font_path(tmp_path):
    (path := tmp_path / "serif.otf").write_bytes(load_builtin_font())
    return path


def test_numpy_inference_equals_torch(tmp_path):
    torch.manual_seed(0)
    model, images = TrainableNetwork(" ab", 16), torch.rand(3, 1, LINE_HEIGHT, 101)
    model(images)  # Gives batch normalization some statistics to fold.
    write_network(model.export_network(), tmp_path / "network.npz")
    actual = read_network(tmp_path / "network.npz").compute_log_probabilities(images[0, 0].numpy())
    np.testing.assert_allclose(actual, model(images)[:, 0].detach(), atol=5e-3)


def test_a_corrupt_recognizer_is_named(tmp_path):
    (path := tmp_path / RECOGNIZER_FILENAME).write_bytes(b"PK\3\4")
    with pytest.raises(TiwiziError, match="tiwizi recognizer"):
        read_network(path)


@pytest.mark.parametrize("seed", range(5))
def test_beam_search_sums_every_alignment(seed):
    probabilities = np.random.default_rng(seed).dirichlet([3, 3, 3], 3)
    expected = Counter()
    for classes in product(range(3), repeat=3):
        text = "".join(["", "a", "b"][index] for index, _ in groupby(classes))
        expected[text] += probabilities[range(3), classes].prod()
    actual = search_beam(probabilities, "ab")
    assert list(actual)[:3] == [text for text, _ in expected.most_common(3)]
    assert actual == pytest.approx({text: expected[text] for text in actual})


@pytest.mark.parametrize(("probability", "expected"), [(0.3, "ɣ"), (0.005, "y")])
def test_the_language_model_chooses_only_a_reading_that_the_image_supports(probability, expected):
    candidates = search_beam(np.array([[0, 1 - probability, probability]]), "yɣ")
    ((text, _),) = choose_readings(
        [Segment(0, 0, candidates)],
        lambda tokens: np.array([0.0 if token == "ɣ" else -50.0 for token in tokens]),
    )
    assert text == expected


def test_rendered_lines_are_what_the_shipped_recognizer_reads(kabyle, font_path):
    network = read_network(find_recognizer(kabyle))
    generator = LineGenerator(build_vocabulary(kabyle), [font_path], seed=0)
    exact_count = 0
    for image, text in (generator.generate_line() for _ in range(40)):
        assert image.shape == (LINE_HEIGHT, LINE_WIDTH)
        candidates = search_beam(np.exp(network.compute_log_probabilities(image)), network.alphabet)
        exact_count += next(iter(candidates)) == text
    assert exact_count >= 15


def test_a_profile_shares_the_recognizer_only_if_it_has_all_the_letters(kabyle, tmp_path):
    def find(letters):
        return find_recognizer(kabyle.model_copy(update={"directory": tmp_path, "letters": letters}))

    assert (find("abḍɣ"), find("abŋ")) == (find_recognizer(kabyle), None)
    assert find_recognizer(load_profile("fa")) is None


def test_the_command_trains_a_recognizer_for_the_profile(cli, kabyle, font_path, tmp_path):
    cli("recognizer", font_path, "--lang", "kab", "--out", tmp_path, "--minutes", "0.005", "--width", "16")
    assert set(kabyle.letters) < set(read_network(tmp_path / RECOGNIZER_FILENAME).alphabet)

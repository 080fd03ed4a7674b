"""A corpus, a tokenizer and a Llama small enough to train in a second. The sentences are model-written."""

from itertools import product
from random import Random

import pytest

from tests.support.releases import OPEN, write_dataset

SUBJECTS = ["Aqcic", "Argaz", "Amɣar", "Gma", "Uccen", "Aselmad", "Ameddakel-iw", "Baba"]
VERBS = ["yečča", "yewwi-d", "yuɣ", "yeẓra", "iḥemmel", "yeǧǧa", "yufa-d", "yeṭṭef"]
OBJECTS = ["aɣrum", "tazart", "adlis", "aɛeqqa", "tiẓurin", "seksu"]
ENDINGS = ["iḍelli.", "ass-a.", "deg taddart.", "taṣebḥit!"]

TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "vocab_size": 384,
    "max_length": 32,
    "per_device_train_batch_size": 8,
    "max_steps": 6,
    "eval_steps": 2,
}


def generate_sentences(count=400, seed=0):
    return Random(seed).sample(
        [" ".join(words) for words in product(SUBJECTS, VERBS, OBJECTS, ENDINGS)], count
    )


def write_corpus(directory, texts=None, *, config="default", source=OPEN):
    """A corpus release whose last two twentieths are validation and test."""
    texts = texts or generate_sentences()
    held = len(texts) // 20
    cut = len(texts) - 2 * held
    splits = {"train": texts[:cut], "validation": texts[cut : cut + held], "test": texts[cut + held :]}
    write_dataset(directory, [(config, split, source.name, rows) for split, rows in splits.items()], [source])
    return directory


def create_tiny_recipe(corpus, **keys):
    from tiwizi.training.scratch.recipes import PretrainRecipe

    return PretrainRecipe(**(TINY | {"dataset_name": str(corpus)} | keys))


@pytest.fixture(scope="session")
def tiny_corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("tiny") / "corpus")


@pytest.fixture(scope="session")
def tiny_model(tiny_corpus, tmp_path_factory):
    """A model's release directory, trained until it writes such sentences and ends them. Do not change it."""
    from tiwizi.training.pretrain import pretrain

    directory = tmp_path_factory.mktemp("tiny") / "model"
    pretrain(
        create_tiny_recipe(tiny_corpus, max_steps=100, eval_steps=50, max_length=64, learning_rate=0.01),
        directory,
    )
    return directory

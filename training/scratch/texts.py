"""The train, validation and test texts of pretraining. Nothing here imports torch."""

from dataclasses import dataclass
from functools import partial

import polars as pl

from tiwizi.errors import TiwiziError
from tiwizi.inputs import MODEL_FILES, TOKENIZER_FILES, OpenedModel, open_dataset, open_model
from tiwizi.manifest import Input, merge_provenance
from tiwizi.normalize import ChatRespeller
from tiwizi.profiles import load_profile
from tiwizi.training.core.inputs import name_held_out_split, read_splits
from tiwizi.training.scratch.recipes import VOCAB_FACTOR, PretrainRecipe, Spelling, resolve_auto_settings

CONVERSATIONS = "conversations"
HELD_OUT_SPLITS = ("test", "validation")


@dataclass(frozen=True)
class TextSplits:
    train: pl.Series
    validation: pl.Series
    test: pl.Series
    inputs: list[Input]
    language: str | None
    is_chat: bool
    test_name: str
    """The origin of the test rows, as the card states it."""


@dataclass(frozen=True)
class PretrainingSources:
    texts: TextSplits | None
    """None in a dry run without a dataset."""
    replay: TextSplits | None
    parent: OpenedModel | None
    """Where the tokenizer comes from, and the weights too if it is a model."""

    def resolve_recipe(self, recipe: PretrainRecipe, vocab_factor: float = VOCAB_FACTOR) -> PretrainRecipe:
        """Return `recipe` with its `auto_settings` chosen for the training text."""
        if not (recipe.auto_settings and self.texts):
            return recipe
        character_count = int(self.texts.train.str.len_chars().cast(pl.Int64).sum())
        return resolve_auto_settings(recipe, character_count, vocab_factor)

    @property
    def inputs(self) -> list[Input]:
        return merge_provenance(*(part.inputs for part in (self.texts, self.replay, self.parent) if part))


def open_pretraining_sources(recipe: PretrainRecipe) -> PretrainingSources:
    """Open the datasets, and the model or tokenizer, that `recipe` names."""
    open_rows = partial(open_texts, lang=recipe.lang, publishable_only=recipe.publishable_only)
    texts = replay = parent = None
    if recipe.dataset_name:
        texts = open_rows(
            recipe.dataset_name, recipe.dataset_config, column=recipe.text_column, spelling=recipe.spelling
        )
    if recipe.replay_dataset:
        replay = open_rows(recipe.replay_dataset, spelling=recipe.replay_spelling)
    if location := recipe.model_name_or_path or recipe.tokenizer_name_or_path:
        parent = open_model(location, MODEL_FILES if recipe.model_name_or_path else TOKENIZER_FILES)
    return PretrainingSources(texts, replay, parent)


def open_texts(
    location: str,
    config: str | None = None,
    *,
    column: str = "text",
    spelling: Spelling = "standard",
    lang: str | None = None,
    publishable_only: bool = False,
) -> TextSplits:
    """Read `column` of the dataset at `location`, in `spelling`, holding out any split that it lacks."""
    dataset = open_dataset(location, config, publishable_only=publishable_only)
    splits = {name: rows[column] for name, rows in read_splits(dataset, column, HELD_OUT_SPLITS).items()}
    language = load_profile(lang).code if lang else dataset.language
    if spelling == "chat":
        respeller = _make_respeller(lang or language, location)
        splits = {name: respeller.column(texts) for name, texts in splits.items()}
    is_chat = spelling == "chat" or (config or "").startswith((CONVERSATIONS, "chat_spelling", "respelt"))
    part = name_held_out_split(dataset, "test", column)
    test_name = f"{dataset.inputs[0].name} ({part})"
    return TextSplits(
        **splits, inputs=dataset.inputs, language=language, is_chat=is_chat, test_name=test_name
    )


def _make_respeller(language: str | None, location: str) -> ChatRespeller:
    if language is None:
        raise TiwiziError(f"{location} does not state its language, which chat spelling needs: add --lang")
    return ChatRespeller(load_profile(language))

"""Replay: text or conversations that a model should not forget, mixed in by token count."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import datasets
import polars as pl
from huggingface_hub import snapshot_download

from tiwizi.conversations import (
    RecordFormatError,
    check_layout,
    expand_record,
    is_table_file,
    open_conversations,
    parse_conversation,
)
from tiwizi.errors import TiwiziError, suggest_choice
from tiwizi.hub.access import parse_hub_id, translate_hub_errors
from tiwizi.inputs import mark_hub_input, mark_local_input, open_dataset, read_card_license
from tiwizi.manifest import CARD_FILENAME, MANIFEST_FILENAME, Input, merge_provenance
from tiwizi.textfiles import read_lines
from tiwizi.training.adapters.chats import ChatFormat
from tiwizi.training.adapters.documents import tokenize_documents
from tiwizi.training.adapters.recipes import PackedRecipe, Replay, SftRecipe
from tiwizi.training.adapters.trainer import Example, count_tokens, take_tokens
from tiwizi.training.adapters.tuning import MixturePart, TrainingData
from tiwizi.training.core.inputs import fill_license, iterate_shuffled_batches, select_split
from tiwizi.utils.files import hash_path

# Text that is seen more often than this is memorized.
MAX_REPLAY_EPOCHS = 4
STREAMING_BATCH_SIZE = 64


class ReplaySource:
    """A Tiwizi dataset, a file or a Hub dataset, which is streamed.

    With `accepts_chats`, a source in a layout of conversations is read as such, unless it names a column.
    """

    def __init__(self, replay: Replay, publishable_only: bool, accepts_chats: bool = False) -> None:
        self.replay = replay
        self._accepts_chats = accepts_chats and replay.column == "text"
        self._rows: pl.Series | None = None
        location, path = replay.dataset_name, Path(replay.dataset_name)
        if path.is_file() and ".txt" in path.suffixes:
            self._rows = pl.Series([line for line in read_lines(path) if line.strip()], dtype=pl.String)
            source = Input(name=path.name, location=path.name, revision=hash_path(path))
            inputs = [mark_local_input(source, path)]
        elif is_table_file(path):
            if not self._accepts_chats:
                raise TiwiziError(
                    f"{path}: replay reads .txt files and datasets; make one of it with 'tiwizi build'"
                )
            inputs = self._read_chats(publishable_only and not replay.licence)
        elif stream := _open_streamed_dataset(location):
            inputs = [stream]
        else:
            dataset = open_dataset(location, replay.dataset_config, publishable_only=publishable_only)
            if self._has_chats(name for rows in dataset.splits.values() for name in rows.collect_schema()):
                inputs = self._read_chats(publishable_only)
            else:
                texts = select_split(dataset, "train", replay.column).select(replay.column)
                self._rows, inputs = texts.collect().to_series(), dataset.inputs
        self.inputs = fill_license(inputs, replay.licence)
        self.name = self.inputs[0].name + (f" ({replay.dataset_config})" if replay.dataset_config else "")

    def tokenize(
        self, tokenizer: Any, max_length: int, tokens: float, seed: int, chat_format: ChatFormat | None = None
    ) -> list[Example]:
        """Return examples of about `tokens` tokens, over at most `MAX_REPLAY_EPOCHS` epochs."""

        def iterate_examples() -> Iterator[Example]:
            rows = self._rows
            for batch in self._stream_batches() if rows is None else iterate_shuffled_batches(rows, seed):
                if isinstance(batch[0], str):
                    yield from tokenize_documents(tokenizer, [batch], max_length)
                elif chat_format:
                    yield from chat_format.tokenize([batch], max_length, Counter())

        examples = take_tokens(iterate_examples(), tokens)
        if not examples:
            raise TiwiziError(f"the replay source {self.name} has no text")
        return take_tokens(islice(cycle(examples), len(examples) * MAX_REPLAY_EPOCHS), tokens)

    def _has_chats(self, columns: Iterable[str]) -> bool:
        try:
            check_layout(self.replay.dataset_name, columns, {})
        except TiwiziError:
            return False
        return self._accepts_chats

    def _read_chats(self, publishable_only: bool) -> list[Input]:
        dataset = open_conversations(
            self.replay.dataset_name, self.replay.dataset_config, publishable_only=publishable_only
        )
        if "train" not in dataset.splits:
            raise TiwiziError(f"the replay source {dataset.inputs[0].name} has no 'train' split")
        self._rows = dataset.splits["train"].select("messages").collect().to_series()
        return dataset.inputs

    def _stream_batches(self) -> Iterator[list[Any]]:
        source, column = self.inputs[0], self.replay.column
        with translate_hub_errors(source.name, "dataset"):
            try:
                rows = datasets.load_dataset(
                    source.name,
                    self.replay.dataset_config,
                    split="train",
                    revision=source.revision,
                    streaming=True,
                )
            except (ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
                raise TiwiziError(f"the replay source {self.name} does not load: {error}") from None
            for batch in rows.iter(STREAMING_BATCH_SIZE):
                if self._has_chats(batch):
                    records = (
                        dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)
                    )
                    yield [_parse_chat(item) for record in records for item in expand_record(record, {})]
                elif column not in batch:
                    raise TiwiziError(
                        f"{self.name} has no column '{column}'; {suggest_choice(column, batch)}"
                    )
                elif texts := [text for text in batch[column] if isinstance(text, str) and text.strip()]:
                    yield texts


def _parse_chat(record: Any) -> list[dict[str, Any]] | None:
    try:
        return parse_conversation(record).messages
    except RecordFormatError:
        return None


def _open_streamed_dataset(location: str) -> Input | None:
    """Describe the Hub dataset at `location` from its card. Return None for a directory or a release."""
    hub_id = None if Path(location).exists() else parse_hub_id(location)
    if hub_id is None:
        return None
    with translate_hub_errors(hub_id.repo):
        snapshot = snapshot_download(
            hub_id.repo,
            repo_type="dataset",
            revision=hub_id.revision,
            allow_patterns=[CARD_FILENAME, MANIFEST_FILENAME],
        )
    directory = Path(snapshot)
    if (directory / MANIFEST_FILENAME).exists():
        return None
    source = Input(
        name=hub_id.repo,
        location=hub_id.repo,
        revision=directory.name,
        licence=read_card_license(directory / CARD_FILENAME),
    )
    return mark_hub_input(source, "dataset")


def open_replay_sources(recipe: PackedRecipe) -> list[ReplaySource]:
    """Open the `replay` of `recipe`. Only `sft` accepts conversations."""
    accepts_chats = isinstance(recipe, SftRecipe)
    return [ReplaySource(replay, recipe.publishable_only, accepts_chats) for replay in recipe.replay]


def mix_replay(
    training_data: TrainingData, recipe: PackedRecipe, replays: Sequence[ReplaySource]
) -> TrainingData:
    """Add `replays` to `training_data`. Fractions are of tokens, since rows differ greatly in length."""
    tokenizer = training_data.base_model.tokenizer
    chat_format = ChatFormat(tokenizer, recipe.assistant_only_loss) if isinstance(recipe, SftRecipe) else None
    total = count_tokens(training_data.train) / recipe.target_fraction
    train, parts = list(training_data.train), []
    for source in replays:
        fraction = source.replay.share
        examples = source.tokenize(tokenizer, recipe.max_length, total * fraction, recipe.seed, chat_format)
        train += examples
        parts.append(MixturePart(source.name, count_tokens(examples), fraction))
    inputs = merge_provenance(*(source.inputs for source in replays))
    return replace(training_data, train=train, inputs=inputs, mixture=[*training_data.mixture, *parts])

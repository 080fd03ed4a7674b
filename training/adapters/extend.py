"""`tiwizi tokenizer extend`: more tokens for a language, and an embedding for each."""

import tempfile
from pathlib import Path
from typing import Any

import polars as pl

from tiwizi.details import ExtensionDetails
from tiwizi.errors import TiwiziError
from tiwizi.evaluation.comparison import measure_tokens_per_word
from tiwizi.inputs import TOKENIZER_FILES, OpenedDataset, open_dataset, open_model
from tiwizi.lineage import write_merged
from tiwizi.lineage.merging import read_tokenizer
from tiwizi.lineage.weights import ADAPTER_CONFIG
from tiwizi.manifest import Manifest, merge_provenance
from tiwizi.profiles import load_profile
from tiwizi.release import create_release
from tiwizi.training.adapters.model import open_base_model
from tiwizi.training.adapters.recipes import ExtendRecipe
from tiwizi.training.adapters.vocabulary import continue_bpe, count_weighted_words
from tiwizi.training.core.inputs import check_output, find_main_column, flatten_to_text, select_split
from tiwizi.utils.logging import logger

MAX_SCORED_ROWS = 2000


def extend(recipe: ExtendRecipe, out: str | Path) -> Manifest:
    """Add tokens for a language to a tokenizer and, if the base is a model, rows to its embeddings.

    Args:
        recipe: The base, the dataset and the number of tokens to add.
        out: The release directory to write.
    """
    out = Path(out)
    with create_release(out) as writer:
        dataset = open_dataset(recipe.data, recipe.dataset_config, publishable_only=recipe.publishable_only)
        language = load_profile(recipe.lang).code if recipe.lang else dataset.language
        base = open_model(recipe.base, TOKENIZER_FILES)
        is_model = any((base.directory / name).is_file() for name in ("config.json", ADAPTER_CONFIG))
        base_model = open_base_model(recipe.base) if is_model and not recipe.tokenizer_only else None
        check_output(out, "model" if base_model else "tokenizer", recipe.base)
        before = base_model.tokenizer if base_model else read_tokenizer(base.directory)
        after, pieces = extend_tokenizer(before, _read_texts(dataset, "train"), recipe.add)
        if base_model:
            base_model = base_model.with_tokens(after, pieces)
            base = base_model.lineage.opened
            write_merged(base_model.grow_lineage(), writer.directory, tokenizer=after)
            base_model.write_extension_record(writer.directory)
        else:
            after.save_pretrained(writer.directory)
        split, scores = _score_tokenizers(dataset, before, after)
        return writer.finish(
            Manifest(
                kind="model" if base_model else "tokenizer",
                card="extension",
                title=f"{base.inputs[0].name.rpartition('/')[2]} with {len(pieces):,} more tokens",
                language=language,
                recipe=recipe.dump_portable(),
                inputs=merge_provenance(base.inputs, dataset.inputs),
                counts={"base_tokens": len(before), "new_tokens": len(pieces)},
                scores=scores,
                details=ExtensionDetails(base=base.inputs[0].name, scored_split=split),
                metadata={"library_name": "transformers"},
            )
        )


def extend_tokenizer(tokenizer: Any, rows: pl.LazyFrame, add: int) -> tuple[Any, dict[int, list[int]]]:
    """Return `tokenizer` with `add` tokens learned from `rows`, and the existing tokens that spell each."""
    logger.info(f"Learning {add:,} tokens")
    continued = continue_bpe(tokenizer.backend_tokenizer, count_weighted_words(rows), add)
    if not continued.pieces:
        raise TiwiziError("the text repeats nothing that the tokenizer lacks: there is no token to add")
    if len(continued.pieces) < add:
        logger.info(f"The text has only {len(continued.pieces):,} tokens worth adding")
    # Through its files, because a class may rebuild its backend on loading: what is used is what is saved.
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save_pretrained(directory)
        continued.tokenizer.save(str(Path(directory, "tokenizer.json")))
        return read_tokenizer(Path(directory)), continued.pieces


def _read_texts(dataset: OpenedDataset, split: str) -> pl.LazyFrame:
    return flatten_to_text(select_split(dataset, split, find_main_column(dataset)))


def _score_tokenizers(dataset: OpenedDataset, before: Any, after: Any) -> tuple[str, dict[str, float]]:
    split = "validation" if "validation" in dataset.splits else "train"
    texts = _read_texts(dataset, split).select("text").head(MAX_SCORED_ROWS).collect().to_series().to_list()
    return split, {
        "base_tokens_per_word": measure_tokens_per_word(before, texts),
        "tokens_per_word": measure_tokens_per_word(after, texts),
    }

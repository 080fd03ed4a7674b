"""Training a tokenizer: byte-level BPE, or whole words for the baseline."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tiwizi.details import TokenizerDetails
from tiwizi.evaluation.comparison import measure_tokens_per_word
from tiwizi.inputs import END_OF_TEXT
from tiwizi.manifest import Manifest, merge_provenance
from tiwizi.release import check_replaceable, create_release
from tiwizi.training.scratch.recipes import TokenizerKind, TokenizerRecipe
from tiwizi.training.scratch.texts import CONVERSATIONS, open_texts
from tiwizi.utils.logging import track_progress

UNKNOWN_WORD = "<unk>"
# Qwen's pattern, which llama.cpp knows. It keeps a hyphen with the clitic that follows: yenna|-yas.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORD_OR_PUNCTUATION = r"\w+|[^\w\s]"
# The model learns rows with the end token between them, so a reply is the next row.
CHAT_TEMPLATE = (
    "{{ eos_token }}{% for message in messages %}{{ message['content'] }}{{ eos_token }}{% endfor %}"
)
BATCH_SIZE = 10_000


def train_tokenizer(recipe: TokenizerRecipe, out: str | Path) -> Manifest:
    """Train a new tokenizer on a dataset's train split.

    Args:
        recipe: The dataset, the kind of tokenizer and its vocabulary size.
        out: The release directory to write.
    """
    out = Path(out)
    check_replaceable(out, "tokenizer")
    texts = open_texts(
        recipe.data,
        recipe.dataset_config,
        spelling=recipe.spelling,
        lang=recipe.lang,
        publishable_only=recipe.publishable_only,
    )
    parts, inputs = [texts.train], texts.inputs
    if recipe.chat_data:
        chat = open_texts(recipe.chat_data, CONVERSATIONS, publishable_only=recipe.publishable_only)
        parts, inputs = parts + [chat.train] * recipe.chat_weight, merge_provenance(inputs, chat.inputs)
    tokenizer = learn_tokenizer(parts, recipe.kind, recipe.vocab_size)
    counts = {"tokens": len(tokenizer), "rows": len(texts.train)}
    if recipe.kind == "word":
        counts |= count_word_types(texts.train, texts.validation, tokenizer)
    with create_release(out) as writer:
        tokenizer.save_pretrained(writer.directory)
        manifest = Manifest(
            kind="tokenizer",
            title=f"A tokenizer of {len(tokenizer):,} tokens",
            language=texts.language,
            recipe=recipe.dump_portable(),
            inputs=inputs,
            counts=counts,
            scores={"tokens_per_word": measure_tokens_per_word(tokenizer, texts.test.to_list())},
            details=TokenizerDetails(method=recipe.kind, spelling="chat" if texts.is_chat else "standard"),
            metadata={"library_name": "transformers"},
        )
        return writer.finish(manifest)


def learn_tokenizer(parts: Sequence[pl.Series], kind: TokenizerKind, size: int) -> PreTrainedTokenizerFast:
    """Train a tokenizer of `kind` on `parts`. A short text may give fewer than `size` tokens."""
    trainer: trainers.Trainer
    if kind == "word":
        backend = Tokenizer(models.WordLevel(unk_token=UNKNOWN_WORD))
        backend.normalizer = normalizers.Lowercase()
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(WORD_OR_PUNCTUATION), "removed", invert=True)
        trainer = trainers.WordLevelTrainer(
            vocab_size=size, special_tokens=[END_OF_TEXT, UNKNOWN_WORD], show_progress=False
        )
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
    backend.train_from_iterator(iterate_batches(pl.concat(parts), "learning tokens"), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=END_OF_TEXT,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        unk_token=UNKNOWN_WORD if kind == "word" else None,
        chat_template=CHAT_TEMPLATE,
        clean_up_tokenization_spaces=False,
    )


def iterate_batches(texts: pl.Series, what: str) -> Iterator[list[str]]:
    """Yield `texts` in lists, under a progress bar."""
    starts = range(0, len(texts), BATCH_SIZE)
    for start in track_progress(starts, description=what, total=len(starts), unit="batch"):
        yield texts.slice(start, BATCH_SIZE).to_list()


def is_word_level(tokenizer: PreTrainedTokenizerFast) -> bool:
    return isinstance(tokenizer.backend_tokenizer.model, models.WordLevel)


def count_word_types(
    train: pl.Series, validation: pl.Series, tokenizer: PreTrainedTokenizerFast
) -> dict[str, int]:
    """Count the word types and hapaxes of `train`, and the `validation` words unknown to `tokenizer`."""
    seen, held_out = (
        texts.str.to_lowercase().str.extract_all(WORD_OR_PUNCTUATION).explode().drop_nulls()
        for texts in (train, validation)
    )
    frequencies = seen.unique_counts()
    return {
        "word_types": len(frequencies),
        "types_seen_once": int((frequencies == 1).sum()),
        "validation_words": len(held_out),
        "unknown_validation_words": int((~held_out.is_in(list(tokenizer.get_vocab()))).sum()),
    }

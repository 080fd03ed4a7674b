"""`tiwizi tokenizer compare`: measures the fertility of several tokenizers on a language."""

import copy
import unicodedata
from base64 import b64decode
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import regex

from tiwizi.errors import TiwiziError, require_extra
from tiwizi.evaluation.recipe import DataSource
from tiwizi.evaluation.report import format_markdown_table
from tiwizi.evaluation.testsets import load_builtin_prompts, read_aligned_lines, read_text_sets
from tiwizi.inputs import TOKENIZER_FILES, open_model
from tiwizi.normalize import Normalizer
from tiwizi.profiles import Profile
from tiwizi.recipes import make_location_portable
from tiwizi.textfiles import read_lines
from tiwizi.utils.logging import logger

# A form such as `yenna-yas` or `m'ara` is one word, as are parts joined by a zero-width non-joiner.
WORD_PATTERN = regex.compile(r"[\p{L}\p{M}]+(?:[-'’\u200c][\p{L}\p{M}]+)*")

TextEncoder = Callable[[str], Sequence[int]]


def count_words(texts: Sequence[str]) -> int:
    word_count = sum(len(WORD_PATTERN.findall(text)) for text in texts)
    if not word_count:
        raise TiwiziError("the text contains no words")
    return word_count


def count_tokens(encode: TextEncoder, texts: Sequence[str]) -> int:
    """Count the tokens of `texts` joined by line feeds, encoding 1,000 lines per call to `encode`."""
    return sum(len(encode("\n".join(texts[start : start + 1000]))) for start in range(0, len(texts), 1000))


def make_plain_encoder(tokenizer: Any) -> TextEncoder:
    """Return an encoder without special tokens for a `tokenizers` or transformers `tokenizer`."""
    # A copy, because a saved tokenizer may truncate or pad.
    backend = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", tokenizer))
    backend.no_truncation()
    backend.no_padding()
    return lambda text: backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def measure_tokens_per_word(tokenizer: Any, texts: Sequence[str]) -> float:
    """Return the fertility of `tokenizer` on `texts`, which are joined by line feeds."""
    return count_tokens(make_plain_encoder(tokenizer), texts) / count_words(texts)


# A .tiktoken file does not contain its split pattern; this is Qwen's.
TIKTOKEN_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
COLUMN_HEADERS = (
    "Tokenizer",
    "Tokens per word",
    "Characters per token",
    "Special-letter penalty",
    "English tokens per word",
    "Token ratio to English",
)


@dataclass(frozen=True)
class TokenCost:
    tokenizer: str
    tokens_per_word: float
    characters_per_token: float
    special_letter_penalty: float | None
    """The token count, divided by the token count with each special letter replaced by an ASCII letter."""
    english_tokens_per_word: float | None
    cost_against_english: float | None
    """The token count of the text, divided by that of its English translation."""


def read_sample(text: str | None, english: Path | None, profile: Profile) -> tuple[list[str], list[str]]:
    """Return the normalized lines of the file or dataset `text`, and those of its translation `english`."""
    if english:
        if text is None:
            raise TiwiziError("--english is the translation of a file: name that file with --text")
        texts, translations = read_aligned_lines(Path(text), english)
        return list(map(Normalizer(profile), texts)), translations
    if text:
        return read_text_sets(DataSource(location=text), profile)[0].texts, []
    if not load_builtin_prompts(profile):
        raise TiwiziError(f"{profile.name} has no built-in prompts to measure on: give --text")
    logger.info("Measuring on the built-in prompts; give --text and --english for a representative sample.")
    return load_builtin_prompts(profile), []


def compare_tokenizers(
    locations: Sequence[str | Path], texts: Sequence[str], profile: Profile, english: Sequence[str] = ()
) -> list[TokenCost]:
    """Measure how many tokens a language takes under each tokenizer.

    Args:
        locations: Tokenizers, each a directory, a Hub id, or a `.json`, `.model` or `.tiktoken` file.
        texts: Normalized lines in the language.
        profile: The language's profile, which lists its special letters.
        english: The English translation of `texts`, line by line.
    """
    require_extra("train", "tokenizers")
    word_count, plain_texts = count_words(texts), _replace_special_letters(texts, profile)
    names = [make_location_portable(str(location)) for location in locations]
    costs = []
    for name, location in zip(names, map(str, locations), strict=True):
        encode = load_encoder(location)
        token_count, english_token_count = count_tokens(encode, texts), count_tokens(encode, english)
        costs.append(
            TokenCost(
                tokenizer=name if names.count(name) == 1 else location,
                tokens_per_word=token_count / word_count,
                characters_per_token=len("\n".join(texts)) / token_count,
                special_letter_penalty=token_count / count_tokens(encode, plain_texts)
                if plain_texts != list(texts)
                else None,
                english_tokens_per_word=english_token_count / count_words(english) if english else None,
                cost_against_english=token_count / english_token_count if english else None,
            )
        )
    return costs


def format_token_costs(costs: Sequence[TokenCost]) -> str:
    """Format `costs` as a Markdown table, without the columns that were not measured."""
    columns = zip(COLUMN_HEADERS, *map(astuple, costs), strict=True)
    measured_columns = [column for column in columns if None not in column]
    rows = zip(*measured_columns, strict=True)
    return format_markdown_table(
        [[cell if isinstance(cell, str) else f"{cell:.2f}" for cell in row] for row in rows]
    )


def _replace_special_letters(texts: Sequence[str], profile: Profile) -> list[str]:
    replacements: dict[str, str] = {}
    for letter in profile.special_letters if profile.code.endswith("_Latn") else "":
        # The base letter of ḍ is d. ɣ has none, so it takes the first of its chat spelling, g.
        spellings = unicodedata.normalize("NFD", letter) + profile.chat_spelling.get(letter, "") + "e"
        base = next(character for character in spellings if character.isascii() and character.isalpha())
        replacements |= {letter.upper()[0]: base.upper(), letter: base}
    table = str.maketrans(replacements)
    return [text.translate(table) for text in texts]


def load_encoder(location: str) -> TextEncoder:
    """Load `location`: a directory, a Hub id, or a `.json`, `.tiktoken` or SentencePiece `.model` file."""
    path = Path(location)
    if not path.is_file():
        directory = path if path.is_dir() else open_model(location, TOKENIZER_FILES).directory
        files = [
            directory / name for name in ("tokenizer.json", "tokenizer.model") if (directory / name).is_file()
        ]
        path = files[0] if files else directory
    try:
        return _read_encoder(path)
    except (TiwiziError, ModuleNotFoundError):
        raise
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise TiwiziError(f"{location} is not a readable tokenizer: {error}") from error


def _read_encoder(path: Path) -> TextEncoder:
    if path.is_dir():
        from tiwizi.lineage.merging import read_tokenizer

        return make_plain_encoder(read_tokenizer(path))
    if path.suffix.lower() == ".tiktoken":
        import tiktoken

        ranks = {
            b64decode(token): int(rank) for token, rank in map(str.split, filter(None, read_lines(path)))
        }
        encoding = tiktoken.Encoding(
            path.name, pat_str=TIKTOKEN_SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={}
        )
        return encoding.encode_ordinary
    if path.suffix.lower() == ".model":
        import sentencepiece

        processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
        return lambda text: processor.encode(text)
    from tokenizers import Tokenizer

    return make_plain_encoder(Tokenizer.from_file(str(path)))

"""The commands for a language's text: `normalize`, `decode`, `profile`, `statistics` and `recognizer`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field, NonNegativeInt, PositiveFloat

from tiwizi.command_parser import CommandParser, Options
from tiwizi.errors import TiwiziError, UsageError, require_extra
from tiwizi.profiles import PROFILE_FILENAME, load_profile
from tiwizi.utils.logging import logger


class NormalizeOptions(Options):
    file: Path = Path("-")
    """The text file to read; - is standard input."""
    lang: str
    """A language code, such as kab, fa or kab_Latn, or a profile directory."""
    chat: bool = False
    """Then convert the text to the spelling that people type in chat."""


class DecodeOptions(Options):
    file: Path
    """A PDF, a Word document or a text file."""
    lang: str = "kab"
    """A language code or a profile directory."""
    report: Path | None = None
    """Write an HTML page for reviewing the font keys, and the keys as YAML beside it."""
    save_keys: Path | None = None
    """Write the font keys to this YAML file."""
    keys: Path | None = None
    """A YAML file of corrected font keys, or a directory of them."""
    words: list[Path] = []
    """Word lists or Hunspell .dic files to add to the language's statistics."""
    solved_only: bool = False
    """Omit sentences with an unsolved glyph, as `build` does."""


class ProfileOptions(Options):
    texts: list[str]
    """Files and directories in any format that `build` reads, or datasets."""
    code: str
    """The ISO 639-3 code and the script, such as shi_Latn."""
    name: str | None = None
    """The language's English name; by default, that of ISO 639."""
    out: Path
    """The profile directory to create."""


class StatisticsOptions(Options):
    texts: list[str]
    """Files and directories in any format that `build` reads, or datasets."""
    lang: str
    """A language code or a profile directory."""
    words: list[Path] = []
    """Word lists or Hunspell .dic files to add to the counts."""
    hold_out: list[str] = []
    """Test text to exclude from the counts."""
    neighbour: str | None = None
    """The code of the related language that the text is in, which the identifier is to tell from --lang."""
    credit: str = ""
    """The attribution of the text, which is stored with the counts."""
    out: Path | None = None
    """The profile directory to write; by default, that of --lang."""


def run_normalize(argv: Sequence[str]) -> None:
    options = CommandParser("normalize", NormalizeOptions, positional=["file"]).parse_options(argv)
    from tiwizi.normalize import normalize_lines
    from tiwizi.textfiles import open_text, strip_compression_suffix

    is_tsv = strip_compression_suffix(options.file).suffix.lower() == ".tsv"
    with open_text(None if options.file == Path("-") else options.file) as lines:
        sys.stdout.writelines(normalize_lines(lines, options.lang, chat=options.chat, cells=is_tsv))


def run_decode(argv: Sequence[str]) -> None:
    options = CommandParser("decode", DecodeOptions, positional=["file"]).parse_options(argv)
    key_path = _choose_key_path(options)
    from tiwizi.dataset_builders.pdf.files import decode_file
    from tiwizi.dataset_builders.pdf.keys import write_key
    from tiwizi.dataset_builders.pdf.report import describe_problems, format_summary, write_report

    profile = load_profile(options.lang)
    book = decode_file(options.file, profile, keys=options.keys, words=options.words)
    if options.keys and not book.used_key and book.passages:
        raise TiwiziError(
            f"{options.keys} is the key of another book: its sha256 line or its font names do not match"
        )
    if key_path and book.passages:
        write_key(book, key_path)
    if options.report:
        word_flags = [argument for path in options.words for argument in ("--words", path)]
        arguments = [options.file, "--lang", options.lang, *word_flags]
        write_report(book, profile, options.report, key_path, used_keys=options.keys, arguments=arguments)
    problems = describe_problems(book)
    if not book.passages:
        raise TiwiziError(f"{options.file}: {'; '.join(problems) or 'it has no text'}")
    for passage in book.list_solved_passages() if options.solved_only else book.passages:
        print(passage.text)
    # They are warnings that the text is incomplete, so --quiet keeps them.
    for problem in problems:
        logger.warning(f"{book.name}: {problem}")
    logger.info(f"{book.name}: {format_summary(book)}")


def _choose_key_path(options: DecodeOptions) -> Path | None:
    """Return the output path of the font keys: never an input, or a key that may have been corrected."""
    input_paths = {path.resolve() for path in (options.file, options.keys, *options.words) if path}
    for output_path in filter(None, (options.report, options.save_keys)):
        if output_path.resolve() in input_paths:
            raise TiwiziError(f"{output_path} is an input: write the result to another file")
    if options.save_keys or not options.report:
        return options.save_keys
    default_path = options.report.with_suffix(".yaml")
    return None if default_path.exists() or default_path == options.report else default_path


def run_profile(argv: Sequence[str]) -> None:
    options = CommandParser("profile", ProfileOptions, positional=["texts"]).parse_options(argv)
    from tiwizi.charmodel.drafting import draft_profile
    from tiwizi.dataset_builders.sources.samples import read_sample

    draft = draft_profile(read_sample(options.texts, options.code), options.code, options.out, options.name)
    print("Letters:", *draft.letters)
    print("Too rare to be sure of:", *draft.rare_letters or ["none"])
    print("Suspected look-alikes:", ", ".join(map(" for ".join, draft.lookalikes.items())) or "none")
    logger.info(f"Check {options.out / PROFILE_FILENAME}, then pass it to any command: --lang {options.out}")


def run_statistics(argv: Sequence[str]) -> None:
    options = CommandParser("statistics", StatisticsOptions, positional=["texts"]).parse_options(argv)
    if options.neighbour and (options.words or options.hold_out):
        raise UsageError("--words and --hold-out apply to the language itself, not to a --neighbour")
    from tiwizi.charmodel.statistics import learn_neighbor_statistics, learn_statistics
    from tiwizi.dataset_builders.sources.samples import read_sample

    profile = load_profile(options.lang)
    lines = read_sample(options.texts, options.neighbour or profile)
    out, credit = options.out, options.credit
    if options.neighbour:
        counts = learn_neighbor_statistics(lines, options.neighbour, profile, out, credit=credit)
    else:
        held_out = read_sample(options.hold_out, profile)
        counts = learn_statistics(
            lines, profile, out, word_lists=options.words, held_out=held_out, credit=credit
        )
    word_count = sum(counts.words.values())
    print(f"{len(counts.words):,} distinct words of {word_count:,}, in {out or profile.directory}")


class RecognizerOptions(Options):
    fonts: list[Path]
    """Font files (.ttf or .otf), or directories of them, to render the training lines in."""
    lang: str
    """A language code or a profile directory. The language needs statistics."""
    out: Path | None = None
    """The profile directory to write; by default, that of --lang."""
    minutes: PositiveFloat = 30
    """The training time. A CUDA GPU is used if there is one."""
    width: int = Field(160, ge=16, multiple_of=8)
    """The number of channels in the network's widest layers."""
    workers: NonNegativeInt = 0
    """The number of extra processes that render lines; a GPU needs several."""


def run_recognizer(argv: Sequence[str]) -> None:
    options = CommandParser("recognizer", RecognizerOptions, positional=["fonts"]).parse_options(argv)
    profile = load_profile(options.lang)
    if profile.direction == "rtl":
        raise TiwiziError(f"{profile.name} is written right to left, so Tesseract's model reads its scans")
    require_extra("ocr")
    require_extra("train", "torch")
    from tiwizi.dataset_builders.ocr.models import RECOGNIZER_FILENAME, build_vocabulary, list_font_files
    from tiwizi.dataset_builders.ocr.network import write_network
    from tiwizi.dataset_builders.pdf.keys import load_known_fonts

    known = load_known_fonts(profile)
    vocabulary = build_vocabulary(profile, known.older_letters, known.quoted_languages)
    font_paths = list_font_files(options.fonts)
    path = (options.out or profile.directory) / RECOGNIZER_FILENAME
    path.parent.mkdir(parents=True, exist_ok=True)
    from tiwizi.dataset_builders.ocr.training import train_network

    network = train_network(
        vocabulary, font_paths, minutes=options.minutes, width=options.width, workers=options.workers
    )
    write_network(network, path)
    print(f"A recognizer of {len(network.alphabet)} characters, in {path}")

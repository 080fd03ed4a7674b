"""The commands `build` and `review`."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import Field, PositiveInt

from tiwizi.command_parser import CommandParser, Options, RecipeOptions
from tiwizi.dataset_builders.corpus.recipe import CorpusRecipe, make_sources
from tiwizi.dataset_builders.sources import Source
from tiwizi.errors import UsageError, require_extra, suggest_choice
from tiwizi.flags import generate_flags
from tiwizi.recipes import Location

ALIASES = {
    "evaluation-set": "evaluation_sets",
    "dedup-engine": "deduplication.engine",
    "validation": "splits.validation",
    "test": "splits.test",
    "redraw": "splits.redraw",
    "executor": "execution.executor",
    "tasks": "execution.tasks",
    "workers": "execution.workers",
    "partition": "execution.slurm.partition",
}
SOURCE_KEYS = {"licence", "credit", "private", "column", "format", "encoding"}
"""The options that set the key of the same name on each source on the command line."""


class BuildOptions(RecipeOptions):
    out: Path | None = None
    """The release directory to write. Required without --audit."""
    audit: bool = False
    """Write nothing, and show what each filter would drop."""
    samples: PositiveInt = 5
    """The number of example rows per filter in an audit."""
    source: list[str] = []
    """NAME=PATH: read the recipe's source NAME from your own copy."""
    licence: str | None = None
    """The license of the sources on the command line. Rows without one are never published."""
    credit: str | None = None
    """Their attribution on the dataset card."""
    private: bool = False
    """Never publish them, or anything derived from them."""
    column: list[str] = []
    """Their text column. Of several, the first that a table has."""
    format: str | None = None
    """Their file format, if it is not detected; `chat` is one message per line."""
    encoding: str | None = None
    """The encoding of their text files, such as cp1252, if it is not Unicode."""
    font_keys: Location | None = None
    """A file or a directory of corrected font keys, for every source that has none of its own."""
    sentences: bool = False
    """Treat their lines as unrelated sentences, even in a file that looks like a book."""


def run_build(argv: Sequence[str]) -> None:
    parser = CommandParser(
        "build",
        BuildOptions,
        CorpusRecipe,
        positional=["sources"],
        aliases=ALIASES,
        appended={"sources", "evaluation_sets", "skip", "exclude"},
        get_epilog=lambda _: f"Formats: {', '.join(_list_formats())}.",
    )
    options = parser.parse_options(argv)
    source_values = options.model_dump(include=SOURCE_KEYS, exclude_unset=True)
    source_values |= {"continuous": False} if options.sentences else {}
    if source_values and options.config and "sources" not in parser.overrides:
        raise UsageError(
            f"flags set '{next(iter(source_values))}' only for paths: for a recipe, put it on each source"
        )
    for key, values in (("sources", source_values), ("evaluation_sets", {})):
        if entries := parser.overrides.get(key):
            locations = [entry for entry in entries if isinstance(entry, str)]
            mappings = [values | entry for entry in entries if isinstance(entry, dict)]
            parser.overrides[key] = [*make_sources(locations, values), *mappings]
    recipe = _replace_locations(parser.load_recipe(options), dict(map(_parse_source_flag, options.source)))
    if options.font_keys:
        sources = [
            source.model_copy(update={"font_keys": source.font_keys or options.font_keys})
            for source in recipe.sources
        ]
        recipe = recipe.model_copy(update={"sources": sources})
    if options.audit:
        from tiwizi.dataset_builders.corpus.audit import audit

        print(*audit(recipe, options.samples), sep="\n")
        return
    if options.out is None:
        parser.raise_usage_error("--out is required without --audit")
    from tiwizi.dataset_builders.corpus.build import build
    from tiwizi.dataset_builders.corpus.reporting import format_summary

    print(*format_summary(build(recipe, options.out), options.out), sep="\n")


def _list_formats() -> tuple[str, ...]:
    return next(flag.choices for flag in generate_flags(Source) if flag.key == "format")


def _parse_source_flag(text: str) -> tuple[str, str]:
    name, _, location = text.partition("=")
    if not location:
        raise UsageError(f"--source takes NAME=PATH, not '{text}'")
    return name, str(Path(location).expanduser()) if location.startswith("~") else location


def _replace_locations(recipe: CorpusRecipe, locations: dict[str, str]) -> CorpusRecipe:
    """Return `recipe` with each source that is named in `locations` read from that location."""
    names = [source.label for source in (*recipe.sources, *recipe.evaluation_sets)]
    for name in locations.keys() - names:
        raise UsageError(f"no source is called '{name}'; {suggest_choice(name, names)}")
    updates = {name: {"name": name, "location": path, "optional": False} for name, path in locations.items()}
    source_lists = {
        key: [source.model_copy(update=updates.get(source.label)) for source in getattr(recipe, key)]
        for key in ("sources", "evaluation_sets")
    }
    return recipe.model_copy(update=source_lists)


class ReviewOptions(Options):
    directory: Path
    """A release of `build`, `curate` or `synth`. Decisions are saved beside it."""
    files: list[Path] = []
    """Directories with the corpus's PDFs, if they are not beside the release or in the working directory."""
    lang: str | None = None
    """A language code or a profile directory; by default, the release's language."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed of the random sample. Reviewers with different seeds check different rows."""
    port: int | None = Field(None, ge=1, le=65_535)
    """The port to listen on; by default, the first free one from 7860."""


def run_review(argv: Sequence[str]) -> None:
    options = CommandParser("review", ReviewOptions, positional=["directory"]).parse_options(argv)
    require_extra("review")
    from tiwizi.review.page import serve_review

    settings = options.model_dump(exclude=set(Options.model_fields))
    with serve_review(**settings) as url, suppress(KeyboardInterrupt):
        print(f"Serving at {url} (Ctrl-C to stop)", flush=True)
        while True:
            time.sleep(3600)

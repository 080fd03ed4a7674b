"""The commands for models, other than training: `tokenizer`, `merge`, `eval`, export and publication."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from tiwizi.command_parser import CommandParser, Options, RecipeOptions, ReleaseOptions
from tiwizi.details import GgufDetails, MergeDetails
from tiwizi.errors import UsageError, require_extra
from tiwizi.recipes import validate_recipe
from tiwizi.utils.logging import logger

PARALLEL_HELP = (
    "Each pair of files is given as --parallel OWN OTHER [NAME], where NAME is the other language."
)


class CompareOptions(Options):
    tokenizers: list[str]
    """Directories, Hub ids, or .json, .tiktoken or .model files."""
    lang: str
    """A language code or a profile directory."""
    text: str | None = None
    """A file or a dataset to tokenize; by default, the language's own prompts."""
    english: Path | None = None
    """The English translation of that file, line by line."""
    plot: Path | None = None
    """Write a bar chart of tokens per word to this SVG file."""


class EvalOptions(RecipeOptions):
    out: Path | None = None
    """The directory for the scores and the HTML report."""
    base_url: str | None = None
    """The judge's OpenAI-compatible endpoint."""
    api_key_env: str | None = None
    """The environment variable that contains the judge's API key."""


def run_tokenizer_train(argv: Sequence[str]) -> None:
    from tiwizi.training.scratch.recipes import TokenizerRecipe

    parser = CommandParser("tokenizer train", ReleaseOptions, TokenizerRecipe, positional=["data"])
    recipe, options = parser.parse(argv)
    require_extra("train", "torch", "transformers")
    from tiwizi.training.scratch.tokenizer import train_tokenizer

    manifest = train_tokenizer(recipe, options.out)
    token_count, tokens_per_word = manifest.counts["tokens"], manifest.scores["tokens_per_word"]
    print(f"{options.out}: {token_count:,} tokens, {tokens_per_word:.2f} tokens per word on held-out text")


def run_tokenizer_extend(argv: Sequence[str]) -> None:
    from tiwizi.training.adapters.recipes import ExtendRecipe

    parser = CommandParser("tokenizer extend", ReleaseOptions, ExtendRecipe, positional=["base"])
    recipe, options = parser.parse(argv)
    require_extra("train", "torch", "transformers")
    from tiwizi.training.adapters.extend import extend

    manifest = extend(recipe, options.out)
    before, after = manifest.scores["base_tokens_per_word"], manifest.scores["tokens_per_word"]
    token_count = manifest.counts["new_tokens"]
    print(f"{options.out}: {token_count:,} new tokens; {after:.2f} tokens per word, from {before:.2f}")


def run_tokenizer_compare(argv: Sequence[str]) -> None:
    options = CommandParser(
        "tokenizer compare", CompareOptions, positional=["tokenizers"], aliases={"data": "text"}
    ).parse_options(argv)
    if options.plot and options.plot.suffix.lower() != ".svg":
        raise UsageError(f"the plot is an SVG file, so {options.plot} should end in .svg")
    from tiwizi.evaluation.comparison import compare_tokenizers, format_token_costs, read_sample
    from tiwizi.plots import write_bar_chart
    from tiwizi.profiles import load_profile

    profile = load_profile(options.lang)
    texts, english = read_sample(options.text, options.english, profile)
    costs = compare_tokenizers(options.tokenizers, texts, profile, english)
    print(format_token_costs(costs))
    if options.plot:
        values = {cost.tokenizer: cost.tokens_per_word for cost in costs}
        write_bar_chart(options.plot, values, title=f"Tokens per word in {profile.name}")


def run_merge(argv: Sequence[str]) -> None:
    from tiwizi.training.adapters.recipes import MergeRecipe

    recipe, options = CommandParser("merge", ReleaseOptions, MergeRecipe, positional=["model"]).parse(argv)
    require_extra("train", "torch", "transformers", "peft")
    from tiwizi.training.adapters.merge import merge

    details = merge(recipe, options.out).get_details(MergeDetails)
    print(f"{options.out}: merged; logits within {details.merge_distance:.2%} of the adapter's")


def run_eval(argv: Sequence[str]) -> None:
    from tiwizi.evaluation.recipe import EvalRecipe
    from tiwizi.llm import Model

    recipe, options = CommandParser(
        "eval",
        EvalOptions,
        EvalRecipe,
        positional=["models"],
        aliases={"text": "texts"},
        switches={"no-card": ("update_cards", "false")},
        converters={"parallel": _parse_parallel},
        get_epilog=lambda _: PARALLEL_HELP,
    ).parse(argv)
    if recipe.judge:
        values = {"name": "judge", "base_url": options.base_url, "api_key_env": options.api_key_env}
        endpoint = validate_recipe(Model, values, "options")
        recipe = recipe.model_copy(
            update={"judge": recipe.judge.with_endpoint(endpoint.base_url, endpoint.api_key_env)}
        )
    from tiwizi.evaluation.report import HTML_REPORT_PATH
    from tiwizi.evaluation.scoring import evaluate_models

    print(evaluate_models(recipe, options.out).table())
    logger.info(
        f"Report: {options.out / HTML_REPORT_PATH}"
        if options.out
        else "Add --out DIR for a page with the answers."
    )


def _parse_parallel(texts: list[str]) -> list[dict[str, str]]:
    if len(texts) not in (2, 3):
        raise ValueError("expected the language's file, its translation, and optionally that language's name")
    return [dict(zip(("own", "other", "other_language"), texts, strict=False))]


class ChatOptions(Options):
    model: str
    """A GGUF file, or a release of `tiwizi gguf` as a directory or a Hub id."""
    quant: str | None = None
    """The quantization to load from a release; by default, its first."""
    lang: str | None = None
    """A language code or a profile directory; by default, the release's language."""
    system_prompt: str | None = None
    """The default system prompt; by default, the one stored in the file."""
    host: str | None = None
    """The address to listen on; by default, 127.0.0.1."""
    port: int | None = Field(None, ge=1, le=65_535)
    """The port to listen on; by default, the first free one from 7860."""
    context: int | None = Field(None, ge=16, le=131_072)
    """The maximum length of a conversation in tokens; by default, 4096."""
    threads: int | None = Field(None, ge=1, le=512)
    """The number of CPU threads; by default, half the cores and at most 8."""


class PushOptions(Options):
    directory: Path
    """The release directory."""
    repo: str
    """The Hub repository, as owner/name."""
    version: str
    """The tag, such as v1.0.0. An existing tag is never moved."""
    public: bool = False
    """Make the repository public. By default, it is private."""


def run_gguf(argv: Sequence[str]) -> None:
    from tiwizi.training.export.recipes import GgufRecipe

    parser = CommandParser(
        "gguf", ReleaseOptions, GgufRecipe, positional=["model"], aliases={"quant": "quants"}
    )
    recipe, options = parser.parse(argv)
    require_extra("gguf", "gguf", "llama_cpp", "torch", "transformers")
    from tiwizi.training.export.stage import export_gguf

    details = export_gguf(recipe, options.out).get_details(GgufDetails)
    for file in details.files:
        bits = file.bits_per_character
        print(
            f"{options.out / file.name}: {file.bytes / 1e6:,.1f} MB, "
            f"{file.tokens_per_second:,.0f} tokens per second, "
            f"{bits:.3f} bits per character ({bits - details.source_bits_per_character:+.3f}), "
            f"KL divergence {file.kl_divergence:.4f}"
        )


def run_chat(argv: Sequence[str]) -> None:
    options = CommandParser("chat", ChatOptions, positional=["model"]).parse_options(argv)
    require_extra("gguf", "llama_cpp", "gradio")
    from tiwizi.training.export.chat import serve_chat

    settings = options.model_dump(exclude={"model", *Options.model_fields}, exclude_none=True)
    with serve_chat(options.model, **settings) as url, suppress(KeyboardInterrupt):
        print(f"Serving at {url} (Ctrl-C to stop)", flush=True)
        logger.info(f"OpenAI-compatible API: {url}v1")
        while True:
            time.sleep(3600)


def run_space(argv: Sequence[str]) -> None:
    from tiwizi.training.export.recipes import SpaceRecipe

    recipe, options = CommandParser("space", ReleaseOptions, SpaceRecipe, positional=["model"]).parse(argv)
    from tiwizi.training.export.space import write_space

    write_space(recipe, options.out)
    print(f"{options.out}: publish it with 'tiwizi push {options.out} OWNER/NAME --version v1.0.0'")


def run_push(argv: Sequence[str]) -> None:
    options = CommandParser("push", PushOptions, positional=["directory", "repo"]).parse_options(argv)
    from tiwizi.hub.publish import push
    from tiwizi.licenses import LICENSE_HINT

    result = push(options.directory, options.repo, options.version, public=options.public)
    if result.withheld_rows:
        logger.info(
            f"{result.withheld_rows:,} rows stayed on this machine: they are private, or their license is "
            f"unknown or forbids publishing. If a source has an open license, {LICENSE_HINT}."
        )
    print(result.url)

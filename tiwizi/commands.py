"""The table of commands. It names their code instead of importing it, so that `tiwizi --help` is fast."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import tiwizi
from tiwizi.errors import require_extra

if TYPE_CHECKING:
    from tiwizi.manifest import Manifest
    from tiwizi.recipes import Recipe


@dataclass(frozen=True)
class Command:
    summary: str
    handler: str
    """`module:function` under `tiwizi`. The function takes the arguments that follow the command's name."""
    function: str = ""
    """If the command is a stage, which a chain can run, the export of `tiwizi` that writes its release."""
    recipe: str = ""
    """The export of `tiwizi` that is the stage's recipe class."""
    extra: str = ""
    """The extra that the stage needs."""
    recipe_directory: str = ""
    """The directory of the built-in recipes, relative to the package `tiwizi`."""

    def load_recipe_type(self) -> "type[Recipe]":
        """Return the stage's recipe class, or raise if its extra is not installed."""
        if self.extra:
            require_extra(self.extra)
        recipe_type: type[Recipe] = getattr(tiwizi, self.recipe)
        return recipe_type

    def get_recipe_directories(self) -> list[Path]:
        """Return the directories of the built-in recipes."""
        if not self.recipe_directory:
            return []
        package, _, subdirectory = self.recipe_directory.partition("/")
        return [Path(import_module(f"tiwizi.{package}").__path__[0], subdirectory)]

    def list_builtin_recipes(self) -> list[str]:
        return sorted(
            path.stem for directory in self.get_recipe_directories() for path in directory.glob("*.yaml")
        )

    def run_stage(self, recipe: "Recipe", out: Path) -> "Manifest":
        manifest: Manifest = getattr(tiwizi, self.function)(recipe, out)
        return manifest


COMMANDS = {
    "demo": Command("run the whole pipeline offline, from a sample to a GGUF file", "cli.chain:run_demo"),
    "run": Command(
        "run a chain of stages, skipping those that are up to date",
        "cli.chain:run_chain",
        recipe_directory="chain/recipes",
    ),
    "normalize": Command("normalize text, one output line per input line", "cli.text:run_normalize"),
    "decode": Command(
        "convert a PDF or text in legacy fonts to Unicode, one paragraph per line", "cli.text:run_decode"
    ),
    "profile": Command("draft a new language's profile from its text", "cli.text:run_profile"),
    "statistics": Command(
        "count a language's words, for language identification and font decoding", "cli.text:run_statistics"
    ),
    "recognizer": Command("train a language's OCR model on rendered text", "cli.text:run_recognizer"),
    "build": Command(
        "build a corpus from files, directories, URLs and Hub datasets",
        "cli.corpus:run_build",
        function="build",
        recipe="CorpusRecipe",
        recipe_directory="dataset_builders/recipes",
    ),
    "instruct": Command(
        "build instruction tasks whose answers are real text",
        "cli.instructions:run_instruct",
        function="instruct",
        recipe="TasksRecipe",
        recipe_directory="dataset_builders/tasks/recipes",
    ),
    "synth": Command(
        "generate an instruction dataset with LLMs, and filter it",
        "cli.instructions:run_synth",
        function="synth",
        recipe="SynthRecipe",
        extra="synth",
        recipe_directory="dataset_builders/synthetic/recipes",
    ),
    "curate": Command(
        "filter Alpaca, ShareGPT or messages files into a dataset",
        "cli.instructions:run_curate",
        function="curate",
        recipe="CurateRecipe",
        extra="synth",
    ),
    "topics": Command(
        "copy the built-in topic tree, or extend one with an LLM", "cli.instructions:run_topics"
    ),
    "review": Command(
        "check and correct a corpus or an instruction dataset in the browser", "cli.corpus:run_review"
    ),
    "tokenizer train": Command(
        "train a byte-level BPE tokenizer on a dataset",
        "cli.models:run_tokenizer_train",
        function="train_tokenizer",
        recipe="TokenizerRecipe",
        extra="train",
    ),
    "tokenizer extend": Command(
        "add a language's tokens to a tokenizer, and their embeddings to its model",
        "cli.models:run_tokenizer_extend",
        function="extend",
        recipe="ExtendRecipe",
        extra="train",
    ),
    "tokenizer compare": Command(
        "compare tokenizers by tokens per word in a language", "cli.models:run_tokenizer_compare"
    ),
    "pretrain": Command(
        "train a small model from scratch, or continue training one on chat",
        "training.pretrain:main",
        function="pretrain",
        recipe="PretrainRecipe",
        extra="train",
        recipe_directory="training/recipes/pretrain",
    ),
    "adapt": Command(
        "continue pretraining a multilingual model on the language, with LoRA",
        "training.adapt:main",
        function="adapt",
        recipe="AdaptRecipe",
        extra="train",
        recipe_directory="training/recipes/adapt",
    ),
    "sft": Command(
        "fine-tune a model on instructions",
        "training.sft:main",
        function="sft",
        recipe="SftRecipe",
        extra="train",
        recipe_directory="training/recipes/sft",
    ),
    "dpo": Command(
        "tune an instruction-following model on preference pairs",
        "training.dpo:main",
        function="dpo",
        recipe="DpoRecipe",
        extra="train",
    ),
    "merge": Command(
        "merge an adapter into its base model",
        "cli.models:run_merge",
        function="merge",
        recipe="MergeRecipe",
        extra="train",
    ),
    "eval": Command(
        "evaluate and compare models, adapters and GGUF files",
        "cli.models:run_eval",
        function="write_evaluation",
        recipe="EvalRecipe",
        extra="train",
    ),
    "gguf": Command(
        "merge, convert, quantize and verify a model for llama.cpp",
        "cli.models:run_gguf",
        function="export_gguf",
        recipe="GgufRecipe",
        extra="gguf",
    ),
    "chat": Command("serve the chat page on this machine", "cli.models:run_chat"),
    "space": Command(
        "write the chat page as a Hugging Face Space",
        "cli.models:run_space",
        function="write_space",
        recipe="SpaceRecipe",
        extra="gguf",
    ),
    "push": Command(
        "publish a release directory on the Hub, as one commit and one tag", "cli.models:run_push"
    ),
}


STAGES = {name: command for name, command in COMMANDS.items() if command.function}

"""`tiwizi space`, and what it shares with `tiwizi chat`: finding a GGUF file and setting its language."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from tiwizi import rules, spaces
from tiwizi.details import GgufDetails, SpaceDetails
from tiwizi.errors import TiwiziError
from tiwizi.inputs import OpenedModel, open_model
from tiwizi.manifest import CARD_FILENAME, MANIFEST_FILENAME, Manifest
from tiwizi.normalize import ChatRespeller, Normalizer
from tiwizi.profiles import Profile
from tiwizi.release import check_replaceable, create_release
from tiwizi.spaces.metadata import ModelMetadata
from tiwizi.training.export.recipes import SpaceRecipe

__all__ = ["SpaceRecipe", "write_space"]

PAGE_DIRECTORY = Path(spaces.__file__).parent
HARDWARE = {"zero": "zero-a10g", "cpu": "cpu-basic"}
MAX_COPIED_MODEL_BYTES = 1_000_000_000
"""The Hub's size limit for a Space's repository."""


def write_space(recipe: SpaceRecipe, out: str | Path) -> Manifest:
    """Write the chat page as a Space that runs without Tiwizi.

    Args:
        recipe: The GGUF release to serve, and the Space's hardware.
        out: The release directory to write.

    Returns:
        The manifest of the release.
    """
    out = Path(out)
    check_replaceable(out, "space")
    opened, file = open_gguf_release(recipe.model, recipe.quant)
    assert opened.manifest is not None
    gguf_details = opened.manifest.get_details(GgufDetails)
    if recipe.system_prompt:
        check_accepts_system_prompt(gguf_details.kind, recipe.model)
    repo = revision = None
    if not Path(recipe.model).is_dir():
        repo, revision = opened.inputs[0].name, opened.inputs[0].revision
    elif (opened.directory / file).stat().st_size > MAX_COPIED_MODEL_BYTES and not recipe.model_repo:
        raise TiwiziError(
            f"{file} is over the 1 GB limit of a Space: state where you will push {recipe.model}, "
            "with --model-repo OWNER/NAME@v1.0.0 ('model_repo' in a recipe)"
        )
    if recipe.model_repo:
        repo, _, revision = recipe.model_repo.partition("@")
    details = SpaceDetails(
        format=1,
        repo=repo,
        revision=revision,
        file=file,
        sha256=opened.manifest.files[file],
        hardware=HARDWARE[recipe.hardware],
        system_prompt=recipe.system_prompt,
    )
    settings = details.model_dump(exclude={"sha256", "hardware"})
    requirements = (PAGE_DIRECTORY / "requirements.txt").read_text(encoding="utf-8")
    metadata = {
        "title": opened.manifest.title,
        "emoji": "🫒",
        "sdk": "gradio",
        "sdk_version": requirements.partition("\ngradio==")[2].split()[0],
        "python_version": "3.12",
        "app_file": "app.py",
    }
    with create_release(out) as writer:
        copied = [
            *PAGE_DIRECTORY.glob("[a-z]*.py"),
            *PAGE_DIRECTORY.glob("page.*"),
            PAGE_DIRECTORY / "requirements.txt",
            Path(rules.__file__),
        ]
        for path in copied + [opened.directory / file] * (repo is None):
            shutil.copyfile(path, writer.directory / path.name)
        (writer.directory / "space.json").write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")
        return writer.finish(
            Manifest(
                kind="space",
                title=opened.manifest.title,
                description=gguf_details.introduction,
                language=opened.language,
                recipe=recipe.dump_portable(),
                inputs=opened.inputs,
                details=details,
                metadata=metadata | {"models": [repo]} if repo else metadata,
            )
        )


def check_accepts_system_prompt(kind: str, location: str) -> None:
    """Raise unless `kind`, the kind of the model at `location`, is an assistant."""
    if kind != "assistant":
        raise TiwiziError(f"{location} is not an assistant, so it takes no system prompt")


def open_gguf_release(location: str, quant: str | None) -> tuple[OpenedModel, str]:
    """Open the release at `location` without weights; return it and the name of its `quant` file."""
    opened = open_model(location, [MANIFEST_FILENAME, CARD_FILENAME])
    if opened.manifest is None or opened.manifest.kind != "gguf":
        raise TiwiziError(
            f"{location} is not a GGUF release: make one with 'tiwizi gguf {location} --out DIR'"
        )
    names = {file.quant: file.name for file in opened.manifest.get_details(GgufDetails).files}
    requested = quant.upper() if quant else next(iter(names))
    if requested not in names:
        raise TiwiziError(f"{location} has no {requested} file, only {', '.join(names)}")
    if names[requested] not in opened.manifest.files:
        raise TiwiziError(f"the {MANIFEST_FILENAME} of {location} names a file that is not in the release")
    return opened, names[requested]


def fetch_gguf(location: str, quant: str | None = None) -> Path:
    """Return the path of the GGUF file `location`, or of the `quant` file of that directory or Hub id."""
    if Path(location).is_file():
        return Path(location)
    if location.endswith(".gguf") and not Path(location).exists():
        raise TiwiziError(f"{location}: no such file")
    _, name = open_gguf_release(location, quant)
    return open_model(location, [MANIFEST_FILENAME, CARD_FILENAME, name]).directory / name


def apply_profile(model_metadata: ModelMetadata, profile: Profile) -> ModelMetadata:
    """Return `model_metadata` with the language settings and normalization rules of `profile`."""
    rewriters = [Normalizer(profile), *([ChatRespeller(profile)] if model_metadata.chat_spelling else [])]
    return replace(
        model_metadata,
        language=profile.name,
        tag=profile.tag,
        direction=profile.direction,
        letters=profile.special_letters + profile.extra_keys,
        examples=profile.example_prompts,
        labels=profile.labels,
        rewrites=[rewriter.rules for rewriter in rewriters],
    )

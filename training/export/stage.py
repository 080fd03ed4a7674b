"""`tiwizi gguf`: convert, quantize and verify a model, and write its Modelfile for Ollama."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from tiwizi.chat_format import normalize_messages, stops_at_end_of_turn
from tiwizi.details import GgufDetails, GgufFile, MergeDetails, PretrainDetails, TuningDetails
from tiwizi.errors import TiwiziError
from tiwizi.evaluation.recipe import DataSource
from tiwizi.evaluation.testsets import load_builtin_prompts, read_text_sets, split_by_source
from tiwizi.inputs import open_dataset
from tiwizi.lineage import Lineage, load_tokenizer, open_lineage
from tiwizi.manifest import Manifest
from tiwizi.profiles import Profile, load_profile
from tiwizi.release import check_replaceable, create_release
from tiwizi.spaces.engine import MAX_CONTEXT_LENGTH, Engine, get_yarn_options
from tiwizi.spaces.metadata import ModelMetadata
from tiwizi.spaces.prompts import TEXT_SPACE_KEY, Prompter
from tiwizi.training.export.conversion import count_parameters, read_vocabulary, write_gguf
from tiwizi.training.export.families import get_context_length
from tiwizi.training.export.quantization import (
    IMATRIX_QUANTS,
    MIN_CALIBRATION_TOKENS,
    check_disk_space,
    compute_importance_matrix,
    quantize_gguf,
    sample_calibration_tokens,
)
from tiwizi.training.export.recipes import GgufRecipe
from tiwizi.training.export.space import apply_profile
from tiwizi.training.export.templates import build_chat_template, render_modelfile
from tiwizi.training.export.verification import (
    VERIFICATION_CONTEXT,
    Verifier,
    generate_reply,
    measure_tokens_per_second,
)
from tiwizi.utils.logging import logger

MAX_VERIFICATION_TEXTS = 2000
MAX_TEXT_LENGTH = 1000
# For a language that is not known, or has no sentences of its own. Model-written.
ENGLISH_TEXTS = [
    "When do the people of the village gather the olives?",
    "In the autumn every house sends someone, and the groves are picked one after another.",
    "Nobody is paid, but the family whose trees are bare by evening cooks for all the others.",
    "The oil is pressed in December and kept in clay jars until the next harvest.",
]
__all__ = ["GgufRecipe", "export_gguf"]


def export_gguf(recipe: GgufRecipe, out: str | Path) -> Manifest:
    """Convert, quantize and verify a model. If a check fails, nothing is written.

    Args:
        recipe: The model, and the quantization types, of which each gives one GGUF file.
        out: The release directory to write.

    Returns:
        The manifest of the release.
    """
    out = Path(out)
    check_replaceable(out, "gguf")
    lineage = open_lineage(recipe.model)
    parameter_count, config = count_parameters(lineage), lineage.config.get_text_config()
    vocabulary = read_vocabulary(_load_export_tokenizer(lineage), config.vocab_size, lineage.stop_ids)
    profile = _load_model_profile(recipe, lineage)
    model_metadata = _build_model_metadata(recipe, lineage, bool(vocabulary.tokenizer.chat_template), profile)
    template = build_chat_template(
        vocabulary, model_metadata.system_prompt, disable_thinking=bool(_is_instruction_tuned(lineage))
    )
    vocabulary = replace(vocabulary, template=template)
    texts = load_verification_texts(recipe.text, profile, model_metadata)
    if texts == ENGLISH_TEXTS:
        logger.info(
            "No sentences in the model's language: scoring on English. Use --text to score on your own"
        )
    quants: list[str] = list(dict.fromkeys(recipe.quants))
    context = min(get_context_length(config), MAX_CONTEXT_LENGTH)
    stop_texts = vocabulary.tokenizer.convert_ids_to_tokens(vocabulary.stop_ids)

    with create_release(out) as writer:
        check_disk_space(parameter_count, quants, writer.directory)
        stem = (
            re.sub(r"[^A-Za-z0-9._]+", "-", recipe.title or _get_model_name(lineage)).strip("-.")[:80]
            or "model"
        )
        paths = {quant: writer.directory / f"{stem}-{quant}.gguf" for quant in ("F16", *quants)}
        for quant in paths.keys() & {"F16", "BF16"}:
            write_gguf(lineage, vocabulary, model_metadata, paths[quant], quant)
        logger.info("Scoring the source model")
        verifier = Verifier(lineage, vocabulary, texts)
        calibration = _load_calibration_tokens(recipe, profile, model_metadata, verifier)
        imatrix = compute_importance_matrix(verifier.reference, calibration) if calibration else None
        files = {}
        # F16 is verified even if it is not kept: quantization error would hide a conversion bug.
        for quant, path in paths.items():
            uses_imatrix = bool(imatrix) and quant in IMATRIX_QUANTS
            if not path.exists():
                logger.info(f"Quantizing to {quant}")
                quantize_gguf(paths["F16"], quant, path, imatrix if uses_imatrix else None)
            logger.info(f"Verifying {path.name}")
            with closing(Engine(path, context=VERIFICATION_CONTEXT)) as engine:
                prompter = Prompter(engine.llama)
                verifier.check_tokens(engine.llama, prompter, profile.letters if profile else "")
                verifier.check_chat(engine, prompter, model_metadata.system_prompt)
                speed = (
                    _test_generation(engine, prompter, model_metadata, texts[0]) if quant in quants else {}
                )
                if quant == quants[0]:
                    content = render_modelfile(path.name, engine.llama, stop_texts, context)
                    (writer.directory / "Modelfile").write_text(content, encoding="utf-8", newline="\n")
                    server_flags = _format_server_flags(engine)
            scores = verifier.check_logits(path, quant, scored=quant in quants)
            description = {"name": path.name, "quant": quant, "bytes": path.stat().st_size}
            files[quant] = description | {"imatrix": uses_imatrix} | scores | speed
        if "F16" not in quants:
            paths["F16"].unlink()
        details = GgufDetails(
            files=[GgufFile.model_validate(files[quant]) for quant in quants],
            kind=model_metadata.kind,
            introduction=model_metadata.introduction,
            one_line=model_metadata.one_line,
            context=context,
            source_bits_per_character=verifier.source_bits,
            f16_logit_distance=files["F16"]["logit_distance"],
            own_text=bool(recipe.text),
            english=texts == ENGLISH_TEXTS,
            stops=stop_texts,
            sentencepiece=vocabulary.has_space_prefix and vocabulary.space_key != TEXT_SPACE_KEY,
            calibration_tokens=sum(map(len, calibration)),
            system_prompt=model_metadata.system_prompt,
            server_flags=server_flags,
        )
        counts = {"parameters": parameter_count, "tokenised": len(texts), "scored": len(verifier.scored)}
        return writer.finish(
            Manifest(
                kind="gguf",
                title=model_metadata.title,
                language=profile.code if profile else lineage.opened.language,
                # The text is no input of the files, and its name may be private.
                recipe={key: value for key, value in recipe.dump_portable().items() if key != "text"},
                inputs=lineage.opened.inputs,
                counts=counts,
                source_results=lineage.opened.manifest.results if lineage.opened.manifest else [],
                details=details,
                metadata={"pipeline_tag": "text-generation", "tags": ["gguf"]},
            )
        )


def _get_model_name(lineage: Lineage) -> str:
    """Return the name of the repository of `lineage`, or else of its directory."""
    source = lineage.opened.inputs[0]
    return (source.repository.id if source.repository else source.name).rpartition("/")[2]


def _is_instruction_tuned(lineage: Lineage) -> bool | None:
    """Tell whether Tiwizi last tuned `lineage` on conversations or on text. None if it did neither."""
    details = lineage.opened.manifest.details if lineage.opened.manifest else None
    if isinstance(details, TuningDetails):
        return details.stage != "adapt"
    return details.chat if isinstance(details, MergeDetails) else None


def _load_export_tokenizer(lineage: Lineage) -> Any:
    """Load the tokenizer of `lineage`, without a chat template that the model was never trained on."""
    tokenizer = load_tokenizer(lineage)
    if _is_instruction_tuned(lineage) is False and not stops_at_end_of_turn(tokenizer, lineage.stop_ids):
        tokenizer.chat_template = None
    return tokenizer


def _load_model_profile(recipe: GgufRecipe, lineage: Lineage) -> Profile | None:
    if recipe.lang:
        return load_profile(recipe.lang)
    if not lineage.opened.language:
        return None
    try:
        return load_profile(lineage.opened.language)
    except TiwiziError:
        raise TiwiziError(
            f"the model is for {lineage.opened.language}: pass its profile directory with --lang"
        ) from None


def _build_model_metadata(
    recipe: GgufRecipe, lineage: Lineage, has_template: bool, profile: Profile | None
) -> ModelMetadata:
    manifest = lineage.opened.manifest
    details = (
        manifest.details if manifest and isinstance(manifest.details, PretrainDetails) else PretrainDetails()
    )
    model_metadata = ModelMetadata(
        title=recipe.title or (manifest.title if manifest else _get_model_name(lineage)),
        kind="scratch" if details.message_format == "rows" else "assistant" if has_template else "base",
        one_line=not has_template,
        chat_spelling=details.spelling == "chat",
    )
    if profile:
        model_metadata = apply_profile(model_metadata, profile)
    system_prompt = unicodedata.normalize("NFC", model_metadata.normalize_text(recipe.system_prompt or ""))
    return replace(model_metadata, system_prompt=system_prompt)


def _format_server_flags(engine: Engine) -> str:
    options = get_yarn_options(engine.llama)
    flags = " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in options.items())
    if flags:
        logger.warning(f"llama-server needs {flags} for this model, and Ollama has no such setting")
    return flags


def _test_generation(
    engine: Engine, prompter: Prompter, model_metadata: ModelMetadata, question: str
) -> dict[str, Any]:
    # The reply is not on the card: a model can repeat its private training text.
    logger.info(f"  {question!r} -> {generate_reply(engine, prompter, model_metadata, question)!r}")
    return {"tokens_per_second": measure_tokens_per_second(engine), "threads": engine.llama.n_threads}


def load_verification_texts(
    location: str | None, profile: Profile | None, model_metadata: ModelMetadata
) -> list[str]:
    """Return the lines at `location`, or the built-in ones of `profile`, normalized as in training."""
    if profile is None:
        if location:
            raise TiwiziError("--text needs the model's language, to normalize it: add --lang")
        return ENGLISH_TEXTS
    texts = (
        read_text_sets(DataSource(location=location), profile)[0].texts
        if location
        else load_builtin_prompts(profile)
    )
    if location and not texts:
        raise TiwiziError(f"{location} contains no text to verify on")
    return _prepare_texts(texts, model_metadata) or ENGLISH_TEXTS


def _prepare_texts(texts: Sequence[str], model_metadata: ModelMetadata) -> list[str]:
    # Qwen's tokenizer composes accents, and llama.cpp does not.
    return [
        unicodedata.normalize("NFC", model_metadata.normalize_text(text[:MAX_TEXT_LENGTH]))
        for text in texts[:MAX_VERIFICATION_TEXTS]
    ]


def _load_calibration_tokens(
    recipe: GgufRecipe, profile: Profile | None, model_metadata: ModelMetadata, verifier: Verifier
) -> list[list[int]]:
    """Return the sequences for the importance matrix, or none. The lines that `verifier` scores are excluded.

    A dataset gives rows of its train split, so that its test split stays valid for `eval`.
    """
    if not (recipe.imatrix and recipe.text and profile and set(recipe.quants) & set(IMATRIX_QUANTS)):
        return []
    texts = list(verifier.texts)
    if (
        not Path(recipe.text).is_file()
        and (rows := open_dataset(recipe.text).splits.get("train")) is not None
    ):
        step = max(rows.select(pl.len()).collect().item() // MAX_VERIFICATION_TEXTS, 1)
        table = normalize_messages(rows.gather_every(step)).collect()
        texts = split_by_source(recipe.text, table, set(), profile)[0].texts
        texts = _prepare_texts(texts, model_metadata)
    scored = set(verifier.scored)
    sequences = sample_calibration_tokens(verifier.scorer, [text for text in texts if text not in scored])
    if sum(map(len, sequences)) >= MIN_CALIBRATION_TOKENS:
        return sequences
    logger.warning(
        f"no importance matrix: {recipe.text} has fewer than {MIN_CALIBRATION_TOKENS} tokens besides the "
        "lines that are scored"
    )
    return []

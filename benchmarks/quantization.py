"""What an importance matrix gains: none, one from English, and one from the model's language.

    python -m benchmarks.quantization MODEL [--lang kab] [--quant Q4_K_M IQ4_XS]

Each file is compared with the source model on FLORES (Kabyle) or NTREX (Persian), and on English FLORES. The
matrices come from other texts: a book in Kabyle, instructions in Persian, Tatoeba in English.
"""

import argparse
import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from tiwizi.lineage import load_tokenizer, open_lineage
from tiwizi.normalize import Normalizer
from tiwizi.profiles import load_profile
from tiwizi.spaces.metadata import ModelMetadata
from tiwizi.textfiles import read_lines
from tiwizi.training.export.conversion import read_vocabulary, write_gguf
from tiwizi.training.export.quantization import (
    CALIBRATION_TOKENS,
    compute_importance_matrix,
    quantize_gguf,
    sample_calibration_tokens,
)
from tiwizi.training.export.verification import Verifier


def read_texts(data: Path, lang: str) -> tuple[list[str], list[str]]:
    """Return the calibration lines and the test lines of `lang`."""
    flores = data / "kab/parallel/flores200"
    if lang == "eng":
        return read_lines(data / "langid/eng_Latn.tatoeba.txt"), read_lines(flores / "eng_Latn.devtest")[::97]
    if lang == "kab":
        calibration, test = (
            read_lines(data / "kab/books/amakrad.txt"),
            read_lines(flores / "kab_Latn.devtest"),
        )
    else:
        rows = map(json.loads, read_lines(data / "fa/instructions-4007.jsonl")[:500])
        calibration, test = [row["output"] for row in rows], read_lines(data / "langid/fas_Arab.ntrex.txt")
    normalizer = Normalizer(load_profile(lang))
    return [normalizer(line) for line in calibration if line.strip()], list(map(normalizer, test[::61]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--lang", choices=["kab", "fa"], default="kab")
    parser.add_argument("--quant", nargs="+", default=["Q4_K_M"])
    parser.add_argument("--tokens", type=int, default=CALIBRATION_TOKENS)
    options = parser.parse_args()
    data, lineage = Path(os.environ["TIWIZI_DATA"]), open_lineage(options.model)
    vocabulary = read_vocabulary(
        load_tokenizer(lineage), lineage.config.get_text_config().vocab_size, lineage.stop_ids
    )
    verifiers, matrices = {}, {"none": None}
    for lang in ("eng", options.lang):
        calibration, test = read_texts(data, lang)
        verifiers[lang] = verifier = Verifier(lineage, vocabulary, test)
        sequences = sample_calibration_tokens(verifier.scorer, calibration, options.tokens)
        matrices[lang] = compute_importance_matrix(verifier.reference, sequences)
    print(
        "| File | Matrix | "
        + " | ".join(f"KL, {lang} | Bits per character, {lang}" for lang in verifiers)
        + " |"
    )
    print("|---|---|--:|--:|--:|--:|")
    print("| source | | " + " | ".join(f"| {each.source_bits:.4f}" for each in verifiers.values()) + " |")
    with TemporaryDirectory() as directory:
        f16, path = Path(directory, "f16.gguf"), Path(directory, "quantized.gguf")
        write_gguf(lineage, vocabulary, ModelMetadata("model"), f16)
        for quant in options.quant:
            for name, matrix in matrices.items():
                quantize_gguf(f16, quant, path, matrix)
                rows = [verifier.check_logits(path, quant, scored=True) for verifier in verifiers.values()]
                cells = (f"{row['kl_divergence']:.4f} | {row['bits_per_character']:.4f}" for row in rows)
                print(f"| {quant} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

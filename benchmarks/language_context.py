"""The fraction of each language's lines that `build` keeps as Kabyle: alone, and in its document's context.

    TIWIZI_DATA=... python -m benchmarks.language_context

Each text is one file, then files of 10 lines, then shuffled into a Kabyle list as a tenth or half of it.
The lines are the held-out ones that `benchmarks.identification` reports.
"""

import numpy as np
import polars as pl

from benchmarks.identification import load_kabyle_sets
from tiwizi.charmodel.identify import WordIdentifier, load_identifier
from tiwizi.dataset_builders.corpus.preprocessing import identify_in_context
from tiwizi.normalize import Normalizer
from tiwizi.profiles import load_profile

SET_PREFIXES = ("Kabyle", "French", "Tachelhit", "Tamasheq", "kab_", "shi_", "rif_", "shy_")


def main() -> None:
    profile, sets = load_profile("kab"), load_kabyle_sets()
    identifier = load_identifier(profile)
    assert isinstance(identifier, WordIdentifier)

    def compute_evidence(name: str) -> np.ndarray:
        texts = Normalizer(profile).column(pl.Series(list(dict.fromkeys(sets[name]))[1::2]))
        return identifier.compute_log_likelihoods(texts.filter(texts.str.contains(r"\p{L}")))

    def find_kept(evidence: np.ndarray, file_lines: int) -> np.ndarray:
        files = pl.DataFrame({"file": np.arange(evidence.shape[1]) // file_lines})
        rows = files.with_columns(document="file", continuous=False, page=None)
        return identify_in_context(identifier, evidence, rows)["keep"].to_numpy()

    kabyle = compute_evidence("Kabyle, Tatoeba tests")
    print("| Text | Lines | Alone | One file | 10-line files | A tenth | Half | Kabyle kept beside half |")
    for name in (name for name in sets if name.startswith(SET_PREFIXES)):
        evidence = compute_evidence(name)
        count = evidence.shape[1]
        alone = identifier.classify(evidence, identifier.log_priors[:, np.newaxis])["keep"].to_numpy()
        results = [alone, find_kept(evidence, count), find_kept(evidence, 10)]
        for ratio in (9, 1):
            others = kabyle[:, np.random.default_rng(0).integers(kabyle.shape[1], size=ratio * count)]
            order = np.random.default_rng(0).permutation((ratio + 1) * count)
            is_kept = find_kept(np.hstack([evidence, others])[:, order], 10 * count)[np.argsort(order)]
            results.append(is_kept[:count])
        cells = " | ".join(f"{mask.mean():.1%}" for mask in [*results, is_kept[count:]])
        print(f"| {name} | {count:,} | {cells} |")


if __name__ == "__main__":
    main()

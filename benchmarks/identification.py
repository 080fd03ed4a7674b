"""Language identification on text that the statistics never saw. TIWIZI_DATA names the data directory.

The identifier's constants were chosen on the even lines (`--tuning`); the odd lines are the ones reported.
The even lines of MediaWiki's interface are also in the statistics, so `--tuning` overrates those sets.
"""

import os
import random
import sys
import tarfile
import time
from itertools import batched
from pathlib import Path
from statistics import mean

import polars as pl

from tiwizi.charmodel.identify import Identifier, load_identifier
from tiwizi.charmodel.model import load_model
from tiwizi.charmodel.words import find_hyphenated_pairs, split_words
from tiwizi.normalize import Normalizer
from tiwizi.profiles import load_profile
from tiwizi.textfiles import read_lines

DATA = Path(os.environ["TIWIZI_DATA"])
TRAINING_FRACTION, TAMASHEQ_FLORES_FRACTION = 0.7, 0.5  # As in scripts/shipped_statistics.py.
PREFIX_WORD_COUNT = 3
DOCUMENT_LINE_COUNT = 10


def read_nonempty_lines(*names: str) -> list[str]:
    return [line for name in names for line in read_lines(DATA / name) if any(map(str.isalpha, line))]


def read_held_out_lines(name: str, training_fraction: float = TRAINING_FRACTION) -> list[str]:
    lines = read_lines(DATA / f"langid/{name}.txt")
    return lines[int(len(lines) * training_fraction) :]


def load_kabyle_sets() -> dict[str, list[str]]:
    tatoeba = "kab/parallel/tatoeba_challenge"
    books = ("amakrad", "nadia-benmouhoub", "tahar-boukhenoufa-la-nuit-du-henne", "aberrani", "ussanditmurt")
    prose = pl.Series([" ".join(read_nonempty_lines(*(f"kab/books/{book}.txt" for book in books)))])
    seen_french = set(read_nonempty_lines("langid/fra_Latn.tatoeba.txt"))
    others = {*DATA.glob("langid/*.mediawiki.txt"), *DATA.glob("langid/*_Latn.flores.txt")}
    others.remove(DATA / "langid/taq_Latn.flores.txt")
    return {
        "Kabyle, FLORES": read_nonempty_lines("kab/parallel/flores200/kab_Latn.devtest"),
        "Kabyle, Tatoeba tests": read_nonempty_lines(f"{tatoeba}/eng-kab.kab", f"{tatoeba}/fra-kab.kab"),
        "Kabyle, held-out books": prose.str.extract_all(r"[^.!?]*\p{L}[^.!?]*[.!?]+").explode().to_list(),
        "Kabyle, chat": [
            line.partition(",")[2] for line in read_nonempty_lines("kab/chat/otam_normal.csv")[1:]
        ],
        "French, FLORES": read_nonempty_lines("kab/parallel/flores200/fra_Latn.devtest"),
        "French, Tatoeba tests": [
            line for line in read_nonempty_lines(f"{tatoeba}/fra-kab.fra") if line not in seen_french
        ],
        "English, FLORES": read_nonempty_lines("kab/parallel/flores200/eng_Latn.devtest"),
        "English, Tatoeba tests": read_nonempty_lines(f"{tatoeba}/eng-kab.eng"),
        "Tachelhit, Bible": read_held_out_lines("shi_Latn.bible"),
        "Tachelhit, Quran": read_nonempty_lines("langid/shi_Latn.quran.txt"),
        "Tamasheq, FLORES": read_held_out_lines("taq_Latn.flores", TAMASHEQ_FLORES_FRACTION),
        "Algerian Arabizi": read_held_out_lines("arq_Latn.narabizi"),
    } | {path.stem: read_nonempty_lines(f"langid/{path.name}") for path in sorted(others)}


def load_persian_sets() -> dict[str, list[str]]:
    questions = pl.read_ndjson(DATA / "fa/parsinlu-qqp-dev.jsonl")
    sets = {"Persian, ParsiNLU": [*questions["q1"], *questions["q2"]]}
    sets |= {code: read_held_out_lines(f"{code}_Arab.ntrex") for code in ("fas", "arb", "urd", "pus", "ckb")}
    sets["arb with Persian yeh and kaf"] = [
        line.translate(str.maketrans("يىك", "ییک")) for line in sets["arb"]
    ]
    return sets | {"arq": read_held_out_lines("arq_Arab.tatoeba")}


def require_identifier(language: str) -> Identifier:
    identifier = load_identifier(load_profile(language))
    assert identifier is not None
    return identifier


def report_accuracy(language: str, sets: dict[str, list[str]]) -> None:
    identifier, normalizer = require_identifier(language), Normalizer(load_profile(language))
    print(
        f"\n| Text | Lines | Kept as {language} | As chat | Kept, 4+ words "
        f"| Kept, first {PREFIX_WORD_COUNT} words | Kept, {DOCUMENT_LINE_COUNT} lines together |"
    )
    print("|---|---|---|---|---|---|---|")
    for name, lines in sets.items():
        texts = normalizer.column(
            pl.Series(list(dict.fromkeys(lines))[0 if "--tuning" in sys.argv else 1 :: 2])
        )
        words = texts.str.split(" ")
        predictions = identifier.identify(texts)
        prefix_predictions = identifier.identify(words.list.head(PREFIX_WORD_COUNT).list.join(" "))
        flag_columns = (
            predictions["keep"],
            predictions["chat"],
            predictions["keep"].filter(words.list.len() > PREFIX_WORD_COUNT),
            prefix_predictions["keep"],
            identifier.identify(pl.Series(map(" ".join, batched(texts, DOCUMENT_LINE_COUNT))))["keep"],
        )
        print(
            f"| {name} | {len(texts):,} |", *(f"{flags.sum() / len(flags):.1%} |" for flags in flag_columns)
        )


def report_vocabulary(language: str, name: str, texts: list[str]) -> None:
    """Print the unknown word rate of `texts`, and the accuracy of dehyphenation."""
    profile = load_profile(language)
    model, text = load_model(profile), Normalizer(profile)("\n".join(texts))
    print(f"\n{name}: {mean(word not in model.counts for word in split_words(text)):.1%} unknown words")
    if profile.clitics.after:
        generator = random.Random(0)
        hyphenated = [
            pair.partition("-")[::2] for pair in generator.sample(find_hyphenated_pairs(text), 2000)
        ]
        long_words = generator.sample([word for word in split_words(text) if len(word) > 4], 2000)
        broken = [(word[: len(word) // 2], word[len(word) // 2 :]) for word in long_words]
        kept = mean(odds > 0 for odds in model.hyphen_log_odds(hyphenated))
        joined = mean(odds < 0 for odds in model.hyphen_log_odds(broken))
        print(f"{kept:.1%} of true hyphens kept; {joined:.1%} of broken words joined")


def report_speed() -> None:
    with tarfile.open(DATA / "kab/corpus-kab.tar.xz") as archive:
        files = [stream.read().decode() for member in archive if (stream := archive.extractfile(member))]
    texts = pl.Series("\n".join(files).splitlines()).unique(maintain_order=True)
    start = time.process_time()
    identifier = require_identifier("kab")
    identifier.identify(texts.head(1))
    loaded = time.process_time()
    identifier.identify(texts)
    print(
        f"Load {loaded - start:.2f} CPU s; {len(texts):,} lines in {time.process_time() - loaded:.2f} CPU s"
    )


if __name__ == "__main__":
    report_speed()
    kabyle, persian = load_kabyle_sets(), load_persian_sets()
    report_accuracy("kab", kabyle)
    report_accuracy("fa", persian)
    report_vocabulary("kab", "Kabyle, held-out books", kabyle["Kabyle, held-out books"])
    report_vocabulary("fa", "Persian, ParsiNLU", persian["Persian, ParsiNLU"])

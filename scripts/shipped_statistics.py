"""Generates the statistics in tiwizi/languages: TIWIZI_DATA=DIR python scripts/shipped_statistics.py

Only openly licensed files are read for counts. Text that a benchmark scores is read only to exclude it.
"""

import io
import json
import os
import tarfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress
from pathlib import Path

import polars as pl
import regex

from tiwizi.charmodel.model import (
    NEIGHBORS_DIRECTORY,
    WORDS_FILENAME,
    CharModel,
    WordCounts,
    count_words,
    load_model,
    write_counts,
)
from tiwizi.charmodel.statistics import count_neighbor_words, learn_statistics, remove_overlapping_texts
from tiwizi.charmodel.words import read_word_lists, split_words
from tiwizi.normalize import Normalizer
from tiwizi.profiles import LANGUAGES_DIRECTORY, load_profile
from tiwizi.textfiles import read_lines

DATA = Path(os.environ["TIWIZI_DATA"])
# The rest of each file in langid/ is left for benchmarks/identification.py.
TRAINING_FRACTION = 0.7
SCORED_BOOKS = {
    "032-abdellah-arkoub",
    "aberrani",
    "amakrad",
    "nadia-benmouhoub",
    "tahar-boukhenoufa-la-nuit-du-henne",
    "ussanditmurt",
    "uzzuntayri",
}
# In a line that came through a legacy font, the plain letters v, o and p are wrong as well.
LEGACY_ARTIFACT = regex.compile(r"[îûôêâËÏÖÜÄ£]|\p{L}\$|\$\p{L}")
# Some files were converted with no regard for their French, which left `aḍec` for `avec`.
KEYSTROKES = str.maketrans("ǧẓḍɛ", "oévâ")
MIN_FRENCH_LOG_ODDS = 5.0
LEXICON = [DATA / "kab/lexicon/verb-forms.txt", DATA / "kab/lexicon/hunspell/kab.dic"]
# The Tachelhit Bible has a spelling of its own; the rest of Tachelhit is written like Kabyle.
COMMON_BERBER_SPELLING = {"ġ": "ɣ", "š": "c", "h̬": "x", "ʷ": ""}
BIBLE_CREDIT = "bible-corpus, Christodouloupoulos and Steedman (CC0)"
MAX_SHARED_WORDS = 60_000
# Some translators write Tamasheq like Kabyle, with a or e for its short vowel, and some as in chat.
TAMASHEQ_SPELLINGS = [
    {"ă": "a", "ǎ": "a", "ə": "e", "ǝ": "e", "š": "c", "ch": "c", "ɗ": "ḍ", "ž": "j"},
    {"ă": "e", "ǎ": "e", "ə": "e", "ǝ": "e", "š": "c", "ch": "c", "ɗ": "ḍ", "ž": "ǧ", "j": "ǧ"},
]
CHAT_SPELLING = {"ɣ": "gh", "u": "ou", "ǧ": "j", "c": "ch", "ḍ": "dh"}
TAMASHEQ_FLORES_FRACTION = 0.5
TAMASHEQ_CREDIT = "NLLB-Seed and FLORES-200, the NLLB team and OLDI (CC BY-SA 4.0)"
# The interface strings are few, and are the only modern text of some languages.
KABYLE_INTERFACE_WEIGHT, TACHELHIT_INTERFACE_WEIGHT = 20, 15
INTERFACE_CREDIT = "MediaWiki's interface, the translators of translatewiki.net (CC BY 3.0)"
MIN_TARIFIT_FREQUENCY_RATIO = 3
KABYLE_DIRECTORY = LANGUAGES_DIRECTORY / "kab_Latn"
NTREX_CREDIT = "NTREX-128, Federmann, Kocmi and Xin (CC BY-SA 4.0)"
TATOEBA_CREDIT = "Tatoeba's contributors (CC BY 2.0 FR)"
KABYLE_CREDIT = (
    "corpus-kab and Kabyletexts, Mohammed Belkacem and Mestafa Kamal (CC0); Wikipedia's editors "
    f"(CC BY-SA 4.0); {TATOEBA_CREDIT}; hunspell-kab, the Imseɣti team (MIT)"
)


def read_matching_files(*patterns: str) -> list[str]:
    return [line for pattern in patterns for path in sorted(DATA.glob(pattern)) for line in read_lines(path)]


def read_training_lines(name: str) -> list[str]:
    lines = read_matching_files(f"langid/{name}.txt")
    return lines[: int(len(lines) * TRAINING_FRACTION)]


def read_tatoeba_column(column_index: int) -> list[str]:
    return [
        line.split("\t")[column_index] for line in read_matching_files("kab/parallel/tatoeba-eng-kab.tsv.xz")
    ]


def read_corpus_kab() -> Iterator[str]:
    with tarfile.open(DATA / "kab/corpus-kab.tar.xz") as archive:
        for member in archive:
            stream = archive.extractfile(member)
            if stream and Path(member.name).stem not in {"README", "LICENSE", *SCORED_BOOKS}:
                yield from io.TextIOWrapper(stream, "utf-8-sig").read().split("\n")


def normalize_as_kabyle(lines: Iterable[str]) -> list[str]:
    """Return the distinct `lines` as the Kabyle identifier receives them."""
    return Normalizer(load_profile("kab")).column(pl.Series(list(dict.fromkeys(lines)))).to_list()


def count_interface_words(code: str) -> Mapping[str, int]:
    """Count the even lines of MediaWiki's interface. benchmarks/identification.py scores the odd ones."""
    lines = [
        line for line in read_matching_files(f"langid/{code}.mediawiki.txt") if any(map(str.isalpha, line))
    ]
    return count_words(normalize_as_kabyle(lines)[::2]).words


def sum_weighted_counts(*samples: tuple[int, Mapping[str, int]]) -> Counter[str]:
    words: Counter[str] = Counter()
    for weight, counts in samples:
        words.update({word: weight * count for word, count in counts.items()})
    return words


def respell_lines(lines: Iterable[str], spelling: Mapping[str, str]) -> Iterator[str]:
    for line in lines:
        line = unicodedata.normalize("NFC", line).lower()
        for letter, replacement in spelling.items():
            line = line.replace(letter, replacement)
        yield line


def remove_misdecoded_french(lines: list[str]) -> list[str]:
    """Remove the `lines` with a rare word that is more probable as French keystrokes than as Kabyle."""
    lexicon = CharModel(dict.fromkeys(read_word_lists(LEXICON), 1))
    rare = [
        word
        for word, count in count_words(lines).words.items()
        if count < 4 and word != word.translate(KEYSTROKES) and word not in lexicon.counts
    ]
    as_french = load_model("fra_Latn").log_probabilities([word.translate(KEYSTROKES) for word in rare])
    french_words = set(compress(rare, as_french > lexicon.score_spellings(rare) + MIN_FRENCH_LOG_ODDS))
    return [line for line in lines if french_words.isdisjoint(split_words(line))]


def write_neighbor_statistics() -> None:
    tests = read_matching_files(
        "kab/parallel/tatoeba_challenge/*.eng", "kab/parallel/tatoeba_challenge/*.fra"
    )
    texts = {
        "eng_Latn": (
            remove_overlapping_texts(
                read_matching_files("langid/eng_Latn.*") + read_tatoeba_column(0), tests
            ),
            TATOEBA_CREDIT,
        ),
        "fra_Latn": (read_matching_files("langid/fra_Latn.*"), TATOEBA_CREDIT),
        "arq_Latn": (read_training_lines("arq_Latn.narabizi"), "NArabizi, Seddah and others (CC BY-SA 4.0)"),
        "arq_Arab": (read_training_lines("arq_Arab.tatoeba"), TATOEBA_CREDIT),
    }
    for code in ("arb_Arab", "ckb_Arab", "pus_Arab", "urd_Arab"):
        texts[code] = (
            [regex.sub(r"\p{Latin}+", " ", line) for line in read_training_lines(f"{code}.ntrex")],
            NTREX_CREDIT,
        )
    for code, (lines, credit) in texts.items():
        write_counts(count_neighbor_words(lines, credit), LANGUAGES_DIRECTORY / code / WORDS_FILENAME)


def write_kabyle_statistics() -> None:
    books = [f"kab/books/{path.name}" for path in sorted(DATA.glob("kab/books/*.txt"))]
    scored = [book for book in books if Path(book).stem in SCORED_BOOKS]
    lines = [
        *read_corpus_kab(),
        *read_tatoeba_column(1),
        *read_matching_files(*(book for book in books if book not in scored)),
    ]
    held_out = read_matching_files(
        *scored,
        "kab/pdf-typeset/*.txt",
        "kab/legacy-text/*.txt",
        "kab/parallel/flores200/kab_Latn.devtest",
        "kab/parallel/sib200/*.tsv",
        "kab/parallel/tatoeba_challenge/*.kab",
    )
    profile = load_profile("kab")
    learn_statistics(
        remove_misdecoded_french([line for line in dict.fromkeys(lines) if not LEGACY_ARTIFACT.search(line)]),
        profile,
        profile.directory,
        word_lists=LEXICON,
        held_out=held_out,
        credit=KABYLE_CREDIT,
    )


def write_tachelhit_statistics() -> None:
    """The Bible lacks the modern words that Tachelhit shares with Kabyle, and writes without the vowel e."""
    lines, kabyle = read_training_lines("shi_Latn.bible"), load_model("kab_Latn")
    bible = count_words(
        [*dict.fromkeys(lines), *respell_lines(dict.fromkeys(lines), COMMON_BERBER_SPELLING)]
    ).words
    words = sum_weighted_counts((1, bible), (TACHELHIT_INTERFACE_WEIGHT, count_interface_words("shi_Latn")))
    scale = sum(bible.values()) / kabyle.total / 2
    for word, count in Counter(kabyle.counts).most_common(MAX_SHARED_WORDS):
        if respelled := regex.sub("^ye", "i", word).replace("e", ""):
            words[respelled] += max(1, round(count * scale))
    write_counts(
        WordCounts(words, credit=f"{BIBLE_CREDIT}; {INTERFACE_CREDIT}; {KABYLE_CREDIT}"),
        LANGUAGES_DIRECTORY / "shi_Latn" / WORDS_FILENAME,
    )


def add_kabyle_interface_words() -> None:
    """Without them, the vocabulary of software would be evidence for Tachelhit and Tarifit."""
    kabyle, alphabet = load_model("kab_Latn"), set(load_profile("kab").letters)
    interface = {
        word: count for word, count in count_interface_words("kab_Latn").items() if alphabet.issuperset(word)
    }
    # Untranslated terms do not become Kabyle words.
    foreign_words = {*load_model("eng_Latn").counts, *load_model("fra_Latn").counts} - kabyle.counts.keys()
    words = sum_weighted_counts(
        (1, kabyle.counts),
        (KABYLE_INTERFACE_WEIGHT, {word: interface[word] for word in interface.keys() - foreign_words}),
    )
    write_counts(
        WordCounts(words, kabyle.pairs, f"{KABYLE_CREDIT}; {INTERFACE_CREDIT}"),
        KABYLE_DIRECTORY / WORDS_FILENAME,
    )


def write_tamasheq_statistics() -> None:
    """Half of FLORES is added to the seed, which lacks the varieties that are closest to Kabyle."""
    flores = read_matching_files("langid/taq_Latn.flores.txt")
    flores = normalize_as_kabyle(flores[: int(len(flores) * TAMASHEQ_FLORES_FRACTION)])
    seed = normalize_as_kabyle(read_matching_files("langid/taq_Latn.nllb-seed.txt"))
    chat_spelling = TAMASHEQ_SPELLINGS[0] | CHAT_SPELLING
    samples = [
        (2, seed),
        *((2, respell_lines(seed, spelling)) for spelling in TAMASHEQ_SPELLINGS),
        (1, respell_lines(seed, chat_spelling)),
        (10, flores),
        (3, respell_lines(flores, chat_spelling)),
    ]
    words = sum_weighted_counts(*((weight, count_words(lines).words) for weight, lines in samples))
    write_counts(
        WordCounts(words, credit=TAMASHEQ_CREDIT),
        KABYLE_DIRECTORY / NEIGHBORS_DIRECTORY / "taq_Latn" / WORDS_FILENAME,
    )


def write_tarifit_statistics() -> None:
    """Keep the words that tell Tarifit from Kabyle in the same text; the others only tell the topic."""
    tarifit, kabyle = count_interface_words("rif_Latn"), count_interface_words("kab_Latn")
    scale = MIN_TARIFIT_FREQUENCY_RATIO * sum(tarifit.values()) / sum(kabyle.values())
    words = {word: count for word, count in tarifit.items() if count > scale * kabyle.get(word, 0)}
    write_counts(
        WordCounts(words, credit=INTERFACE_CREDIT),
        KABYLE_DIRECTORY / NEIGHBORS_DIRECTORY / "rif_Latn" / WORDS_FILENAME,
    )


def write_persian_statistics() -> None:
    rows = map(json.loads, read_matching_files("fa/instructions-4007.jsonl"))
    synthetic_lines = [line for row in rows for line in (row["instruction"], *row["output"].split("\n"))]
    profile = load_profile("fa")
    credit = f"{NTREX_CREDIT}; FarsiSyntheticData, Mohammad Heydari (Apache-2.0)"
    learn_statistics(
        [*read_training_lines("fas_Arab.ntrex"), *synthetic_lines], profile, profile.directory, credit=credit
    )


if __name__ == "__main__":
    # Neighbors come first: they find the French and Arabic lines in the other two.
    write_neighbor_statistics()
    write_kabyle_statistics()
    write_tachelhit_statistics()
    add_kabyle_interface_words()
    write_tamasheq_statistics()
    write_tarifit_statistics()
    write_persian_statistics()

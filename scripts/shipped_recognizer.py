"""Trains tiwizi/languages/kab_Latn/recognizer.npz: python scripts/shipped_recognizer.py [FONT_DIRECTORY]

The fonts are openly licensed, and come from these Debian packages:

    fonts-adf-baskervald fonts-adf-gillius fonts-cmu fonts-comic-neue fonts-compagnon fonts-courier-prime
    fonts-crosextra-caladea fonts-crosextra-carlito fonts-dejavu-core fonts-ebgaramond fonts-freefont-ttf
    fonts-gnutypewriter fonts-go fonts-liberation fonts-linuxlibertine fonts-oldstandard fonts-open-sans
    fonts-sil-charis fonts-sil-doulos fonts-texgyre

The shipped weights saw 113,568 lines, which takes one idle CPU core about 16 minutes.
Never add a typeface that benchmarks/scans.py scores.
"""

import sys
from pathlib import Path

from tiwizi.cli.text import run_recognizer

TRAINING_OPTIONS = "--minutes 48 --width 160"
FONT_PATTERNS = [
    "texgyre[bpst]*.otf", "texgyreheros-*.otf", "texgyrecursor-[rb]*.otf", "texgyreadventor-regular.otf",
    "LiberationS*.ttf", "LiberationMono-Regular.ttf", "FreeSerif.ttf", "FreeSerifItalic.ttf", "FreeMono.ttf",
    "DoulosSIL-Regular.ttf", "CharisSIL-Regular.ttf", "Caladea-*.ttf", "Carlito-Regular.ttf",
    "DejaVuSans.ttf",
    "DejaVuSerif.ttf", "DejaVuSansMono.ttf", "cmunrm.ttf", "cmunti.ttf", "cmuntt.ttf", "LinLibertine_R.otf",
    "LinLibertine_RI.otf", "LinBiolinum_R.otf", "EBGaramond12-Regular.otf", "EBGaramond12-Italic.otf",
    "OldStandard-Regular.ttf", "BaskervaldADFStd.otf", "BaskervaldADFStd-Heavy.otf", "GilliusADF-Regular.otf",
    "OpenSans-Regular.ttf", "OpenSans-ExtraBold.ttf", "ComicNeue-Bold.otf", "Courier Prime.otf",
    "Courier Prime Bold.otf", "GNUTypewriter.ttf", "Compagnon-Roman.otf", "Go-Mono.ttf",
]  # fmt: skip


def find_fonts(directory: Path) -> list[Path]:
    """Return the files under `directory` that match `FONT_PATTERNS`."""
    matches = {pattern: list(directory.rglob(pattern)) for pattern in FONT_PATTERNS}
    if missing := [pattern for pattern, paths in matches.items() if not paths]:
        raise SystemExit(f"{directory} lacks the fonts {missing}")
    return list({path.name: path for paths in matches.values() for path in paths}.values())


if __name__ == "__main__":
    fonts = find_fonts(Path(sys.argv[1] if sys.argv[1:] else "/usr/share/fonts"))
    run_recognizer([*map(str, fonts), "--lang", "kab", *TRAINING_OPTIONS.split()])

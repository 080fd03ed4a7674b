"""Generates PDFs whose fonts draw the true letters while their text layer has other characters."""

import random
import textwrap
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pymupdf
from pymupdf import mupdf

SPECIAL = "ɣɛḍḥṛṣṭẓčǧ"
LOWERCASE_KEYSTROKES = "$^&§µàáâçèéêëîïñôöùúûüovp"
UPPERCASE_KEYSTROKES = "£ÀÁÂÄÇÈÉÊËÎÏÑÔÖÙÛÜ"
COMMON_KEY = dict(zip("ɣƔḍḌḥḤṭṬṛṚṣṢẓẒčČǧǦɛƐ", "$£vVêËîÏôÖûÜéèçÇoOâÄ", strict=True))
WIDTH, HEIGHT, MARGIN = 420, 595, 50


@cache
def load_builtin_font():
    """Noto Serif is the one face inside PyMuPDF that has every Kabyle letter."""
    return pymupdf.Font(script=mupdf.UCDN_SCRIPT_LATIN).buffer


def generate_key(seed, text=""):
    """Return a random keystroke for each special letter, from those that `text` does not contain."""
    rng = random.Random(seed)
    key = {}
    for letters, keystrokes in ((SPECIAL, LOWERCASE_KEYSTROKES), (SPECIAL.upper(), UPPERCASE_KEYSTROKES)):
        key |= zip(
            letters,
            rng.sample([keystroke for keystroke in keystrokes if keystroke not in text], len(letters)),
            strict=True,
        )
    return key


def encipher_text(text, key):
    return text.translate(str.maketrans(key))


@dataclass
class Face:
    key: dict = field(default_factory=dict)
    """What the text layer says for each drawn character. None leaves the font with no Unicode map."""
    program: bytes = field(default_factory=load_builtin_font, repr=False)
    name: str = "ABCDEF+Anonymous"

    def __post_init__(self):
        self.font = pymupdf.Font(fontbuffer=self.program)
        self.get_glyph_id = cache(lambda character: self.font.has_glyph(ord(character)))
        self._advance = cache(lambda character: self.font.glyph_advance(ord(character)))

    def measure_width(self, text, size):
        return size * sum(map(self._advance, text))


class Pdf:
    def __init__(self):
        self.document = pymupdf.open()
        self.pages = []
        self.faces = {}
        self.default_face = Face()

    def new_page(self):
        self.pages.append([])
        return self

    def write(self, x, y, text, face=None, size=10, operators=""):
        """Draw `text` with its baseline `y` points below the top, and return the x coordinate of its end."""
        face = face or self.default_face
        index, _, used = self.faces.setdefault(id(face), (len(self.faces), face, set()))
        used.update(text)
        glyphs = "".join(f"{face.get_glyph_id(character):04x}" for character in text)
        self.pages[-1].append(
            f"q BT {operators} /F{index} {size} Tf {x:.2f} {HEIGHT - y:.2f} Td <{glyphs}> Tj ET Q"
        )
        return x + face.measure_width(text, size)

    def write_lines(self, texts, face=None, x=MARGIN, y=80, size=10):
        for index, text in enumerate(texts):
            self.write(x, y + 1.4 * size * index, text, face, size)
        return self

    def save(self, path, **options):
        document = self.document
        for _ in self.pages:
            document.new_page(width=WIDTH, height=HEIGHT)
        fonts = " ".join(
            f"/F{index} {self._embed_font(index, face, used)} 0 R"
            for index, face, used in self.faces.values()
        )
        for page, content in zip(document, self.pages, strict=True):
            document.xref_set_key(page.xref, "Resources", f"<</Font<<{fonts}>>>>")
            page.set_contents(self.add_stream("\n".join(content).encode() or b" "))
        document.save(path, **options)
        return Path(path)

    def add_object(self, source):
        xref = self.document.get_new_xref()
        self.document.update_object(xref, source)
        return xref

    def add_stream(self, data):
        xref = self.add_object("<<>>")
        self.document.update_stream(xref, data, compress=False)
        return xref

    def _embed_font(self, index, face, used):
        used = sorted(used)
        # Trailing bytes keep MuPDF from sharing one program between fonts.
        program = self.add_stream(face.program + bytes(index))
        descriptor = f"<</Type/FontDescriptor/FontName/{face.name}/Flags 4/FontFile2 {program} 0 R>>"
        widths = " ".join(
            f"{face.get_glyph_id(character)} [{face.measure_width(character, 1000):.1f}]"
            for character in used
        )
        descendant = (
            f"<</Type/Font/Subtype/CIDFontType2/BaseFont/{face.name}/CIDToGIDMap/Identity/W[{widths}]"
            "/CIDSystemInfo<</Registry(Adobe)/Ordering(Identity)/Supplement 0>>"
            f"/FontDescriptor {descriptor}>>"
        )
        unicode_map = "" if face.key is None else f"/ToUnicode {self.add_stream(_build_cmap(face, used))} 0 R"
        return self.add_object(
            f"<</Type/Font/Subtype/Type0/BaseFont/{face.name}/Encoding/Identity-H"
            f"/DescendantFonts[{descendant}]{unicode_map}>>"
        )


def _build_cmap(face, used):
    mappings = {
        face.get_glyph_id(character): face.key.get(character, character).encode("utf-16-be").hex()
        for character in used
    }
    entries = " ".join(
        f"1 beginbfchar <{glyph:04x}> <{code_units}> endbfchar" for glyph, code_units in mappings.items()
    )
    return f"begincmap 1 begincodespacerange <0000> <ffff> endcodespacerange {entries} endcmap".encode()


def typeset_book(
    path, paragraphs, roman, italic=None, *, columns=1, head="", seed=0, size=10, break_words=True
):
    """Write a chapter with indents, hyphenation, the header `head`, page numbers and italics to `path`."""
    rng = random.Random(seed)
    gutter, pitch = 1.8 * size, 1.4 * size
    width = (WIDTH - 2 * MARGIN - gutter * (columns - 1)) / columns
    per_column = int((HEIGHT - 130) / pitch)
    lines = []
    for index, paragraph in enumerate(paragraphs):
        face = italic if italic and index % 5 == 3 else roman
        paragraph_lines = _wrap_paragraph(
            paragraph,
            lambda text, face=face: face.measure_width(text, size),
            width,
            1.5 * size,
            rng if break_words else None,
        )
        lines += [(face, 0 if count else 1.5 * size, text) for count, text in enumerate(paragraph_lines)]
    pdf = Pdf()
    for index, (face, indent, text) in enumerate(lines):
        page, page_offset = divmod(index, per_column * columns)
        column, row = divmod(page_offset, per_column)
        if not page_offset:
            pdf.new_page().write(WIDTH / 2, HEIGHT - 30, str(page + 1), roman, size - 1)
            if head:
                pdf.write(MARGIN, 32, head, italic or roman, size - 2)
        pdf.write(MARGIN + column * (width + gutter) + indent, 66 + row * pitch, text, face, size)
    return pdf.save(path)


def _wrap_paragraph(paragraph, measure, width, indent, rng):
    lines, line = [], ""
    for word in paragraph.split():
        available_width = width - (0 if lines else indent)
        if not line or measure(f"{line} {word}") <= available_width:
            line = f"{line} {word}".strip()
            continue
        # A word may break after a hyphen of its own, or between letters with two or more on each side.
        cuts = [
            (word[:cut] + ("" if word[cut - 1] == "-" else "-"), word[cut:])
            for cut in range(2, len(word) - 1)
            if (word[cut - 1] == "-" and word[cut].isalpha())
            or (word[cut - 2 : cut + 2].isalpha() and len(word) > 6)
        ]
        fitting = [cut for cut in cuts if measure(f"{line} {cut[0]}") <= available_width]
        start, rest = rng.choice(fitting) if rng and fitting and rng.random() < 0.7 else ("", word)
        lines.append(f"{line} {start}".strip())
        line = rest
    return [*lines, line]


# Model-written.
STORY = [
    "Yiwen wass yeffeɣ Ḥmed seg uxxam ɣer ssuq. Yufa aṭas n medden ttraǧun ɣef yiri n ubrid, yal wa yeṭṭef "
    "aqecwal-is. Yenna-yasen: acu i yeḍran ass-a? Ur as-d-rran ara awal, imi ɛyan seg tikli.",
    "Tameṭṭut-nni teẓra belli mačči d lawan n usteɛfu. Teǧǧa arraw-is ɣur yemma-s, truḥ ad d-tagem aman seg "
    "tala. Mi tewweḍ, tufa tiḥdayin ttaḍsant, ẓẓaden irden, cennunt ɣef Ṛebbi d ṣṣber.",
    "Ɣef tmeddit uɣalen akk ɣer taddart. Ččan imensi, ṭṭsen zik. Azekka-nni ṣṣbeḥ, yekker Ɛli, yeṛwa iḍes, "
    "yebɣa ad iẓer ma yella kra i d-yeqqimen deg uqeṛṛu n udrar.",
    "Amɣar yeḥka-yasen-d tamacahut n wuccen d yizem. Nutni ḥemmlen ad as-slen, ɣas akken ssnen-tt. Ula d "
    "imecṭaḥ qqimen ɣer lkanun armi d-yeɣli yiḍ, ur yeɛya yiwen, ur ixuṣṣ wacemma.",
]
FRENCH = (
    "Après la fête, Saïd et François ont goûté près du château où ils avaient été élevés à côté de l'île."
)


def wrap_text(text, width=54):
    return textwrap.wrap(text, width, break_on_hyphens=False)


def write_page(paragraphs, face=None, pdf=None, y=60):
    """Add a page with `paragraphs`, separated by blank lines, to `pdf` or to a new one."""
    pdf = (pdf or Pdf()).new_page()
    for paragraph in paragraphs:
        pdf.write_lines(wrap_text(paragraph), face, y=y)
        y += 14 * (len(wrap_text(paragraph)) + 1)
    return pdf

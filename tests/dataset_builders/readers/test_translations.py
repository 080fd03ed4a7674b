import gzip

import pytest

from tests.support.sources import read_source_rows, write_source_files
from tiwizi.errors import TiwiziError

# Model-written.
HEADER = 'msgid ""\nmsgstr ""\n"PO-Revision-Date: last week\\n"\n"Language: kab\\n"\n\n'


def build_catalog(*pairs, header=HEADER):
    return header + "".join(f'msgid "{source}"\nmsgstr "{text}"\n\n' for source, text in pairs)


def build_memory(*units):
    body = "".join(
        "<tu>"
        + "".join(f'<tuv xml:lang="{tag}"><seg>{text}</seg></tuv>' for tag, text in unit.items())
        + "</tu>\n"
        for unit in units
    )
    return f'<!DOCTYPE tmx SYSTEM "tmx14.dtd">\n<tmx version="1.4"><header/><body>\n{body}</body></tmx>'


def read_pairs(directory, files, **keys):
    rows = read_source_rows(write_source_files(directory, files), **keys)
    return rows.select("text", "translation", "translation_language", "problem").rows()


def test_each_catalog_entry_is_a_pair_or_has_a_reason(tmp_path):
    catalog = HEADER + (
        'msgid "Open the "\n"file"\nmsgstr ""\n"Ldi\\n"\n"afaylu"\n\n'
        'msgid "One day"\nmsgid_plural "Many days"\nmsgstr[0] "Yiwen wass"\nmsgstr[1] "Aṭas n wussan"\n\n'
        '#, fuzzy\nmsgid "Close"\nmsgstr "Ldi"\n\n'
        'msgctxt "menu"\nmsgid "Quit"\nmsgstr ""\n\n'
        'msgid "translator-credits"\nmsgstr "Isem Amezwaru"\n\n'
        '#~| msgid "Older"\n#~ msgid "Old"\n#~ msgstr "Aqbur"\n'
    )
    assert read_pairs(tmp_path, {"app.po": "\ufeff" + catalog.replace("\n", "\r\n")}) == [
        ("Ldi afaylu", "Open the file", "eng", None),
        ("Yiwen wass", "One day", "eng", None),
        ("Aṭas n wussan", "Many days", "eng", None),
        ("Ldi", None, None, "fuzzy translation"),
        ("", None, None, "untranslated"),
        ("", None, None, "translator credits"),
    ]


@pytest.mark.parametrize(
    ("source", "text", "expected"),
    [
        ("_Open", "L_di", ("Ldi", "Open", None)),
        ("Sa&ve as…", "&Sekles am…", ("Sekles am…", "Save as…", None)),
        ("_Help", "Tallelt (_H)", ("Tallelt", "Help", None)),
        ("Set file_name", "Sbadu file_name", ("Sbadu file_name", "Set file_name", None)),
        ("<b>Tom &amp; I</b>", "<b>Nekk d Tom</b>", ("Nekk d Tom", "Tom & I", None)),
        ("Open", "_Ldi", ("Ldi", "Open", None)),
        ("&Save && quit", "&Sekles && ffeɣ", ("Sekles & ffeɣ", "Save & quit", None)),
        ("<0>Go</0><x1/>&hellip;", "<0>Ddu</0><x1/>&hellip;", ("Ddu…", "Go…", None)),
        ("<none> at 100%%", "<ulac> di 100%%", ("<ulac> di 100%", "<none> at 100%", None)),
        ("%d day", "Yiwen wass", ("Yiwen wass", None, None)),
        ("50% of it", "50% seg-s", ("50% seg-s", "50% of it", None)),
        *(
            (f"Open {variable}", f"Ldi {variable}", (f"Ldi {variable}", f"Open {variable}", "placeholder"))
            for variable in (
                "@name",
                "%s",
                "%1$S",
                "%(name)s",
                "%1",
                "{name}",
                "{ $name }",
                "$1",
                "&brandName;",
                "%lu",
                *("%10d", "%H:%M", "%PRODUCTNAME", "%L1", "$2", "$name", "__count__", "{n, plural, one {#}}"),
            )
        ),
    ],
)
def test_interface_markup_is_removed_and_variables_are_rejected(tmp_path, source, text, expected):
    [(text, translation, _, problem)] = read_pairs(tmp_path, {"a.po": build_catalog((source, text))})
    assert (text, translation, problem) == expected


def test_the_languages_of_a_catalog_are_detected(tmp_path):
    french = ("Voulez-vous ouvrir le fichier ?", "Tebɣiḍ ad teldiḍ afaylu?")
    files = {
        "a.po": build_catalog(french),
        "b.po": build_catalog(("menu.file.open", "Ldi")),
        "c.po": build_catalog(("Open", "Rẓm"), header=HEADER.replace("kab", "shi")),
        "d.po": build_catalog(french[::-1], header=HEADER.replace("kab", "fr_FR")),
    }
    assert read_pairs(tmp_path, files) == [
        (*french[::-1], "fra", None),
        ("Ldi", None, None, None),
        ("Rẓm", None, None, "other language"),
        (*french[::-1], "fra", None),
    ]


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.tmx", lambda text: f'<?xml version="1.0" encoding="UTF-16"?>{text}'.encode("utf-16")),
        ("a.tmx.gz", lambda text: gzip.compress(text.encode())),
        ("a.xml", str.encode),
    ],
)
def test_a_translation_memory_gives_a_row_for_each_translation(tmp_path, name, encode):
    memory = build_memory(
        {
            "EN-us": "Cold <bpt>{\\b </bpt>water<ept>}</ept>",
            "kab-DZ": "Aman <hi>isemmaḍen</hi>",
            "fr": "Eau froide",
        },
        {"en": "Bread"},
        {"kab": "Aɣrum"},
        {"kab": "Ldi <ph>%s</ph>"},
    )
    assert read_pairs(tmp_path, {name: encode(memory)}) == [
        ("Aman isemmaḍen", "Cold water", "eng", None),
        ("Aman isemmaḍen", "Eau froide", "fra", None),
        ("", None, None, "untranslated"),
        ("Aɣrum", None, None, None),
        ("Ldi %s", None, None, "placeholder"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.po", 'msgid "a"\nmsgstr "b"\nAzul\n', "line 3, is not valid gettext"),
        ("a.tmx", build_memory({"kab": "Azul"})[:-12], "not valid TMX"),
        ("a.tmx", build_memory({"en": "Hi", "fr": "Salut"}), "its languages are: en, fr"),
    ],
)
def test_an_unusable_file_is_an_error_that_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(TiwiziError, match=message):
        read_pairs(tmp_path, {name: content})


def test_an_external_entity_is_not_read(tmp_path):
    (secret := tmp_path / "other.txt").write_text("private")
    doctype = f'<!DOCTYPE tmx [<!ENTITY other SYSTEM "{secret.as_uri()}">]>'
    memory = doctype + build_memory({"kab": "Azul &other;"}).partition("\n")[2]
    with pytest.raises(TiwiziError, match="not valid TMX"):
        read_pairs(tmp_path, {"a.tmx": memory})


def test_a_real_catalog_has_only_clean_pairs(data):
    rows = read_source_rows(data / "formats/gettext/gnome-2048.kab.po")
    pairs = rows.filter(rows["problem"].is_null())
    assert ("Amḍan n ijga", "Number of columns") in pairs.select("text", "translation").rows()
    assert set(pairs["translation_language"]) == {"eng"}
    assert not pairs["text"].str.contains("[_%<@]").any()


def test_the_singular_form_is_that_of_the_plural_rule(tmp_path):
    catalog = HEADER.rstrip() + (
        '\n"Plural-Forms: nplurals=3; plural=(n==0 ? 0 : n==1 ? 1 : 2);\\n"\n\n'
        'msgid "A day"\nmsgid_plural "Days"\nmsgstr[0] "Ulac"\nmsgstr[1] "Ass"\nmsgstr[2] "Ussan"\n'
    )
    assert [row[1] for row in read_pairs(tmp_path, {"a.po": catalog})] == ["Days", "A day", "Days"]


@pytest.mark.parametrize(
    "template",
    ['{}<ph type="lb"/>{}', "{}<ph>&lt;tab/&gt;</ph>{}", '<bpt i="1">{{1}}</bpt>{}<ept i="1">{{2}}</ept> {}'],
)
def test_inline_codes_neither_join_words_nor_count_as_variables(tmp_path, template):
    memory = build_memory(
        {"EN-GB": template.format("One", "two"), "kab-Latn-DZ": template.format("Yiwen", "sin")}
    )
    assert read_pairs(tmp_path, {"a.tmx": memory}) == [("Yiwen sin", "One two", "eng", None)]

"""Nothing private reaches a published file, wherever in a source it is."""

import json
import random
import zipfile
from xml.sax.saxutils import escape

import polars as pl
import pytest

from tests.support.corpora import KABYLE, build_corpus, generate_texts, write_source
from tiwizi.dataset_builders.readers import formats
from tiwizi.dataset_builders.readers.chat_detection import detect_chats
from tiwizi.inputs import open_dataset

CHAT_FORMS = [
    "12/03/2024, 14:{minute} - {name}: {text}",
    "[12/03/2024, 2:{minute}:07 PM] {name}: {text}",
    "\u200f١٢\u200f/٣\u200f/٢٠٢٤، ٩:{minute} م - {name}: {text}",
    "{name}, [03.02.24 18:{minute}]\n{text}\n",
    "{name}, [Feb 3, 2024 at 6:{minute} PM]\n{text}\n",
    "[03.02.2024 18:{minute}] {name}: {text}",
    "{name} — Today at 14:{minute}\n{text}",
    "{name} — 12/03/2024 14:{minute}\n{text}",
    "[12-Mar-24 02:{minute} PM] {name}\n{text}\n",
    "{name} 10:{minute} AM\n{text}",
    "[14:{minute}] {name}: {text}",
    "14:{minute} <{nickname}> {text}",
    "14:{minute}\t{name}\t{text}",
    "[{name}] [14:{minute}] {text}",
    "{name} (14:{minute}): {text}",
    "2024-03-12T14:{minute}:00Z | {name} | {text}",
    "2024-03-12 14:{minute}:00 {name}: {text}",
    "{name} @ 14h{minute} > {text}",
    "12/03/2024 - {name}: {text}",
    "{name}: {text} (14:{minute})",
    "12/03/2024,14:{minute}:00,{name},+213555000000,{text}",
    "12/03/2024, 14:{minute}:00, {name}, +213555000000, {text}",
    "{name}\n{text}\nMar 12, 2024 2:{minute}pm",
    "From: {name}\nDate: 12/03/2024 14:{minute}\n{text}",
]
NAMES = ["Sekretta Amezwaru", "Sekretu"]


def format_chat(form, texts):
    return "\n".join(
        form.format(minute=10 + index, name=NAMES[index % 2], nickname=f"sekret{index % 2}", text=text)
        for index, text in enumerate(texts)
    ).split("\n")


def find_chats(lines):
    return detect_chats(pl.DataFrame({"text": lines}).with_columns(file=pl.lit("a")))


def write_lines(path, lines):
    match path.suffix:
        case ".txt":
            path.write_text("\n".join(lines), encoding="utf-8")
        case ".jsonl":
            path.write_text("".join(json.dumps({"text": line}) + "\n" for line in lines), encoding="utf-8")
        case ".parquet":
            pl.DataFrame({"text": lines}).write_parquet(path)
        case ".docx":
            body = "".join(f"<p><r><t>{escape(line)}</t></r></p>" for line in lines)
            with zipfile.ZipFile(path, "w") as package:
                package.writestr("word/document.xml", f"<document>{body}</document>")
    return str(path)


def read_published_text(corpus):
    published = corpus.manifest.to_published()
    shards = [pl.read_parquet(corpus.directory / shard.path).write_csv() for shard in published.shards]
    return "\n".join([published.to_json(), *shards])


@pytest.mark.parametrize("form", CHAT_FORMS)
def test_every_chat_form_is_detected_late_in_a_file(form):
    lines = [*generate_texts(300), *format_chat(form, KABYLE[:4]), *generate_texts(5)]
    assert any(not chat.is_self_contained for chat in find_chats(lines))


@pytest.mark.parametrize(
    "lines",
    [
        [f"{NAMES[index % 2]}: {text}" for index, text in enumerate(KABYLE)],
        [f"{NAMES[index % 2]}: Ad d-aseɣ ɣef 10:3{index}, ih." for index in range(6)],
        [f"[00:0{index}:05] {NAMES[index % 2]}: {text}" for index, text in enumerate(KABYLE)],
        [line for index in range(5) for line in (f"{NAMES[index % 2]} (0:{index}3):", KABYLE[index])],
        [
            line
            for index in range(5)
            for line in (str(index), f"00:1{index}:01,000 --> 00:1{index}:04,000", "Tom: Ih.")
        ],
        [
            f"1{index}:00 - {word}: {KABYLE[index]}"
            for index, word in enumerate(["Tazwara", "Asarag", "Imekli"])
        ],
        [f"2:{index} {'Yenna: ' * (index < 14)}{KABYLE[0]}" for index in range(10, 40)],
        [line for index in range(5) for line in (f"1{index}/03/2024 14:00", KABYLE[index])],
        [f"Publié le 1{index}/03/2024 à 14:00 - Mis à jour : {KABYLE[index]}" for index in range(5)],
    ],
    ids=["play", "times", "interview", "transcript", "subtitles", "schedule", "scripture", "diary", "news"],
)
def test_other_texts_with_names_or_times_are_not_chats(lines):
    assert find_chats(lines) == []


def test_two_dated_messages_of_an_unknown_form_are_a_chat():
    assert find_chats(format_chat("2024-03-12 14:{minute} | {name} | {text}", KABYLE[:2]))


def test_a_transcript_does_not_hide_a_later_chat_of_its_form():
    transcript = format_chat("[00:00:{minute}] {name}: {text}", KABYLE)
    chats = find_chats([*transcript, *generate_texts(50), *format_chat(CHAT_FORMS[10], KABYLE)])
    assert {(chat.first_row, chat.last_row) for chat in chats} == {(55, 59)}


def test_real_books_and_sentences_contain_no_chat(data):
    paths = [*(data / "kab/books").iterdir(), *(data / "langid").iterdir()]
    assert paths
    for path in paths:
        assert find_chats(path.read_text(encoding="utf-8").split("\n")) == [], path.name


@pytest.mark.parametrize("seed", range(3))
def test_no_planted_secret_is_published(tmp_path, seed):
    generator = random.Random(seed)
    (tmp_path / "in").mkdir()
    for index, form in enumerate(CHAT_FORMS):
        lines = generate_texts(generator.choice([80, 250]), seed=index)
        position = generator.randint(70, len(lines))
        messages = [f"Sekret {text}" for text in generate_texts(generator.randint(4, 9), seed=100 + index)]
        lines[position:position] = format_chat(form, messages)
        write_lines(
            tmp_path / "in" / f"{index}{generator.choice(['.txt', '.jsonl', '.parquet', '.docx'])}", lines
        )

    details = [
        "sekret@example.org",
        "0661 22 33 44",
        "+۹۸ ۹۱۲ ۳۴۵ ۶۷۸۹",
        "https://a:sekret@example.org/?sig=sekret",
    ]
    columns = ("text", "en", "by", "document")
    records = [dict(zip(columns, generate_texts(4, seed=seed), strict=True)) for seed in range(200, 260)]
    for record in records[1:]:
        record[generator.choice(columns)] += f" Aru i {generator.choice(details)} tura."
        record["url"] = details[-1]
    for form in generator.sample(CHAT_FORMS, 5):
        cell = "\n".join(format_chat(form, [f"Sekret {text}" for text in KABYLE]))
        records.insert(generator.randint(1, len(records)), records[0] | {"text": cell})
    records = [{"url": "https://example.org"} | record for record in records]
    keys = {"translation_column": "en", "translation_language": "eng", "author_column": "by"}
    table = write_source(tmp_path / "table", records, **keys)

    corpus = build_corpus(tmp_path / "out", {"location": str(tmp_path / "in"), "licence": "mit"}, table)
    published = read_published_text(corpus)
    for secret in ("sekret", "22 33 44", "۶۷۸۹", "6789"):
        assert secret not in published.lower()
    assert {item.name: item.rows for item in corpus.manifest.to_published().inputs} == {"table": 60}


def test_a_chat_makes_its_file_private_and_not_the_directory(tmp_path):
    (tmp_path / "in").mkdir()
    write_lines(tmp_path / "in/open.txt", KABYLE[:2])
    write_lines(tmp_path / "in/notes.docx", [KABYLE[2], *format_chat(CHAT_FORMS[3], KABYLE[3:])])
    corpus = build_corpus(tmp_path / "out", {"location": str(tmp_path / "in"), "licence": "mit"})
    assert [(item.name, item.rows, item.private) for item in corpus.manifest.inputs] == [
        ("in", 2, False),
        ("in (private)", 3, True),
    ]
    assert corpus.read_rows("conversations")["text"].to_list() == KABYLE[3:]
    assert any(item.private for item in open_dataset(corpus.directory).inputs)
    assert {item.private for item in open_dataset(corpus.directory, publishable_only=True).inputs} == {False}


@pytest.mark.parametrize("form", [CHAT_FORMS[0], CHAT_FORMS[3], CHAT_FORMS[6], CHAT_FORMS[10]])
def test_a_chat_in_a_pdf_is_private(tmp_path, form):
    pymupdf = pytest.importorskip("pymupdf")
    lines = format_chat(
        form.replace("—", "-"), ["Ad d-yas azekka s axxam", "Ur yelli ara da", "Ih, akka"] * 2
    )
    with pymupdf.open() as document:
        document.new_page().insert_text((60, 150), "\n".join(lines))
        document.save(tmp_path / "a.pdf")
    corpus = build_corpus(tmp_path / "out", {"location": str(tmp_path / "a.pdf"), "licence": "mit"})
    assert corpus.manifest.private
    assert corpus.manifest.to_published().shards == []


def test_a_chat_across_batches_makes_the_earlier_rows_private(tmp_path, monkeypatch):
    lines = [*KABYLE[:2], *format_chat(CHAT_FORMS[10], KABYLE[2:])]
    monkeypatch.setattr(formats, "BATCH_BYTES", 1)
    monkeypatch.setattr(
        "tiwizi.dataset_builders.readers.plain.read_text_blocks",
        lambda *_: ((number, line + "\n") for number, line in enumerate(lines, 1)),
    )
    path = write_lines(tmp_path / "a.txt", lines)
    corpus = build_corpus(tmp_path / "out", {"location": path, "licence": "mit", "format": "text"})
    assert corpus.manifest.to_published().shards == []


def test_a_source_can_be_declared_public(tmp_path):
    lines = format_chat(CHAT_FORMS[10], KABYLE)
    keys = {"location": write_lines(tmp_path / "a.txt", lines), "licence": "mit", "private": False}
    as_chat, as_text = (
        build_corpus(tmp_path / "chat", keys),
        build_corpus(tmp_path / "text", keys | {"format": "text"}),
    )
    assert (as_chat.get_texts("conversations"), as_chat.manifest.withheld_rows) == (sorted(KABYLE), 0)
    assert (as_text.get_texts(), as_text.manifest.withheld_rows) == (lines, 0)


def test_redactions_are_counted_in_the_manifest_and_the_card(tmp_path):
    record = {"text": "Aru i a@example.org neɣ siwel i 0661 22 33 44.", "url": "https://a:b@example.org/x"}
    corpus = build_corpus(tmp_path / "out", write_source(tmp_path / "a", [record]))
    assert corpus.read_rows().select("text", "url").rows() == [
        ("Aru i [email] neɣ siwel i [phone].", "https://example.org/x")
    ]
    assert corpus.manifest.details["redacted"] == {
        "email_addresses": 1,
        "phone_numbers": 1,
        "url_credentials": 1,
    }
    assert "| `phone_numbers` | 1 |" in corpus.card


def test_rows_keep_a_stricter_license_in_their_config_their_input_and_their_visibility(tmp_path):
    cells = [None, "cc0-1.0", "CC BY-NC 4.0", "All rights reserved", "cc-by-sa-4.0"]
    records = [{"text": text, "license": cell} for text, cell in zip(KABYLE, cells, strict=True)]
    corpus = build_corpus(tmp_path / "out", write_source(tmp_path / "a", records), respell=False)
    assert corpus.get_texts("noncommercial") == [KABYLE[2]]
    assert dict(corpus.read_rows().select("text", "licence").rows()) == {
        **dict.fromkeys(KABYLE[:2], "cc-by-4.0"),
        KABYLE[3]: "all-rights-reserved",
        KABYLE[4]: "cc-by-sa-4.0",
    }
    assert [(item.name, item.rows) for item in corpus.manifest.to_published().inputs] == [
        ("a", 2),
        ("a (cc-by-nc-4.0)", 1),
        ("a (cc-by-sa-4.0)", 1),
    ]
    assert KABYLE[3] not in read_published_text(corpus)
    assert open_dataset(corpus.directory, publishable_only=True).inputs[0].licence == "cc-by-sa-4.0"


def test_the_publishable_duplicate_within_a_source_is_retained(tmp_path):
    records = [{"text": KABYLE[0], "license": cell} for cell in ("Proprietary", "cc-by-4.0")]
    assert build_corpus(tmp_path / "out", write_source(tmp_path / "a", records)).read_rows()[
        "licence"
    ].to_list() == ["cc-by-4.0"]


def test_a_table_of_messages_is_private(tmp_path):
    records = [{"sender_name": "Sekretu", "timestamp_ms": 0, "content": text} for text in KABYLE]
    corpus = build_corpus(
        tmp_path / "out", write_source(tmp_path / "sekret", records), write_source(tmp_path / "a", ["Azul."])
    )
    assert corpus.get_texts("conversations") == sorted(KABYLE)
    assert "sekret" not in read_published_text(corpus).lower()

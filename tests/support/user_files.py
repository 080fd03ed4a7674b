"""The input files of the manual's examples, and a stub LLM. All the text is model-written."""

import json
from importlib.resources import files

import polars as pl

from tests.support.instructions import build_scores, generate_persian, write_example
from tests.support.legacy_pdf import COMMON_KEY, Face, encipher_text, typeset_book
from tests.support.scans import degrade_page, draw_page, write_scanned_pdf
from tests.support.sources import build_tarball, write_source_files
from tests.support.tiny_model import generate_sentences

SAMPLE = (files("tiwizi.chain") / "recipes/demo-sample.txt").read_text(encoding="utf-8").splitlines()
ENGLISH = [f"The village has {number} houses and a well." for number in range(2, 42)]
FRENCH = [f"Le village a {number} maisons et un puits." for number in range(2, 42)]


def join_lines(texts):
    return "".join(f"{text}\n" for text in texts)


def format_json_lines(records):
    return join_lines(json.dumps(record, ensure_ascii=False) for record in records)


def format_tsv(*rows):
    return join_lines("\t".join(map(str, row)) for row in rows)


def write_user_files(directory):
    """Write the files that the manual assumes into `directory`, and return it."""
    generated = generate_sentences(480)
    tales, chat, tests, pairs = generated[:200], generated[200:400], generated[400:440], generated[440:]
    paragraphs = [" ".join(SAMPLE[start : start + 6]) for start in range(0, len(SAMPLE), 6)]
    alpaca = [
        {"instruction": generate_persian(number), "input": "", "output": generate_persian(-number, 25)}
        for number in range(1, 61)
    ]
    turns = [
        {"role": "user", "content": generate_persian("asked")},
        {"role": "assistant", "content": generate_persian("told")},
    ]
    whatsapp = join_lines(
        f"12/03/2024, {9 + number // 60}:{number % 60:02} - {'AB'[number % 2]}: {text}"
        for number, text in enumerate(chat)
    )
    topics = [(number, ("health", "travel")[number % 2], text) for number, text in enumerate(tests[:4])]
    contents = {
        "book.txt": join_lines(paragraphs),
        "books/novel.txt": join_lines(paragraphs),
        "books/tales.txt": join_lines(tales),
        "copied-from-a-book.txt": encipher_text(join_lines(paragraphs[:6]), COMMON_KEY),
        **{f"{name}/tales.txt": join_lines([*tales, *paragraphs]) for name in ("tales", "texts", "my-texts")},
        "tarifit.txt": join_lines(SAMPLE).replace("l", "r"),
        "test.txt": join_lines(tests),
        "kab.dic": join_lines([2, "axxam", "taddart"]),
        "kab.aff": "SET UTF-8\n",
        "tatoeba.tsv": format_tsv(*((number, "kab", text) for number, text in enumerate(pairs, 1))),
        "english.tsv": format_tsv(("kab", "eng"), *zip(pairs, ENGLISH, strict=True)),
        "french.tsv": format_tsv(("kab", "fra"), *zip(SAMPLE, FRENCH, strict=False)),
        "cv-corpus-kab.tar.gz": build_tarball(
            {"kab/validated.tsv": format_tsv(("path", "sentence"), *enumerate(pairs))}
        ),
        "WhatsApp Chat.txt": whatsapp,
        "kab_Latn.devtest": join_lines(tests),
        "eng_Latn.devtest": join_lines(ENGLISH),
        "sib200/test.tsv": format_tsv(("index_id", "category", "text"), *topics),
        "alpaca.json": json.dumps(alpaca[:20], ensure_ascii=False),
        "chats.jsonl": format_json_lines([{"messages": turns}]),
        "preferences.jsonl": format_json_lines(
            {"prompt": english, "chosen": text, "rejected": english}
            for english, text in zip(ENGLISH, pairs, strict=True)
        ),
        "instructions.jsonl": format_json_lines(alpaca),
    }
    write_source_files(directory, contents)
    pl.DataFrame({"kab": pairs, "eng": ENGLISH}).write_excel(directory / "pairs.xlsx")
    typeset_book(directory / "book.pdf", paragraphs[:6], Face(COMMON_KEY))
    (directory / "books/old.pdf").write_bytes((directory / "book.pdf").read_bytes())
    page = degrade_page(draw_page(SAMPLE[:4]))
    write_scanned_pdf(directory / "scan.pdf", [page])
    (directory / "pages").mkdir()
    page.save(directory / "pages/1.png")
    return directory


def answer_any_schema(body, writer=write_example):
    """For `LlmServer`: return an answer that matches the JSON schema in the request `body`."""
    schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
    if schema is None:
        return "سلام"
    prompt = body["messages"][-1]["content"]
    names = [generate_persian(f"{prompt}{number}", 4) for number in range(3)]
    values = build_scores(5) | {"names": names, "duplicate": False, "better": "tie"}
    fields = schema["properties"]
    return writer(body) if "instruction" in fields else {key: values.get(key, "") for key in fields}

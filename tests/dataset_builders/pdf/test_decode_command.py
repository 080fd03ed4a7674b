"""`tiwizi decode`, its report and its key files."""

import pytest
import yaml

from tests.support.legacy_pdf import COMMON_KEY, STORY, Face, Pdf, encipher_text, write_page


@pytest.fixture
def book(tmp_path):
    return write_page(STORY, Face(COMMON_KEY, name="ABCDEF+#3Cscript#3EAmazigh")).save(tmp_path / "book.pdf")


def test_decode_prints_one_paragraph_per_line(cli, book):
    result = cli("decode", book)
    assert (result.code, result.out.splitlines()) == (0, STORY)
    assert "unknown words" in result.err


def test_the_report_is_self_contained_and_shows_each_glyph(cli, book, tmp_path):
    cli("decode", book, "--report", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    (key,) = yaml.safe_load((tmp_path / "report.yaml").read_text(encoding="utf-8"))["fonts"].values()
    assert key == {keystroke: letter for letter, keystroke in COMMON_KEY.items() if letter in "".join(STORY)}
    assert page.count('src="data:image/png;base64,') == page.count("src=") == len(key)
    assert "aṭas" in page
    assert "&lt;script&gt;Amazigh" in page
    assert "<script" not in page


def test_a_corrected_key_is_applied_and_never_overwritten(cli, book, tmp_path):
    report, key = tmp_path / "report.html", tmp_path / "report.yaml"
    original = cli("decode", book, "--report", report).out
    assert cli("decode", book, "--keys", key).out == original
    corrected = key.read_text(encoding="utf-8").replace("$: ɣ", "$: gh")
    key.write_text(corrected, encoding="utf-8")
    assert cli("decode", book, "--keys", key, "--report", report).out == original.replace("ɣ", "gh")
    assert key.read_text(encoding="utf-8") == corrected


def test_a_key_solves_what_the_solver_could_not(cli, tmp_path):
    book = write_page(["Yeffeɣ. Yufa taЖrzuft."], Face({"Ж": "\ue123"})).save(tmp_path / "book.pdf")
    key = tmp_path / "key.yaml"
    assert cli("decode", book, "--solved-only", "--save-keys", key).out == "Yeffeɣ.\n"
    key.write_text(key.read_text(encoding="utf-8").replace(": null", ": ẓ"), encoding="utf-8")
    assert cli("decode", book, "--keys", key).out == "Yeffeɣ. Yufa taẓrzuft.\n"


@pytest.mark.parametrize(
    ("content", "exit_code", "cause"),
    [
        ("sha256: abc\nfonts: {}", 1, "another book"),
        ("format: 2\nfonts: {}", 1, "format"),
        ("font: {}", 2, "fonts"),
        ("fonts: [", 2, "line"),
        ("fonts: {Amazig: {$: x}}", 1, "font names"),
    ],
)
def test_an_invalid_key_file_gives_a_one_line_error(cli, book, tmp_path, content, exit_code, cause):
    (tmp_path / "key.yaml").write_text(content)
    result = cli("decode", book, "--keys", tmp_path / "key.yaml")
    assert (result.code, result.out, len(result.err.splitlines())) == (exit_code, "", 1)
    assert cause in result.err


def test_a_word_list_resolves_a_rare_glyph(cli, tmp_path):
    text, words = tmp_path / "book.txt", tmp_path / "words.txt"
    key = {letter: keystroke for letter, keystroke in COMMON_KEY.items() if letter != "Ẓ"} | {"Ẓ": "Ù"}
    text.write_text(encipher_text("\n".join([*STORY, "Yusa-d Ẓuqbilaw."]), key), encoding="utf-8")
    words.write_text("Ẓuqbilaw\n", encoding="utf-8")
    assert "Ẓuqbilaw" not in cli("decode", text).out
    assert "Ẓuqbilaw" in cli("decode", text, "--words", words).out


def test_files_with_nothing_to_print_fail_with_the_cause(cli, tmp_path):
    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    Pdf().new_page().save(tmp_path / "blank.pdf")
    for name, cause in (("broken.pdf", "damaged"), ("blank.pdf", "no text"), ("missing.pdf", "No such file")):
        result = cli("decode", tmp_path / name)
        assert (result.code, result.out, len(result.err.splitlines())) == (1, "", 1)
        assert cause in result.err


def test_the_report_cannot_replace_the_book(cli, book):
    before = book.read_bytes()
    assert cli("decode", book, "--report", book).code == 1
    assert book.read_bytes() == before


@pytest.mark.parametrize("option", ["--report", "--save-keys"])
def test_no_output_replaces_the_corrected_key(cli, book, tmp_path, option):
    key = tmp_path / "key.yaml"
    cli("decode", book, "--save-keys", key)
    key.write_bytes(corrected := key.read_bytes() + b"# Checked.\n")
    assert cli("decode", book, "--keys", key, option, key).code == 1
    assert key.read_bytes() == corrected


def test_all_general_keys_in_a_directory_apply_in_any_normalization_form(cli, tmp_path):
    book = write_page(STORY[:1], Face(COMMON_KEY)).save(tmp_path / "book.pdf")
    (tmp_path / "a.yaml").write_text("fonts:\n  Another:\n", encoding="utf-8")
    (tmp_path / "b.yaml").write_text("fonts: {Anonymous: {i\u0302: th}}", encoding="utf-8")
    assert cli("decode", book, "--keys", tmp_path).out == STORY[0].replace("ṭ", "th") + "\n"


def test_a_pdf_is_detected_by_its_signature(cli, book, tmp_path):
    (tmp_path / "download").write_bytes(b"Content-Type: application/pdf\r\n\r\n" + book.read_bytes())
    assert cli("decode", tmp_path / "download").out.splitlines() == STORY

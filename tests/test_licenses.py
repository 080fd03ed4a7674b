import pytest

from tiwizi.licenses import resolve_row_license, restate_license


@pytest.mark.parametrize(
    ("declared", "cell", "expected"),
    [
        ("cc-by-4.0", None, "cc-by-4.0"),
        ("cc-by-4.0", " Unknown", "cc-by-4.0"),
        ("cc-by-4.0", "CC0", "cc-by-4.0"),
        ("cc-by-4.0", "All rights reserved", "all-rights-reserved"),
        ("cc-by-4.0", "Proprietary", "other"),
        ("cc-by-4.0", "CC BY 4.0, except the poems", "other"),
        ("cc-by-4.0", "https://creativecommons.org/licenses/by-nc/4.0/", "cc-by-nc-4.0"),
        ("cc-by-4.0", "CC BY-NC-ND", "cc-by-nc-nd-4.0"),
        ("cc0-1.0", "CC-BY 2.0 (France) Attribution: tatoeba.org #1 (A) & #2 (B)", "cc-by-2.0-fr"),
        ("cc-by-4.0", "CC BY 2.0 FR", "cc-by-2.0-fr"),
        ("cc-by-sa-4.0", "cc-by-nc-4.0", "cc-by-nc-sa-4.0"),
        ("cc-by-nc-sa-4.0", "cc-by-nc-4.0", "cc-by-nc-sa-4.0"),
        ("unknown", "mit", "unknown"),
        (None, "MIT License", "mit"),
        (None, "", "unknown"),
    ],
)
def test_the_stricter_license_applies(declared, cell, expected):
    assert resolve_row_license(declared, cell) == expected


def test_a_declared_license_cannot_replace_all_rights_reserved():
    assert restate_license("mit", ["all-rights-reserved"]) == "all-rights-reserved"

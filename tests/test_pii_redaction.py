import random
import time

import polars as pl
import pytest

from tiwizi.pii_redaction import redact_contact_details, redact_urls

PERSIAN_DIGITS = str.maketrans("0123456789", "۰۱۲۳۴۵۶۷۸۹")
ARABIC_DIGITS = str.maketrans("0123456789", "٠١٢٣٤٥٦٧٨٩")
PHONE_NUMBERS = [
    *("0661 22 33 44", "0661223344", "026 21 12 34", "026.21.12.34", "06.12.34.56.78", "01-23-45-67-89"),
    *("+213 555 12 34 56", "+213 (0) 555-12-34-56", "00213555123456", "(+33) 6 12 34 56 78", "213555123456"),
    *("0912 345 6789", "021-88776655", "(021) 88776655", "88776655-021", "+98 912 345 6789", "912 345 6789"),
    *("(514) 555-0100", "+1 514 555 0100", "+44 20 7946 0000", "+213 555 123 456", "0661 223 344"),
    *("06\u00a012\u00a034\u00a056\u00a078", "+33.612345678", "05.12.20.24.11", "0661/22/33/44"),
]


def redact(text):
    return redact_contact_details(pl.Series([text])).texts.item()


@pytest.mark.parametrize("digits", [{}, PERSIAN_DIGITS, ARABIC_DIGITS], ids=["ascii", "persian", "arabic"])
def test_phone_numbers_are_redacted(digits):
    for number in PHONE_NUMBERS:
        assert redact(f"Siwel ɣer {number.translate(digits)} 3lik.") == "Siwel ɣer [phone] 3lik."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Tél. : 22 123 456.", "Tél. : [phone]."),
        ("تلفن: ۸۸۷۷۶۶۵۵ است", "تلفن: [phone] است"),
        ("0661223344/0555123456", "[phone]/[phone]"),
        ("Tel: 0661 22 33 44 / 0555 12 34 56", "Tel: [phone] / [phone]"),
        ("12/03/2024 0661 22 33 44", "12/03/2024 [phone]"),
        ("(0661 22 33 44)", "([phone])"),
        ("Aru i a.b+c@mail.example.org.", "Aru i [email]."),
        ("A_B@EXAMPLE.ORG, lɛarbi [at] example [dot] org", "[email], [email]"),
        ("dihya @ example.com", "[email]"),
        ("بهsara@example.ir بنویس", "به[email] بنویس"),
        ("Wali https://a:b@example.org/x?token=1.\n  Ih", "Wali https://example.org/x.\n  Ih"),
    ],
)
def test_surrounding_text_is_preserved(text, expected):
    assert redact(text) == expected
    assert redact(expected) == expected


@pytest.mark.parametrize("digits", [{}, PERSIAN_DIGITS], ids=["ascii", "persian"])
def test_dates_prices_and_isbns_are_preserved(digits):
    texts = [
        *("01/02/2024", "01.02.2024 10:30", "01.02.24 18:00", "1402/05/12", "1954-1962", "2024-03-12 14:00"),
        *("01-02-2024 - 05-02-2024", "08.30-12.30 14.00", "1 050 000 000 DA", "12,500,000", "2500000 تومان"),
        *("+1 000 000 000", "0.123456789", "+3.14159265", "ISBN 0306406152", "0-306-40615-2", "44 000 000"),
        *("978-9947-0-1234-5", "ISBN : 978-0-306-40615-7", "9780306406157", "1 2 3 4 5 6 7 8 9 10"),
        *(
            "portable 25 000 000 DA",
            "192.168.100.200",
            "@app.route",
            "git@example.org:a/b",
            "0 1 2 3 4 5 6 7 8 9",
        ),
    ]
    for text in texts:
        assert redact(f"Azul {text.translate(digits)} ih") == f"Azul {text.translate(digits)} ih"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://user:pw@files.example.org/a?token=S1", "https://files.example.org/a"),
        ("ftp://user:p@s/s#1@example.org/a", "ftp://example.org/a"),
        ("https://example.org/a?id=5&X-Amz-Date=1&X-Amz-Signature=f", "https://example.org/a?id=5"),
        ("https://example.org/a?sv=1&se=2&sig=abc", "https://example.org/a"),
        ("https://example.org/a?z=9f8e7d6c5b4a39281706f5e4", "https://example.org/a"),
        ("https://example.org/a;jsessionid=1#access_token=2", "https://example.org/a"),
        ("https://example.org/w/index.php?title=Tizi_Wezzu&oldid=102#Amezruy", None),
        ("https://example.org:8080/@page/0661223344?author=1", None),
    ],
)
def test_urls_lose_only_credentials(url, expected):
    result = redact_urls(pl.Series([url, None]))
    assert result.texts.to_list() == [expected or url, None]
    assert result.counts == ({"url_credentials": 1} if expected else {})


def test_counts_equal_the_planted_details():
    generator = random.Random(0)
    pieces = [*PHONE_NUMBERS, *["a@example.org"] * 9, *["12/03/2024", "2 500 000 DA"] * 9]
    rows = [generator.choices(pieces, k=generator.randint(0, 5)) for _ in range(300)]
    result = redact_contact_details(
        pl.Series([generator.choice([" d ", ", ", "\n"]).join(row) for row in rows])
    )
    assert result.row_counts["phone_numbers"].to_list() == [
        sum(piece in PHONE_NUMBERS for piece in row) for row in rows
    ]
    assert result.counts["email_addresses"] == sum(row.count("a@example.org") for row in rows)
    assert not redact_contact_details(result.texts).counts


@pytest.mark.parametrize("unit", ["1 ", "0", "a.", "a@", "111 ", "111,", "۱۱۱ ", "http://a:", "=a"])
def test_long_repetitive_text_takes_linear_time(unit):
    start = time.process_time()
    redact("@ http://a/?" + unit * 50_000)
    assert time.process_time() - start < 2


def test_a_long_text_is_redacted_as_its_sentences_are():
    generator = random.Random(0)
    details = [
        *PHONE_NUMBERS,
        "ali [at] example [dot] org",
        f"https://a.org/{'x' * 300}?token=1",
        "ISBN 0661223344",
    ]
    sentences = [
        f"{'Azul fell-awen ' * generator.randint(0, 15)}d {generator.choice(details)} dayen."
        for _ in range(200)
    ]
    assert redact(" ".join(sentences)) == " ".join(map(redact, sentences))

import json
import zipfile

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.sources import fetch_location, read_source_rows, read_source_texts, write_source_files
from tiwizi.dataset_builders.readers.chat_detection import detect_chats
from tiwizi.dataset_builders.readers.chats import is_message_table, read_pasted_chat
from tiwizi.pii_redaction import redact_messages


def redact(text):
    return pl.select(redact_messages(pl.lit(text))).item()


@pytest.mark.parametrize(
    "stamp",
    [
        "12/03/2021, 10:01 - ",
        "3/12/21, 9:01\u202fPM - ",
        "12/03/2021 à 10:01 - ",
        "12.03.21, 10:01 - ",
        "2021-03-12, 10:01 a.m. - ",
        "2021-03-12 10 h 01 - ",
        "[12/03/2021 10:01:07] ",
        "\u200e[3/12/21, 9:01:07 AM] ",
        "[10:01, 12/03/2021] ",
        "\u200f١٢\u200f/٣\u200f/٢٠٢١، ٩:٠١ م - ",
    ],
)
def test_whatsapp_in_any_locale_leaves_only_what_people_wrote(tmp_path, stamp):
    lines = [
        'Sender1 changed the subject to "Plan: ass n lǧemɛa"',
        "Sender1: azul: amek\n\nthellidh",
        "+213 555 12 34 56: <Médias omis>",
        "Sender 2: IMG-20210312-WA0001.jpg (file attached)",
        "Sender 2: This message was deleted",
        "Sender 2: https://example.org/x",
        "Sender 2: labas <This message was edited>",
        "Sender1: labas",
    ]
    path = write_source_files(
        tmp_path, {"Chat with Sender1.txt": "".join(f"{stamp}{line}\n" for line in lines)}
    )
    rows = read_source_rows(path)
    assert read_source_texts(path) == ["azul: amek thellidh", "labas", "labas"]
    assert rows["problem"].drop_nulls().to_list() == ["notice"] * 4 + ["only a link or a number"]
    assert "Sender" not in rows.drop("file").write_csv()
    assert fetch_location(path).input.private


def test_an_iphones_zip_with_notices_under_a_senders_name(tmp_path):
    chat = "[12/03/2021, 10:01:07] Group: \u200eMessages are encrypted.\n[12/03/2021, 10:01:09] A: azul\n"
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as package:
        package.writestr("_chat.txt", chat)
        package.writestr("photo.jpg", b"\xff\xd8")
    assert read_source_texts(tmp_path / "export.zip") == ["azul"]


def test_one_export_makes_its_directory_private(tmp_path):
    files = {"book.txt": "Azul.\n", "x.txt": "A title\n" + "12/03/2021, 10:01 - A: azul\n" * 2}
    assert not fetch_location(write_source_files(tmp_path, files), licence="cc0-1.0").input.publishable
    assert read_source_texts(tmp_path) == ["Azul.", "azul", "azul"]


@pytest.mark.parametrize(
    "body",
    [
        "IMG-20210312-WA0001.jpg (file attached)\nazul",
        "CV Sender1.pdf (fichier joint)\nCV Sender1.pdf\nazul",
        "<Media omitted>\nazul",
        "\u200e<attached: 00000012-PHOTO-2021-03-12.jpg>\nazul",
        "azul \u200e<pièce jointe : 00000012-PHOTO-2021-03-12.jpg>",
        "azul \u200eimage omitted",
        "azul \u200eimage absente",
        "CV Sender1.pdf • \u200e2 pages \u200e<attached: 00000013-CV Sender1.pdf>\nazul",
    ],
)
def test_captions_lose_their_attachment_markers(tmp_path, body):
    assert (
        read_source_texts(write_source_files(tmp_path, {"a.txt": f"[12/03/2021, 10:01:07] A: {body}\n" * 2}))
        == ["azul"] * 2
    )


def test_a_whole_telegram_account_is_read_chat_by_chat(tmp_path):
    def make_chat(text):
        return {"name": "A", "messages": [{"type": "message", "from_id": "user1", "text": text}]}

    account = {
        "personal_information": {"bio": "x" * 5000},
        "chats": {"list": [make_chat("azul"), make_chat(["ih ", {"type": "bold", "text": "kan"}])]},
        "left_chats": {"list": [make_chat("ala")]},
    }
    path = write_source_files(tmp_path, {"result.json": json.dumps(account)})
    assert read_source_texts(path) == ["azul", "ih kan", "ala"]
    assert fetch_location(path).input.private


@pytest.mark.parametrize("header", [{"guild": {"name": "G"}}, {}])
def test_discord_exports_are_private(tmp_path, header):
    messages = [
        {"type": "Default", "author": {"name": "A"}, "content": "azul <@123456>"},
        {"type": "RecipientAdd", "author": {"name": "A"}, "content": "Added B."},
    ]
    path = write_source_files(tmp_path, {"a.json": json.dumps(header | {"messages": messages})})
    assert read_source_texts(path) == ["azul"]
    assert fetch_location(path).input.private


def test_messenger_mojibake_is_fixed_and_messages_are_sorted(tmp_path):
    newest_first = [
        {"content": "ɣef 😂".encode().decode("latin-1")},
        {"content": "Sender1 sent an attachment."},
        {"content": "You called Sender1.", "call_duration": 5},
        {"photos": [{"uri": "x.jpg"}]},
        {"content": "azul"},
    ]
    messages = [
        {"sender_name": "Sender1", "timestamp_ms": 9 - n} | message for n, message in enumerate(newest_first)
    ]
    path = write_source_files(
        tmp_path, {"message_1.json": json.dumps({"participants": [], "messages": messages})}
    )
    assert read_source_texts(path) == ["azul", "ɣef 😂"]
    assert read_source_rows(path).height == 5
    assert fetch_location(path).input.private


@pytest.mark.parametrize(
    "messages",
    [
        [{"senderName": "A", "text": "azul ɣef", "type": "text"}, {"text": "x", "type": "placeholder"}],
        [
            {
                "from_id": "1",
                "type": "message",
                "text": ["azul ", {"type": "mention_name", "text": "B"}, " ɣef"],
            },
            {"type": "service", "text": ""},
        ],
    ],
)
def test_encrypted_messenger_and_telegram_exports(tmp_path, messages):
    assert read_source_texts(
        write_source_files(tmp_path, {"a.json": json.dumps({"messages": messages})})
    ) == ["azul ɣef"]


def test_line_per_message_files_are_private_and_split_into_blocks(tmp_path):
    path = write_source_files(tmp_path, {"a.txt": "ih\n" * 199 + "www.example.org\n" + "ala\n" * 3})
    rows = read_source_rows(path, format="chat").filter(pl.col("problem").is_null())
    assert rows["document"].rle().struct["len"].to_list() == [200, 2]
    assert rows["chat"].all()
    assert fetch_location(path, format="chat").input.private
    assert not fetch_location(path, format="chat", private=False).input.private


@pytest.mark.parametrize(
    "secret",
    [
        *("https://example.org/a?b=1", "WWW.example.org", "example.com", "fb.me/abc", "a.b+c@example.org"),
        *(
            "@handle_1",
            "@\u2068Some One\u2069",
            "0555123456",
            "05 55 12 34 56",
            "06.12.34.56.78",
            "22 123 456",
        ),
        *("+213 (0) 555-12-34-56", "\u202a+33 6 12 34 56 78\u202c", "٠٥٥٥١٢٣٤٥٦", "(514) 555-0100"),
    ],
)
def test_personal_identifiers_are_redacted(secret):
    assert redact(f"atan {secret} 3lik") == "atan 3lik"


@pytest.mark.parametrize(
    "text", ["as3igh 2500 da f 10:30", "1954-1962 ih", "ass n 12/03/2021", "ih.ala...ur"]
)
def test_prices_dates_and_digits_for_letters_stay(text):
    assert redact(text) == text


@settings(max_examples=50)
@given(
    st.lists(st.sampled_from(["", " ", ".", "-"]), min_size=9, max_size=9), st.sampled_from(["", "tel", ": "])
)
def test_phone_numbers_are_redacted_with_any_separators(gaps, before):
    number = "".join(digit + gap for digit, gap in zip("0661245789", [*gaps, ""], strict=True))
    assert not any(character.isdigit() for character in redact(f"azul {before}{number} ih"))


def test_real_comments_are_kept(data):
    assert len(read_source_texts(data / "kab/chat", format="chat")) == 3148


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"sender_name": "A", "timestamp_ms": 0, "content": "azul"}, True),
        ({"date": "2024-03-12", "address": "Mobilis", "body": "azul"}, True),
        ({"author": {"name": "A"}, "timestamp": "2024-03-12T14:00:00+01:00", "content": "azul"}, True),
        ({"id": 1, "timestamp": "2024-03-12 14:00", "contents": "azul", "attachments": ""}, True),
        ({"user": "U1", "ts": "1710252000.000200", "text": "azul"}, True),
        ({"1": "12/03/2024", "2": "14:00:00", "3": "Dihya", "4": "azul fell-ak."}, True),
        ({"1": "12/03/2024 14:00", "2": "+213555000000", "3": "azul"}, True),
        ({"kim": "Dihya Ait Ali", "zaman": "12/03/2024 2:00 PM", "metin": "azul"}, True),
        ({"author": "Dihya Ait Ali", "date": "2024-03-12", "text": "Azul."}, False),
        ({"author": "A", "date": "2024-03-12 14:00", "title": "Azul", "text": "Azul."}, False),
        ({"text": "Azul.", "timestamp": "2024-03-12T14:00:00Z", "source": "Common Crawl"}, False),
        ({"speaker": "A", "start": 1.5, "text": "Azul."}, False),
        ({"from": "eng", "to": "kab", "text": "Azul."}, False),
    ],
)
def test_message_tables_are_detected_by_sender_and_time(record, expected):
    assert is_message_table(pl.DataFrame([record] * 3)) == expected


@pytest.mark.parametrize(
    ("name", "lines", "senders"),
    [
        ("a.txt", ["Dihya: Azul 😀", "Yidir: Amek?", "Dihya: Labas", "Yidir: 👍", "Dihya: Ar tufat 😘"], 2),
        ("a.txt", ["+213 555 00 00 00: Azul", "Me: Amek?", "+213 555 00 00 00: Labas", "Me: Yelha"], 2),
        ("a.txt", ["<dihya> Azul", "<yidir> Amek?", "<dihya> Labas", "<yidir> Yelha"], 2),
        ("a.txt", ["<Media omitted>", "Azul", "This message was deleted", "Amek?", "<Médias omis>"], 0),
        ("a.txt", ["You sent", "Azul", "Dihya replied to you", "Amek?", "You sent"], 0),
        ("texts/WhatsApp Chat with Dihya.txt", ["Azul", "Amek?"], 0),
    ],
)
def test_a_chat_without_timestamps_is_detected_by_its_other_signs(name, lines, senders):
    rows = pl.DataFrame({"text": lines, "file": name, "line": 1, "problem": None})
    [chat] = detect_chats(rows)
    assert (chat.first_row, chat.last_row, chat.is_self_contained) == (0, len(lines) - 1, False)
    assert len(chat.senders) == senders
    messages = read_pasted_chat(rows.cast({"problem": str}), chat.senders)["text"]
    assert not any(sender in message for sender in chat.senders for message in messages)


def test_a_play_is_not_a_chat():
    lines = ["Dihya: Azul!", "Yidir: Amek?", "<i> Yeffeɣ </i>", "Dihya: Labas.", "Yidir: Yelha."] * 3
    assert detect_chats(pl.DataFrame({"text": lines, "file": "chat-et-souris.txt"})) == []


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("sender text", True),
        ("is_from_me text", True),
        ("user message", True),
        ("author text", False),
        ("conversation_id messages", False),
        ("user assistant", False),
    ],
)
def test_a_table_without_times_has_messages_if_its_columns_say_so(columns, expected):
    assert is_message_table(pl.DataFrame(dict.fromkeys(columns.split(), ("Azul", "Amek")))) == expected

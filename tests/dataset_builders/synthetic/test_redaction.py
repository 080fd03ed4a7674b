import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tiwizi.pii_redaction import redact_texts

# All invented.
SECRETS = {
    "dihya.k77@gmail.com": "email_addresses",
    "+213 555 12 34 56": "phone_numbers",
    "09121234567": "phone_numbers",
    "https://me:hunter2@files.example.org/a": "url_credentials",
    "https://example.com/a?token=hunter2": "url_credentials",
}
HARMLESS = [
    "Write to user@example.com, a.b@mail.example.org or root@db.test.",
    "Call (212) 555-0123.",
    "`y = x@w.reshape(3) + a@b.weight + q@k.mT()`",
    '```python\ndigits = "0123456789"\nbits = "0100110101"\nn = x+21355512345 - 00123456789\n```',
    "```\n0 10 20 30 40\n255 255 1024\n```",
    '```js\n@app.route("/")\nfetch(`https://api.site.org/v1?key=${key}&q=1`)\n```',
    "`postgresql://user:password@localhost:5432/db` or https://site.org/?api_key=YOUR_API_KEY",
    "On 12/03/2024 it cost 1 500 000 DA; ISBN 978-2-07-036822-8. \U000f0000",
]


@pytest.mark.parametrize("text", HARMLESS)
def test_code_and_reserved_addresses_are_unchanged(text):
    assert redact_texts([text]) == [(text, {})]


@settings(max_examples=80)
@given(
    st.sampled_from(list(SECRETS)),
    st.sampled_from(["{}", "`{}`", '```python\nsend(to="{}")\n```', "```yaml\ncontact: {}\n```"]),
    st.lists(st.sampled_from(HARMLESS), max_size=3),
    st.integers(),
)
def test_a_secret_is_removed_wherever_it_is_and_the_rest_is_unchanged(secret, template, others, seed):
    parts = [template.format(secret), *others]
    random.Random(seed).shuffle(parts)
    [(redacted, counts)] = redact_texts(["\n\n".join(parts)])
    assert counts == {SECRETS[secret]: 1}
    assert [
        trace for trace in ("dihya", "k77", "12 34", "1234567 ", "hunter2", secret) if trace in redacted
    ] == []
    assert [text for text in others if text not in redacted] == []
    assert redact_texts([redacted]) == [(redacted, {})]

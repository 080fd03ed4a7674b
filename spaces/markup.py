"""Rendering messages as safe HTML, with an explicit direction for each block.

A browser takes a block's direction from its first letter, which is wrong for a Persian line that starts with
`Python`. This module counts words instead.
"""

import unicodedata
from html import escape
from typing import TYPE_CHECKING

import regex
from markdown_it import MarkdownIt
from markdown_it.token import Token

if TYPE_CHECKING or __package__:
    from tiwizi.spaces.labels import Labels
    from tiwizi.spaces.metadata import ModelMetadata
else:  # Tiwizi is not installed in a Space: `tiwizi space` copies these modules to its root.
    from labels import Labels
    from metadata import ModelMetadata

# An image would make the reader's browser request any URL that a prompt injection chose.
_MARKDOWN = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable("table").disable("image")
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}\u200c]*")
_CODE = regex.compile(r"(```(?s:.*?)(?:```+|\Z)|``[^\n]+?``|`[^`\n]+`)")
"""A fenced block, which may be unclosed, or inline code."""
_MIN_RTL_WORD_FRACTION = 0.25
"""Persian borrows many Latin terms; the reverse is rare."""
_MIN_SENTENCE_WORDS = 3


def _detect_direction(text: str, default: str) -> str:
    words = _WORD.findall(text)
    if not words:
        return default
    rtl_count = sum(unicodedata.bidirectional(word[0]) in ("R", "AL") for word in words)
    return "rtl" if rtl_count >= _MIN_RTL_WORD_FRACTION * len(words) else "ltr"


def _extract_prose(tokens: list[Token]) -> list[str]:
    """Return the text of each paragraph, item and cell in `tokens`, without code."""
    return [
        " ".join(child.content for child in token.children if child.type == "text")
        for token in tokens
        if token.children
    ]


def _group_blocks(tokens: list[Token]) -> list[list[Token]]:
    blocks: list[list[Token]] = []
    for token in tokens:
        if token.level == 0 and token.nesting >= 0:
            blocks.append([])
        blocks[-1].append(token)
    return blocks


def _wrap_in_div(html: str, class_name: str, direction: str) -> str:
    # Gradio dedents a message, which would flatten the code in it.
    html = html.replace("\n", "&#10;").replace("\t", "&#9;")
    return f'<div class="{class_name}" dir="{direction}">{html}</div>'


def render_reply(text: str, page_direction: str) -> str:
    """Render the Markdown `text` without HTML or images. `page_direction` applies if it has no words."""
    tokens = _MARKDOWN.parse(text)
    message_direction = _detect_direction(" ".join(_extract_prose(tokens)), page_direction)
    for block in _group_blocks(tokens):
        lines = _extract_prose(block)
        # A list of bare names, such as Python and Java, takes the direction of the message.
        only_names = all(len(_WORD.findall(line)) < _MIN_SENTENCE_WORDS for line in lines)
        if lines and not (only_names and message_direction == "rtl"):
            block[0].attrSet("dir", _detect_direction(" ".join(lines), message_direction))
    return _wrap_in_div(_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {}), "reply", message_direction)


def render_user_message(text: str, page_direction: str) -> str:
    """Render `text` verbatim, with its code left to right. `page_direction` applies if it has no words."""
    message_direction = _detect_direction(_CODE.sub(" ", text), page_direction)
    # Each line is a list of pieces, with whether each one is code.
    lines: list[list[tuple[str, bool]]] = [[]]
    for index, span in enumerate(_CODE.split(text)):
        for line_index, piece in enumerate(span.split("\n")):
            if line_index:
                lines.append([])
            if piece:
                lines[-1].append((piece, index % 2 == 1))
    html = "".join(_render_typed_line(pieces, message_direction) for pieces in lines)
    return _wrap_in_div(html, "typed", message_direction)


def _render_typed_line(pieces: list[tuple[str, bool]], message_direction: str) -> str:
    prose = [piece for piece, is_code in pieces if not is_code]
    direction = _detect_direction(" ".join(prose), message_direction) if prose else "ltr"
    html = "".join(
        f'<span dir="ltr">{escape(piece)}</span>' if is_code else escape(piece) for piece, is_code in pieces
    )
    return f'<div dir="{direction}">{html or "<br>"}</div>'


def render_notice(text: str) -> str:
    """Render `text` as a status message of the page."""
    return _wrap_in_div(escape(text), "notice", _detect_direction(text, "ltr")) if text else ""


def render_composer(model_metadata: ModelMetadata, labels: Labels) -> str:
    """Render the alert for refusals, the message box and its buttons. `page.js` handles their events."""
    return (
        '<div id="refusal" role="alert" dir="auto"></div>'
        f'<form id="message" dir="{model_metadata.direction}">'
        f'<textarea rows="1" aria-label="{escape(labels.message)}" placeholder="{escape(labels.message)}" '
        f'lang="{escape(model_metadata.tag)}" autocorrect="off" spellcheck="false" enterkeyhint="send">'
        f'</textarea><button type="submit">{escape(labels.send)}</button></form>'
        f'<div id="keys">{render_letter_keys(model_metadata.letters, labels)}</div>'
    )


def render_letter_keys(letters: str, labels: Labels) -> str:
    """Render a button for each of `letters`, and a shift key if they are cased."""
    names = {"\u200c": labels.half_space}
    keys = [
        f'<button type="button" data-letter="{escape(letter)}">{escape(names.get(letter, letter))}</button>'
        for letter in letters
        if letter != " "
    ]
    if letters != letters.upper():
        label = escape(labels.capitals)
        keys.append(f'<button type="button" data-shift aria-label="{label}" aria-pressed="false">⇧</button>')
    return "".join(keys)

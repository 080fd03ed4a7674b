"""Chat templates: rendering and tokenizing messages, and truncating the history to the context length."""

import re
import secrets
from collections.abc import Sequence
from typing import Any

import llama_cpp
from jinja2 import TemplateError
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

LINE_TEMPLATE = (
    "{% for message in messages %}{% if message['role'] != 'system' %}"
    "{{ message['content'] + '\\n' }}{% endif %}{% endfor %}"
)
"""For a model with no chat template: one message per line."""
NO_SPACE_KEY = "tiwizi.no_space_after_control"
"""llama.cpp adds a space after each SentencePiece control token. This model was trained without it."""
TEXT_SPACE_KEY = "tiwizi.space_before_text"
"""Likewise, but every prompt starts with a control token, so the file disables that space for all runtimes.

Only plain text needs it back.
"""

_CONTROL_ATTRIBUTES = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_MARKER = secrets.token_hex(8)
_ESCAPED_CONTROL = re.compile(f"{_MARKER}:([0-9a-f]+):")


class TooLongError(Exception):
    """The last message does not fit the context even without the history."""


def build_messages(system: str, texts: Sequence[str]) -> list[dict[str, str]]:
    """Return chat messages for `texts`, which alternate between user and assistant, after `system`."""
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


class Prompter:
    """Applies the chat template of `llama`."""

    def __init__(self, llama: llama_cpp.Llama) -> None:
        self._llama = llama
        vocabulary: Any = llama_cpp.llama_model_get_vocab(llama.model)

        def get_token_text(token: int) -> str:
            return llama_cpp.llama_vocab_get_text(vocabulary, token).decode() if token >= 0 else ""

        self.control_token_ids = {
            get_token_text(token): token
            for token in range(llama.n_vocab())
            if llama_cpp.llama_vocab_get_attr(vocabulary, token) & _CONTROL_ATTRIBUTES
        }
        longest_first = sorted(self.control_token_ids, key=len, reverse=True)
        self._control_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.bos_text = (
            get_token_text(llama.token_bos()) if llama_cpp.llama_vocab_get_add_bos(vocabulary) else ""
        )
        """The BOS token if llama.cpp prepends it, or else an empty string."""
        self._space_guard = b"\n" if NO_SPACE_KEY in llama.metadata else b""
        self._formatter = Jinja2ChatFormatter(
            llama.metadata.get("tokenizer.chat_template", LINE_TEMPLATE),
            eos_token=get_token_text(llama.token_eos()),
            bos_token=get_token_text(llama.token_bos()),
        )

    def render(self, system: str, texts: Sequence[str]) -> str:
        return self.render_messages(build_messages(system, texts))

    def render_messages(self, messages: Any) -> str:
        # On a CPU, a reply that opens with thinking would use up its tokens before it answers.
        return self._formatter(messages=messages, enable_thinking=False).prompt

    @property
    def supports_system_prompt(self) -> bool:
        try:
            return _MARKER in self.render(_MARKER, ["."])
        except (ValueError, TemplateError):
            return False

    def encode_chat(self, system: str, texts: Sequence[str]) -> list[int]:
        return self.encode_messages(build_messages(system, texts))

    def encode_messages(self, messages: Sequence[dict[str, str]]) -> list[int]:
        """Return the prompt tokens of `messages`, whose content cannot contain control tokens."""
        escaped = [
            message | {"content": self._escape_control_tokens(message["content"])} for message in messages
        ]
        return self.encode(self.render_messages(escaped))

    def encode(self, prompt: str) -> list[int]:
        tokens: list[int] = []
        for part in self._control_pattern.split(self.bos_text + prompt.removeprefix(self.bos_text)):
            if part in self.control_token_ids:
                tokens.append(self.control_token_ids[part])
            elif part:
                text = _ESCAPED_CONTROL.sub(lambda match: bytes.fromhex(match[1]).decode(), part)
                # A leading line break absorbs the added space, and its tokens are then removed.
                prefix = self._space_guard if tokens else b""
                tokens += self._tokenize_text(prefix + text.encode())[len(self._tokenize_text(prefix)) :]
        return tokens

    def encode_text(self, text: str) -> list[int]:
        """Return the tokens of plain `text`, without a template or a BOS token."""
        needs_space = TEXT_SPACE_KEY in self._llama.metadata and text[:1] not in ("", " ")
        return self._tokenize_text((" " * needs_space + text).encode())

    def _tokenize_text(self, text: bytes) -> list[int]:
        return self._llama.tokenize(text, add_bos=False, special=False)

    def _escape_control_tokens(self, text: str) -> str:
        return self._control_pattern.sub(lambda match: f"{_MARKER}:{match[0].encode().hex()}:", text)

    def truncate_history(self, system: str, texts: Sequence[str], max_tokens: int) -> tuple[list[int], int]:
        """Return a prompt of at most `max_tokens`, and the number of exchanges dropped from `texts`."""
        tokens = self.encode_chat(system, texts)
        if len(tokens) <= max_tokens:
            return tokens, 0
        if len(self.encode_chat(system, texts[-1:])) > max_tokens:
            raise TooLongError
        # Dropping a turn invalidates the KV cache, so free enough tokens for several turns at once.
        dropped_count = 0
        while len(tokens) > max_tokens * 2 // 3 and dropped_count < len(texts) // 2:
            dropped_count += 1
            tokens = self.encode_chat(system, texts[2 * dropped_count :])
        return tokens, dropped_count

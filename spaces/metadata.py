"""The model and language settings of the chat page, which a GGUF file stores under one metadata key."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING or __package__:
    from tiwizi.rules import Rewriter
else:  # Tiwizi is not installed in a Space: `tiwizi space` copies this module to its root.
    from rules import Rewriter

METADATA_KEY = "tiwizi.about"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class ModelMetadata:
    """The field names are the keys of the stored JSON."""

    title: str
    kind: Literal["assistant", "base", "scratch"] = "assistant"
    one_line: bool = False
    """A message is a line, so a reply ends at its first line break."""
    chat_spelling: bool = False
    language: str = ""
    tag: str = ""
    direction: Literal["ltr", "rtl"] = "ltr"
    letters: str = ""
    examples: list[str] = field(default_factory=list)
    rewrites: list[list[dict[str, Any]]] = field(default_factory=list)
    """The normalization rule sets that were applied to the training text, in order."""
    system_prompt: str = ""
    """For a conversation that has no system message of its own."""
    labels: dict[str, str] = field(default_factory=dict)
    """The page's texts that the language profile overrides."""

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "ModelMetadata":
        """Parse the GGUF `metadata`, with defaults for a file from another converter."""
        if METADATA_KEY not in metadata:
            title = metadata.get("general.name", "Chat")
            has_template = "tokenizer.chat_template" in metadata
            return cls(title) if has_template else cls(title, kind="base", one_line=True)
        stored = json.loads(metadata[METADATA_KEY])
        if stored["format"] > FORMAT_VERSION:
            raise ValueError("it was written by a newer Tiwizi: upgrade to open it")
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT_VERSION} | asdict(self), ensure_ascii=False)

    def normalize_text(self, text: str) -> str:
        """Return `text` spelled as the training text was."""
        for rewrite in self._rewriters:
            text = rewrite(text)
        return text.strip()

    @cached_property
    def _rewriters(self) -> list[Rewriter]:
        return [Rewriter(rules) for rules in self.rewrites]

    @property
    def introduction(self) -> str:
        audience = f" for {self.language}" if self.language else ""
        description = {
            "assistant": f"A language model{audience}. It can be wrong: check what matters.",
            "base": "A base model, not an assistant: it continues your text with a likely next line.",
            "scratch": (
                f"A small model trained from scratch on {self.language or 'one language'}. It is not an "
                "assistant and knows no facts: it writes a message that could come next."
            ),
        }[self.kind]
        return description + (" It reads and writes chat spelling." if self.chat_spelling else "")

"""The chat template of a GGUF file, and its translation for Ollama's Modelfile.

Ollama uses either one, depending on its version and on whether the template supports tools, so both give the
prompt that the model was trained on.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

import llama_cpp
from jinja2 import TemplateError

from tiwizi.errors import TiwiziError
from tiwizi.spaces.engine import SAMPLING_KEYS, Sampling
from tiwizi.spaces.metadata import ModelMetadata
from tiwizi.spaces.prompts import Prompter, build_messages
from tiwizi.training.export.conversion import Vocabulary

_CONTENT, _SYSTEM = "\ue000", "\ue001"
"""Placeholders for a message and for the system prompt."""


def build_chat_template(vocabulary: Vocabulary, system_prompt: str, *, disable_thinking: bool) -> str:
    """Return the Jinja template of `vocabulary`, with defaults that every runtime then applies.

    Args:
        vocabulary: The tokenizer and its own template.
        system_prompt: Added to a conversation that starts with no system message, unless it is empty.
        disable_thinking: Override `enable_thinking`, which llama-server and Ollama turn on, as `sft` does.
    """
    template = vocabulary.template
    if system_prompt:
        _check_system_prompt(vocabulary, system_prompt)
        message = f'{{"role": "system", "content": {_quote_string(system_prompt)}}}'
        template = (
            '{%- if not messages or messages[0]["role"] not in ["system", "developer"] %}'
            f"{{%- set messages = [{message}] + messages %}}{{%- endif %}}{template}"
        )
    if disable_thinking and "enable_thinking" in vocabulary.template:
        template = "{%- set enable_thinking = false %}" + template
    return template


def _check_system_prompt(vocabulary: Vocabulary, system_prompt: str) -> None:
    tokenizer, rendered = vocabulary.tokenizer, ""
    if tokenizer.chat_template:
        with suppress(TemplateError):
            rendered = tokenizer.apply_chat_template(build_messages(_SYSTEM, ["."]), tokenize=False)
    if _SYSTEM not in rendered:
        raise TiwiziError("the model's chat template has no system role, so it takes no system prompt")
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and token.content in system_prompt:
            raise TiwiziError(f"the system prompt contains the control token {token.content}")
    # A Modelfile cannot escape these.
    if match := re.search('"""|[\x00-\x08\x0b\x0c\x0e-\x1f]', system_prompt):
        raise TiwiziError(f"the system prompt must not contain {match[0]!r}")


def _quote_string(text: str) -> str:
    """Return `text` as a string literal of both Jinja and Go."""
    return json.dumps(text, ensure_ascii=False)


def _format_literal(text: str) -> str:
    """Return Go template code that prints `text`, with the system prompt in place of its placeholder."""
    literals = (f"{{{{ {_quote_string(part)} }}}}" if part else "" for part in text.split(_SYSTEM))
    # Ollama deletes unprintable characters from a Modelfile, such as Persian's half-space.
    code = "{{ $.System }}".join(literals)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in code)


def _format_conditional(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return "{{ if " + condition + " }}" + then + ("{{ else }}" + otherwise if otherwise else "") + "{{ end }}"


def build_ollama_template(prompter: Prompter) -> str:
    """Translate the chat template of `prompter` to Go syntax, by rendering it with placeholders."""

    def format_separators(message_count: int) -> list[str]:
        """Return the code for the text before, between and after `message_count` messages."""
        # llama.cpp adds the BOS token itself.
        with_system, without_system = (
            prompter.render(system, [_CONTENT] * message_count)
            .removeprefix(prompter.bos_text)
            .split(_CONTENT)
            for system in (_SYSTEM if prompter.supports_system_prompt else "", "")
        )
        return [
            _format_conditional("$.System", *map(_format_literal, pair))
            for pair in zip(with_system, without_system, strict=True)
        ]

    # Mistral puts the system prompt before the last question, so that one has separators of its own.
    before_only_question, _ = format_separators(1)
    before_first_question, before_answer, before_question, _, before_last_question, closing = (
        format_separators(5)
    )
    is_last = "eq (len (slice $.Messages $i)) 1"
    question = _format_conditional(
        "$started",
        _format_conditional(is_last, before_last_question, before_question),
        _format_conditional(is_last, before_only_question, before_first_question),
    )
    question += "{{ $started = true }}{{ .Content }}" + _format_conditional(is_last, closing, before_answer)
    answer = _format_conditional('eq .Role "assistant"', "{{ .Content }}", "")
    message = _format_conditional('eq .Role "user"', question, answer)
    return "{{ $started := false }}{{ range $i, $_ := .Messages }}" + message + "{{ end }}"


def render_modelfile(file: str, llama: llama_cpp.Llama, stop_texts: Sequence[str], context: int) -> str:
    """Return the Modelfile of the GGUF `file`, which `llama` has loaded."""
    sampling, model_metadata = (
        Sampling.from_metadata(llama.metadata),
        ModelMetadata.from_metadata(llama.metadata),
    )
    stop_texts = [*stop_texts, "\n"] if model_metadata.one_line else stop_texts
    lines = [
        f"FROM ./{file}",
        f'TEMPLATE """{build_ollama_template(Prompter(llama))}"""',
        # Ollama does not unescape a parameter, so a line break is written literally.
        *(f'PARAMETER stop "{stop}"' for stop in stop_texts if '"' not in stop),
        f"PARAMETER num_ctx {context}",
        *(f"PARAMETER {name} {getattr(sampling, name)}" for name in SAMPLING_KEYS),
    ]
    if llama.metadata["general.architecture"] == "gemma4":
        # Ollama renders this architecture without any template, and turns thinking on if its parser has it.
        lines.append("PARSER passthrough")
        if model_metadata.system_prompt:
            lines.append(f'SYSTEM """{model_metadata.system_prompt}"""')
    return "\n".join(lines) + "\n"

"""The checks that a GGUF file passes before it is released, against the source model in transformers."""

import math
import re
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import llama_cpp
import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM

from tiwizi.errors import TiwiziError
from tiwizi.evaluation.gguf_runtime import make_llama_logits
from tiwizi.evaluation.likelihood import Logits, estimate_bits_per_character, make_tokenizer_scorer
from tiwizi.lineage import Lineage
from tiwizi.spaces.engine import Engine, Sampling, load_llama, make_token_decoder
from tiwizi.spaces.metadata import ModelMetadata
from tiwizi.spaces.prompts import Prompter, build_messages
from tiwizi.training.export.conversion import HEAD_NAME, Vocabulary, list_text_weights
from tiwizi.training.export.families import get_context_length

VERIFICATION_CONTEXT = 256
MAX_SCORED_TOKENS = 1024
"""With Qwen's vocabulary, their logits take 0.6 GB."""
GENERATED_TOKENS = 32
MAX_LOGIT_DISTANCE = {
    "F16": 0.02,
    "BF16": 0.1,
    "Q8_0": 0.2,
    "Q6_K": 0.3,
    "Q5_K_M": 0.5,
    "Q4_K_M": 0.6,
    "IQ4_XS": 0.7,
}
"""The RMS logit error, as a fraction of the logits' standard deviation. Unrelated models score 1.4."""

# Inputs on which similar tokenizers differ.
EDGE_CASE_TEXTS = [
    "It's 1234567.89, isn't it?  WE'LL see... (x_1 + y²) != 3",
    "def f(x):\n\n\tif x:\n        return 'é'  \r\n# done",
    "ečč, iḍelli ɣer m'ara «été» — می\u200cروم، ۱۴۰۳؟ 中文 🫒",
]


class ReferenceModel:
    """The text model of `lineage` in float32, with one layer in memory at a time. It caches its logits."""

    def __init__(self, lineage: Lineage) -> None:
        self._lineage, self.weights = lineage, list_text_weights(lineage)
        self.logits: dict[tuple[int, ...], torch.Tensor] = {}
        with init_empty_weights(include_buffers=False):
            self.model = AutoModelForCausalLM.from_config(
                lineage.config.get_text_config(), dtype=torch.float32, trust_remote_code=False
            ).eval()
        self.head = self.weights.get(HEAD_NAME, self.weights["model.embed_tokens.weight"])
        for name, module in self.model.named_modules():
            if re.fullmatch(r"lm_head|model\.(layers\.\d+|(?!layers)\w+)", name):
                module.register_forward_pre_hook(partial(self._load_weights, name))
                module.register_forward_hook(partial(self._unload_weights, module.state_dict()))

    def _load_weights(self, prefix: str, module: Any, _: object) -> None:
        weights = self.weights | {HEAD_NAME: self.head}
        state = {
            name: self._lineage.load_weight(weights[f"{prefix}.{name}"].stored_name)
            for name in module.state_dict()
        }
        module.load_state_dict(state, assign=True)

    @staticmethod
    def _unload_weights(empty_state: dict[str, torch.Tensor], module: Any, *_: object) -> None:
        module.load_state_dict(empty_state, assign=True)

    def __call__(self, sequences: list[list[int]]) -> list[torch.Tensor]:
        padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in sequences], batch_first=True)
        output = self.model(input_ids=padded, attention_mask=torch.ones_like(padded), use_cache=False)
        logits = [row[: len(tokens)].clone() for row, tokens in zip(output.logits, sequences, strict=True)]
        self.logits.update(zip(map(tuple, sequences), logits, strict=True))
        return logits


class Verifier:
    """Compares GGUF files with the source model `lineage` and its `vocabulary`, on `texts`."""

    def __init__(self, lineage: Lineage, vocabulary: Vocabulary, texts: Sequence[str]) -> None:
        self._vocabulary, self._tokenizer, self.texts = vocabulary, vocabulary.tokenizer, texts
        self.reference = ReferenceModel(lineage)
        context = min(VERIFICATION_CONTEXT, get_context_length(lineage.config.get_text_config()))
        self.scorer = make_tokenizer_scorer(
            self._tokenizer, self.reference, context, batch_tokens=MAX_SCORED_TOKENS
        )
        totals = accumulate(len(self.scorer.encode(text)) + 1 for text in texts)
        self.scored = [
            text for text, total in zip(texts, totals, strict=True) if total <= MAX_SCORED_TOKENS
        ] or texts[:1]
        self.source_bits = self._compute_bits_per_character(self.reference)
        # A wrong position encoding only shows far into a text. In a batch, it would pad all the others.
        self._passage = [self.scorer.start, *self.scorer.encode(" ".join(self.scored))][:context]
        with torch.inference_mode():
            self.reference([self._passage])

    def _compute_bits_per_character(self, logits: Logits) -> float:
        return estimate_bits_per_character(
            replace(self.scorer, logits=logits).compute_text_bits(self.scored), self.scored
        ).value

    def check_tokens(self, llama: llama_cpp.Llama, prompter: Prompter, alphabet: str) -> None:
        """Raise unless `llama` encodes and decodes the texts and `alphabet` as the source tokenizer does."""
        tokenizer, decode_token = self._tokenizer, make_token_decoder(llama)
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if not token.special]
        letters = unicodedata.normalize("NFC", f"{alphabet} {alphabet.upper()}").strip()
        for text in [
            *self.texts,
            *EDGE_CASE_TEXTS,
            letters,
            *(added if self._vocabulary.pre_tokenizer else []),
        ]:
            ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
            if prompter.encode_text(text) != ids:
                raise _build_verification_error(
                    f"llama.cpp and the model's tokenizer split {text[:60]!r} into different tokens"
                )
            decoded = b"".join(map(decode_token, ids)).decode(errors="replace").strip()
            if decoded not in (text, tokenizer.decode(ids).strip()):
                raise _build_verification_error(f"llama.cpp decodes {text[:60]!r} as {decoded[:60]!r}")

    def check_chat(self, engine: Engine, prompter: Prompter, system_prompt: str = "") -> None:
        """Raise unless `engine` knows every stop token, and `prompter` gives the source's prompt.

        `system_prompt` is the one that the template of `prompter` adds by default.
        """
        for stop in self._vocabulary.stop_ids:
            if stop not in engine.stop_ids:
                raise _build_verification_error(
                    f"llama.cpp would not stop at {self._tokenizer.convert_ids_to_tokens(stop)}"
                )
        if not self._tokenizer.chat_template:
            return
        texts = ["Hello", "Good morning.", "How are you?"]
        prompt = self._tokenizer.apply_chat_template(
            build_messages(system_prompt, texts),
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
        )
        expected = self._tokenizer.encode(
            prompter.bos_text + prompt.removeprefix(prompter.bos_text), add_special_tokens=False
        )
        actual = prompter.encode_chat("", texts)
        if self._vocabulary.has_space_prefix and self._vocabulary.space_key is None:
            # Both put a space after a control token, but only llama.cpp does so where there is one already.
            control_token_ids = set(prompter.control_token_ids.values())
            expected, actual = (
                [token for token in ids if token in control_token_ids] for ids in (expected, actual)
            )
        if prompter.render("", texts) != prompt or actual != expected:
            raise _build_verification_error(
                "the chat template gives llama.cpp another prompt than it gives transformers"
            )

    def check_logits(self, path: Path, quant: str, *, scored: bool) -> dict[str, float]:
        """Raise if the logits of `path` deviate more than `quant` allows, and return the measurements.

        `scored` adds bits per character, which takes most of the time.
        """
        llama = load_llama(path, VERIFICATION_CONTEXT, logits_all=True)
        sums = torch.zeros(5, dtype=torch.float64)

        def compute_and_compare(sequences: list[list[int]]) -> Iterator[Any]:
            for tokens, values in zip(sequences, make_llama_logits(llama)(sequences), strict=True):
                sums.add_(_sum_differences(torch.as_tensor(values), self.reference.logits[tuple(tokens)]))
                yield values

        with closing(llama):
            next(compute_and_compare([self._passage]))
            scores = (
                {"bits_per_character": self._compute_bits_per_character(compute_and_compare)}
                if scored
                else {}
            )
        error, variance, divergence, agreement_count, positions = sums.tolist()
        distance = math.sqrt(error / variance) if variance else math.inf
        if not distance <= MAX_LOGIT_DISTANCE[quant]:
            remedy = "" if quant.endswith("F16") else "; choose a larger --quant"
            raise _build_verification_error(
                f"{path.name} has logits {distance:.0%} away from the source model's{remedy}"
            )
        return scores | {
            "logit_distance": distance,
            "kl_divergence": divergence / positions,
            "same_top_token": agreement_count / positions,
        }


def _sum_differences(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    agreement_count = (actual.argmax(-1) == expected.argmax(-1)).sum()
    divergence = torch.nn.functional.kl_div(
        actual.log_softmax(-1), expected.log_softmax(-1), reduction="sum", log_target=True
    )
    # Variances, because a shift of all the logits changes no probability.
    variances = (actual - expected).var(-1).sum(), expected.var(-1).sum()
    return torch.tensor([*variances, divergence.clamp(min=0), agreement_count, len(actual)])


def generate_reply(engine: Engine, prompter: Prompter, model_metadata: ModelMetadata, question: str) -> str:
    """Return the greedy reply of `engine` to `question`, generated as on the chat page."""
    prompt = prompter.encode_chat("", [question])[-(engine.context // 2) :]
    reply = engine.submit(
        prompt, Sampling(temperature=0, max_tokens=GENERATED_TOKENS), one_line=model_metadata.one_line
    )
    reply.future.result()
    return reply.text


def measure_tokens_per_second(engine: Engine) -> float:
    """Return the generation speed of `engine`, ignoring stop tokens."""
    count = min(GENERATED_TOKENS, engine.context - 2)
    tokens = engine.llama.generate([engine.llama.token_bos()])
    next(tokens)
    start_time = time.perf_counter()
    return len(list(islice(tokens, count))) / (time.perf_counter() - start_time)


def _build_verification_error(problem: str) -> TiwiziError:
    return TiwiziError(f"nothing was released: {problem}")

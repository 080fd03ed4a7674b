"""Runs a GGUF file with llama.cpp."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import llama_cpp
import torch

from tiwizi.chat_format import Chat
from tiwizi.errors import TiwiziError
from tiwizi.evaluation.likelihood import Logits, Scorer
from tiwizi.evaluation.recipe import EvalRecipe
from tiwizi.evaluation.runtime import Runtime
from tiwizi.inputs import END_OF_TEXT
from tiwizi.spaces.engine import get_stop_token_ids, load_llama, make_token_decoder
from tiwizi.spaces.prompts import Prompter


def make_llama_logits(llama: llama_cpp.Llama) -> Logits:
    """Adapt `llama`, loaded with `logits_all=True`, to `Logits`. Each array is overwritten by the next."""

    def compute_logits(sequences: list[list[int]]) -> Iterator[Any]:
        for tokens in sequences:
            llama.reset()  # type: ignore[no-untyped-call]
            llama.eval(tokens)
            yield llama.scores[: len(tokens)]

    return compute_logits


class GgufRuntime(Runtime):
    """The GGUF model at `path`. It generates one sequence at a time."""

    def __init__(self, path: Path, recipe: EvalRecipe) -> None:
        self.recipe = recipe
        try:
            self.llama = load_llama(path, recipe.context, torch.get_num_threads(), logits_all=True)
        except ValueError:
            raise TiwiziError(f"{path} is not a GGUF model that llama.cpp can load") from None
        # As in `make_tokenizer_scorer`, so that a GGUF file scores like its source model.
        self._decode_token, self._prompter = make_token_decoder(self.llama), Prompter(self.llama)
        separator = self._prompter.control_token_ids.get(END_OF_TEXT)
        end_ids = [token for token in (separator, self.llama.token_eos()) if token is not None]
        self.stop_ids = {*end_ids, *get_stop_token_ids(self.llama)}
        self.scorer = Scorer(
            encode=self._prompter.encode_text,
            logits=make_llama_logits(self.llama),
            start=self.llama.token_bos() if self._prompter.bos_text else end_ids[0],
            adds_bos=bool(self._prompter.bos_text),
            end_ids=sorted(self.stop_ids),
            context=min(recipe.context, llama_cpp.llama_model_n_ctx_train(self.llama.model)),
        )
        self.template = self.llama.metadata.get("tokenizer.chat_template")

    def apply_chat_template(self, chat: Chat) -> list[int]:
        return self._prompter.encode(self._prompter.render_messages(chat))

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self._decode_token, tokens)).decode(errors="replace")

    def generate_tokens(
        self, prompts: Sequence[list[int]], max_new_tokens: int, stop_at_newline: bool
    ) -> list[list[int]]:
        return [
            list(islice(self._stream_tokens(prompt, stop_at_newline), max_new_tokens)) for prompt in prompts
        ]

    def _stream_tokens(self, prompt: list[int], stop_at_newline: bool) -> Iterator[int]:
        self.llama.set_seed(self.recipe.seed)
        for token in self.llama.generate(prompt, temp=self.recipe.temperature, top_k=0, top_p=1.0, min_p=0.0):
            yield token
            if token in self.stop_ids or (stop_at_newline and b"\n" in self._decode_token(token)):
                return

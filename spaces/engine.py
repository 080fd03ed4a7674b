"""One llama.cpp model, shared by all users.

A single thread owns the model and generates one reply at a time. Clients only poll the text so far, so a slow
or disconnected client can neither block the model nor interleave a second reply.
"""

import codecs
import ctypes
import io
import math
import os
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import llama_cpp

MAX_CONTEXT_LENGTH = 4096
MAX_QUEUED_REPLIES = 16
"""Includes the reply that is being generated."""
PREFILL_CHUNK_TOKENS = 128
"""Prompt tokens evaluated between two checks for cancellation."""

SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "top_k": "general.sampling.top_k",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
}
"""The GGUF metadata key of each field of `Sampling`."""

FinishReason = Literal["finished", "length", "stopped"]


class BusyError(Exception):
    """The queue is full."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.7
    top_p: float = 0.9
    repeat_penalty: float = 1.1
    max_tokens: int = 1024
    top_k: int = 40
    min_p: float = 0.05
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    """The reply ends before the first of these strings."""

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "Sampling":
        """Return the defaults, overridden by the `general.sampling` keys that a GGUF file has."""
        values: dict[str, Any] = {
            name: int(metadata[key]) if name == "top_k" else float(metadata[key])
            for name, key in SAMPLING_KEYS.items()
            if key in metadata
        }
        return cls(**values)


@dataclass
class Reply:
    """A reply that is being generated. `text` only ever contains complete characters."""

    text: str = ""
    token_count: int = 0
    cached_token_count: int = 0
    """Prompt tokens that were reused from the KV cache."""
    started: bool = False
    stopped: bool = False
    future: "Future[FinishReason]" = field(default_factory=Future)

    def stop(self) -> None:
        self.stopped = True
        self.future.cancel()


def get_default_thread_count() -> int:
    # A Space sees all the cores of its host, and is told in CPU_CORES how many it may use.
    limit = os.environ.get("CPU_CORES") or os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(limit) if limit.isdigit() else min((os.cpu_count() or 1) // 2, 8))


def make_token_decoder(llama: llama_cpp.Llama) -> Callable[[int], bytes]:
    """Return a function from a token id of `llama` to its bytes.

    `Llama.detokenize` corrupts a token of over 32 bytes, which is a Persian word of 17 letters.
    """
    vocabulary: Any = llama_cpp.llama_model_get_vocab(llama.model)

    def decode_token(token: int) -> bytes:
        size = len(llama_cpp.llama_vocab_get_text(vocabulary, token))
        buffer = ctypes.create_string_buffer(size)
        written = llama_cpp.llama_token_to_piece(vocabulary, token, buffer, size, 0, False)
        return buffer.raw[:written]

    return decode_token


def get_stop_token_ids(llama: llama_cpp.Llama) -> set[int]:
    vocabulary: Any = llama_cpp.llama_model_get_vocab(llama.model)
    return {token for token in range(llama.n_vocab()) if llama_cpp.llama_vocab_is_eog(vocabulary, token)}


def load_llama(
    path: Path, context: int, threads: int | None = None, *, logits_all: bool = False
) -> llama_cpp.Llama:
    """Load the GGUF file `path` for `context` tokens, with logging off, or raise `ValueError`."""
    threads = threads or get_default_thread_count()
    load = partial(
        llama_cpp.Llama,
        str(path),
        n_ctx=context,
        n_threads=threads,
        n_threads_batch=threads,
        logits_all=logits_all,
        verbose=False,
    )
    with redirect_stderr(io.StringIO()):
        llama = load()
        if yarn_options := get_yarn_options(llama):
            llama.close()
            return load(**yarn_options)
        return llama


def get_yarn_options(llama: llama_cpp.Llama) -> dict[str, Any]:
    """Return the non-default YaRN betas of `llama`, which llama.cpp does not read from the metadata."""
    prefix = f"{llama.metadata['general.architecture']}.rope.scaling."
    return {
        name: value
        for name, default in (("yarn_beta_fast", 32), ("yarn_beta_slow", 1))
        if (value := float(llama.metadata.get(prefix + name, default))) != default
    }


class Engine:
    """The model in the GGUF file `path`, behind a bounded queue of generation requests."""

    def __init__(self, path: Path, *, context: int = MAX_CONTEXT_LENGTH, threads: int | None = None) -> None:
        self.llama = load_llama(path, context, threads)
        self.context = min(context, llama_cpp.llama_model_n_ctx_train(self.llama.model))
        self.stop_ids = get_stop_token_ids(self.llama)
        self._decode_token = make_token_decoder(self.llama)
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._queue_slots = threading.BoundedSemaphore(MAX_QUEUED_REPLIES)
        self._closing = False

    def submit(self, prompt: Sequence[int], sampling: Sampling, *, one_line: bool = False) -> Reply:
        """Queue a reply to `prompt`, or raise `BusyError`. With `one_line`, it ends at a line break."""
        if not self._queue_slots.acquire(blocking=False):
            raise BusyError
        reply = Reply()
        reply.future = self._executor.submit(self._generate, reply, prompt, sampling, one_line)
        reply.future.add_done_callback(lambda _: self._queue_slots.release())
        return reply

    def close(self) -> None:
        self._closing = True
        self._executor.shutdown(cancel_futures=True)
        self.llama.close()

    def _reuse_cache(self, prompt: Sequence[int]) -> int:
        """Keep the cached tokens that start `prompt`, and return their number.

        Nothing else of another user's conversation remains.
        """
        cached = self.llama.input_ids[: self.llama.n_tokens].tolist()
        mismatches = (
            index for index, (old, new) in enumerate(zip(cached, prompt, strict=False)) if old != new
        )
        self.llama.n_tokens = min(next(mismatches, len(cached)), len(prompt) - 1)
        memory: Any = llama_cpp.llama_get_memory(self.llama.ctx)
        # A recurrent state, as in Qwen3.5, cannot be rolled back.
        if not llama_cpp.llama_memory_seq_rm(memory, 0, self.llama.n_tokens, -1):
            self.llama.reset()  # type: ignore[no-untyped-call]
        return self.llama.n_tokens

    def _generate(
        self, reply: Reply, prompt: Sequence[int], sampling: Sampling, one_line: bool
    ) -> FinishReason:
        reply.started = True
        reply.cached_token_count = self._reuse_cache(prompt)
        for start in range(reply.cached_token_count, len(prompt), PREFILL_CHUNK_TOKENS):
            if reply.stopped or self._closing:
                return "stopped"
            self.llama.eval(prompt[start : start + PREFILL_CHUNK_TOKENS])
        # A small model often generates a stop token first, which would give an empty reply.
        logits: Any = llama_cpp.llama_get_logits_ith(self.llama.ctx, -1)
        for stop_id in self.stop_ids:
            logits[stop_id] = -math.inf

        self.llama.set_seed(secrets.randbits(31) if sampling.seed is None else sampling.seed % 2**31)
        tokens = self.llama.generate(
            [],
            reset=False,
            temp=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            repeat_penalty=sampling.repeat_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
        )
        stop_texts = (*sampling.stop, "\n") if one_line else sampling.stop
        utf8_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for _ in range(min(sampling.max_tokens, self.context - len(prompt))):
            if reply.stopped or self._closing:
                return "stopped"
            token = next(tokens)
            if token in self.stop_ids:
                return "finished"
            reply.token_count += 1
            text = (reply.text + utf8_decoder.decode(self._decode_token(token))).lstrip()
            if offsets := [text.index(stop) for stop in stop_texts if stop in text]:
                reply.text = text[: min(offsets)]
                return "finished"
            reply.text = text
        return "length"

"""`tiwizi chat`: the chat page and its OpenAI-compatible API, served locally."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from tiwizi.errors import TiwiziError
from tiwizi.profiles import load_profile
from tiwizi.spaces.api import ChatApi
from tiwizi.spaces.app import build_page, launch_page
from tiwizi.spaces.conversation import Chat
from tiwizi.spaces.engine import MAX_CONTEXT_LENGTH, Engine
from tiwizi.spaces.metadata import ModelMetadata
from tiwizi.training.export.space import apply_profile, check_accepts_system_prompt, fetch_gguf


@contextmanager
def serve_chat(
    model: str | Path,
    *,
    quant: str | None = None,
    lang: str | Path | None = None,
    system_prompt: str | None = None,
    host: str = "127.0.0.1",
    port: int | None = None,
    context: int = MAX_CONTEXT_LENGTH,
    threads: int | None = None,
) -> Iterator[str]:
    """Serve the chat page while the `with` block runs, and yield its URL. The API is under `v1/`.

    Args:
        model: A GGUF file, a GGUF release directory or its Hub id.
        quant: Which file of a release to load; by default its first.
        lang: A language code or profile directory, overriding the one stored in the file.
        system_prompt: The default system prompt, overriding the one stored in the file.
        host: The address to listen on.
        port: The port to listen on; by default the first free one from 7860.
        context: The maximum number of tokens in a conversation.
        threads: The number of CPU threads; by default half the cores, at most 8.
    """
    profile = load_profile(str(lang)) if lang else None
    path = fetch_gguf(str(model), quant)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise TiwiziError(f"{path} is not a GGUF file: make one with 'tiwizi gguf'")
    try:
        engine = Engine(path, context=context, threads=threads)
    except ValueError as error:
        raise TiwiziError(f"{path} cannot be loaded; it may be incomplete ({error})") from None
    with closing(engine):
        try:
            model_metadata = ModelMetadata.from_metadata(engine.llama.metadata)
        except ValueError as error:
            raise TiwiziError(f"{path}: {error}") from None
        if profile:
            model_metadata = apply_profile(model_metadata, profile)
        if system_prompt:
            check_accepts_system_prompt(model_metadata.kind, str(model))
            model_metadata = replace(model_metadata, system_prompt=system_prompt)
        page, api = build_page(Chat(engine, model_metadata)), ChatApi(engine, model_metadata)
        try:
            url = launch_page(page, server_name=host, server_port=port, app_kwargs={"routes": api.routes})
        except OSError:
            raise TiwiziError(
                f"cannot listen on {host}, port {port or 7860}: choose another --port"
            ) from None
        try:
            yield url
        finally:
            page.close(verbose=False)

"""The chat page: `tiwizi chat` serves it on this machine, and a Space runs this file as a script."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from html import escape
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import gradio as gr
from huggingface_hub import hf_hub_download

if TYPE_CHECKING or __package__:
    from tiwizi.spaces.api import ChatApi
    from tiwizi.spaces.conversation import Chat, Conversation, RefusedError, Sessions
    from tiwizi.spaces.engine import MAX_QUEUED_REPLIES, Engine, Sampling
    from tiwizi.spaces.markup import render_composer
    from tiwizi.spaces.metadata import ModelMetadata
    from tiwizi.spaces.serving import launch_blocks
else:  # Tiwizi is not installed in a Space: `tiwizi space` copies these modules to its root.
    from api import ChatApi
    from conversation import Chat, Conversation, RefusedError, Sessions
    from engine import MAX_QUEUED_REPLIES, Engine, Sampling
    from markup import render_composer
    from metadata import ModelMetadata
    from serving import launch_blocks

APP_DIRECTORY = Path(__file__).parent

Update = dict[Any, Any]
"""The new value of each component that changes."""
Updates = AsyncIterator[Update]


def _build_settings(chat: Chat) -> list[Any]:
    defaults, max_tokens, labels = chat.default_sampling, chat.engine.context, chat.labels
    with gr.Accordion(labels.settings, open=False, elem_id="settings"):
        return [
            gr.Textbox(
                chat.model_metadata.system_prompt,
                label=labels.system_prompt,
                lines=2,
                rtl=chat.model_metadata.direction == "rtl",
                visible=chat.model_metadata.kind == "assistant" and chat.prompter.supports_system_prompt,
            ),
            gr.Slider(
                0, max(1.5, defaults.temperature), defaults.temperature, step=0.05, label=labels.temperature
            ),
            gr.Slider(min(0.05, defaults.top_p), 1, defaults.top_p, step=0.05, label=labels.top_p),
            gr.Slider(
                min(1, defaults.repeat_penalty),
                max(1.5, defaults.repeat_penalty),
                defaults.repeat_penalty,
                step=0.01,
                label=labels.repeat_penalty,
            ),
            gr.Slider(
                1,
                max_tokens,
                min(defaults.max_tokens, max_tokens),
                precision=0,
                step=1,
                label=labels.max_tokens,
            ),
        ]


class _ChatView:
    """The components of the page for `chat`, and their handlers. Create it inside a `gr.Blocks`.

    The handlers are coroutines, so that only the event loop's thread touches a conversation.
    """

    def __init__(self, chat: Chat) -> None:
        self._chat, self._sessions = chat, Sessions()
        model_metadata, labels = chat.model_metadata, chat.labels
        introduction = getattr(labels, f"introduction_{model_metadata.kind}") or model_metadata.introduction
        with gr.Column(elem_id="page", elem_classes=model_metadata.direction):
            gr.HTML(
                f'<h1>{escape(model_metadata.title)}</h1><p dir="auto">{escape(introduction)}</p>',
                elem_id="heading",
            )
            self.chatbot = gr.Chatbot(
                elem_id="chat",
                show_label=False,
                height="clamp(14rem, 100dvh - 20rem, 42rem)",
                autoscroll=False,  # `page.js` scrolls: Gradio's loses the end when a long message arrives.
                render_markdown=False,
                latex_delimiters=[],
                buttons=[],
                examples=[{"text": example} for example in model_metadata.examples[:4]],
            )
            # `gr.Textbox` can only be emptied by the server, which erases what was typed in the meantime.
            self.composer = gr.HTML(
                render_composer(model_metadata, labels),
                js_on_load="chatPage.mount(element, () => trigger('submit'))",
            )
            with gr.Row(elem_id="actions"):
                self.undo_button = gr.Button(labels.undo_clear, variant="primary", size="md", visible=False)
                self.stop_button, self.retry_button, self.clear_button = (
                    gr.Button(label, size="md") for label in (labels.stop, labels.retry, labels.clear)
                )
            self.settings = _build_settings(chat)
        self.receipt = gr.JSON(visible="hidden")

    def connect_events(self, page: gr.Blocks) -> None:
        history = [self.chatbot, self.undo_button, self.receipt]
        # The engine keeps the queue, so that a waiting user sees their message and can stop.
        options: dict[str, Any] = {"show_progress": "hidden", "trigger_mode": "multiple"}
        private: dict[str, Any] = options | {"api_visibility": "private"}
        message, session_id = gr.Textbox(visible=False, label="Message"), gr.Textbox(visible="hidden")
        self.composer.submit(
            self.send_message,
            [message, *self.settings],
            history,
            js="(_, ...settings) => [chatPage.takeMessage(), ...settings]",
            api_name="chat",
            **options,
        ).failure(None, js="() => chatPage.restoreUnconfirmed()", **private)
        self.receipt.change(None, self.receipt, js="(receipt) => chatPage.confirm(receipt)", **private)
        self.chatbot.example_select(self.send_example, self.settings, history, **private)
        self.retry_button.click(self.retry_message, self.settings, history, api_name="retry", **options)
        self.stop_button.click(self.stop_reply, api_name="stop", **options)
        self.clear_button.click(self.clear_history, None, history, api_name="clear", **options)
        self.undo_button.click(self.undo_clear, None, history, **private)
        # Gradio only drops the stream of a user who leaves, and finalizes it much later.
        page.unload(self.stop_reply)

        # Gradio reloads the page when a lost connection returns. The browser tab remembers these two.
        page.load(
            self.resume_session,
            session_id,
            [*history, session_id],
            js="() => chatPage.getSessionId()",
            **private,
        ).success(None, session_id, js="(id) => chatPage.saveSessionId(id)", **private)
        context = self._chat.engine.context
        restore_settings = f"(...defaults) => chatPage.restoreSettings(defaults, {context})"
        page.load(None, self.settings, self.settings, js=restore_settings, **private)
        changes = [setting.change for setting in self.settings]
        gr.on(changes, None, self.settings, js="(...values) => chatPage.saveSettings(values)", **private)

    async def send_message(self, request: gr.Request, message: str, system: str, *sampling: Any) -> Updates:
        async for update in self._stream_reply(request, message or "", system, *sampling):
            yield update

    async def send_example(self, request: gr.Request, selection: gr.SelectData, *settings: Any) -> Updates:
        # Examples are shown only in an empty conversation, so a second tap on one is ignored.
        if self._get_conversation(request).exchanges:
            yield {self.receipt: gr.skip()}
            return
        async for update in self._stream_reply(request, selection.value["text"], *settings):
            yield update

    async def retry_message(self, request: gr.Request, *settings: Any) -> Updates:
        async for update in self._stream_reply(request, None, *settings):
            yield update

    async def _stream_reply(
        self, request: gr.Request, message: str | None, system: str, *sampling: Any
    ) -> Updates:
        conversation = self._get_conversation(request)
        replies = self._chat.stream_reply(conversation, message, system or "", Sampling(*sampling))
        async with aclosing(replies):
            try:
                await anext(replies)
            except RefusedError as error:
                yield {self.receipt: _build_receipt(message, str(error))}
                return
            yield self._show_history(conversation, message)
            # Later updates leave the refusal of another message on the page.
            async for messages in replies:
                yield {self.chatbot: messages}

    async def stop_reply(self, request: gr.Request) -> None:
        self._get_conversation(request).stop()

    async def clear_history(self, request: gr.Request) -> Update:
        (conversation := self._get_conversation(request)).clear()
        return self._show_history(conversation)

    async def undo_clear(self, request: gr.Request) -> Update:
        (conversation := self._get_conversation(request)).undo_clear()
        return self._show_history(conversation)

    async def resume_session(self, request: gr.Request, previous_id: str) -> tuple[Any, ...]:
        conversation = self._sessions.resume_conversation(request.session_hash, previous_id)
        return *self._show_history(conversation).values(), request.session_hash

    def _get_conversation(self, request: gr.Request) -> Conversation:
        return self._sessions.get_conversation(request.session_hash)

    def _show_history(self, conversation: Conversation, message: str | None = None) -> Update:
        return {
            self.chatbot: self._chat.render_conversation(conversation),
            self.undo_button: gr.update(visible=bool(conversation.cleared)),
            self.receipt: _build_receipt(message),
        }


def _build_receipt(message: str | None, refusal: str = "") -> dict[str, Any]:
    """Tell `page.js` whether `message` was accepted. The `id` makes a repeated receipt a change event too."""
    return {"id": uuid4().hex, "message": message, "refusal": refusal}


def build_page(chat: Chat) -> gr.Blocks:
    """Return the Gradio app for `chat`."""
    page = gr.Blocks(title=chat.model_metadata.title, analytics_enabled=False, fill_width=True)
    with page:
        _ChatView(chat).connect_events(page)
    _configure_queue(page)
    return page


def _configure_queue(page: gr.Blocks) -> None:
    """Bound the queue of `page`, and disable Gradio's per-event statistics and 1 ms polling."""
    os.environ.setdefault("GRADIO_ANALYTICS_CACHE_FREQUENCY", "1000000000")
    page.queue(max_size=4 * MAX_QUEUED_REPLIES, default_concurrency_limit=None)
    # Private API: polling has no public setting, and takes 4% of a core. The page shows no progress bar.
    page._queue.sleep_when_free, page._queue.progress_update_sleep_when_free = 0.05, 1


def launch_page(page: gr.Blocks, **server_options: Any) -> str:
    """Serve `page` in the background and return its URL. `server_options` go to `Blocks.launch`."""
    return launch_blocks(page, APP_DIRECTORY, **server_options)


def main() -> None:
    """Run as a Space, on the model that `space.json` names."""
    space = json.loads((APP_DIRECTORY / "space.json").read_text(encoding="utf-8"))
    if os.environ.get("SPACES_ZERO_GPU"):
        # ZeroGPU starts no app without a GPU function. llama.cpp runs on the CPU, so none is ever called.
        import_module("spaces").GPU(lambda: None)
    path = APP_DIRECTORY / space["file"]
    if space["repo"]:
        path = Path(hf_hub_download(space["repo"], space["file"], revision=space["revision"]))
    engine = Engine(path)
    model_metadata = ModelMetadata.from_metadata(engine.llama.metadata)
    if system_prompt := space.get("system_prompt"):
        model_metadata = replace(model_metadata, system_prompt=system_prompt)
    page, api = build_page(Chat(engine, model_metadata)), ChatApi(engine, model_metadata)
    url = launch_page(page, app_kwargs={"routes": api.routes})
    print(f"Serving at {url}", flush=True)
    page.block_thread()
    engine.close()


if __name__ == "__main__":
    main()

"""An OpenAI-compatible API on the chat page's server: `/v1/models` and `/v1/chat/completions`.

It shares the page's model, queue, normalization and default system prompt.
"""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any, Literal

from jinja2 import TemplateError
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

if TYPE_CHECKING or __package__:
    from tiwizi.spaces.engine import BusyError, Engine, Reply, Sampling
    from tiwizi.spaces.metadata import ModelMetadata
    from tiwizi.spaces.prompts import Prompter
else:  # Tiwizi is not installed in a Space: `tiwizi space` copies these modules to its root.
    from engine import BusyError, Engine, Reply, Sampling
    from metadata import ModelMetadata
    from prompts import Prompter

POLL_SECONDS = 0.05
MAX_REQUEST_BYTES_PER_TOKEN = 256
"""Of the context. JSON may escape each character as six bytes."""
RETRY_AFTER_SECONDS = 5

StopText = Annotated[str, Field(min_length=1, max_length=256)]


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        return (
            self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        )


class StreamOptions(BaseModel):
    include_usage: bool = False


class CompletionRequest(BaseModel, allow_inf_nan=False):
    """The request body. Other fields, including `model`, are ignored."""

    messages: list[Message] = Field(min_length=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repeat_penalty: float | None = Field(None, gt=0, le=10)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=16)] | None = None
    # Ignoring one of these would give a reply that the client did not ask for.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] | None = None
    tools: Annotated[list[Any], Field(max_length=0)] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None

    def build_sampling(self, defaults: Sampling, context: int) -> Sampling:
        settings = self.model_dump(include=set(vars(defaults)), exclude_none=True)
        settings["max_tokens"] = self.max_completion_tokens or self.max_tokens or context
        settings["stop"] = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        return replace(defaults, **settings)


class RequestError(Exception):
    """A failure that is sent to the client in OpenAI's format. `param` names the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class ChatApi:
    """The API of the model in `engine`. Pass `routes` to the server, ahead of the page's."""

    def __init__(self, engine: Engine, model_metadata: ModelMetadata) -> None:
        self._engine, self._model_metadata = engine, model_metadata
        self._prompter = Prompter(engine.llama)
        self._default_sampling = Sampling.from_metadata(engine.llama.metadata)
        self._start_time = int(time.time())
        self.routes = [
            Route("/v1/models", self._list_models),
            Route("/v1/chat/completions", self._create_completion, methods=["POST"]),
        ]

    async def _list_models(self, _: Request) -> Response:
        model = {"id": self._model_metadata.title, "object": "model", "created": self._start_time}
        return JSONResponse({"object": "list", "data": [model | {"owned_by": "tiwizi"}]})

    async def _create_completion(self, request: Request) -> Response:
        try:
            body = await self._read_body(request)
            prompt = await asyncio.to_thread(self._encode_prompt, body.messages)
            sampling = body.build_sampling(self._default_sampling, self._engine.context)
            reply = self._submit_prompt(prompt, sampling)
            header = {
                "id": f"chatcmpl-{secrets.token_hex(12)}",
                "created": int(time.time()),
                "model": self._model_metadata.title,
            }
            pieces = _stream_text(request, reply, sampling)
            if body.stream:
                usage_prompt = prompt if body.stream_options and body.stream_options.include_usage else None
                events = _stream_events(header, pieces, reply, usage_prompt)
                return StreamingResponse(events, media_type="text/event-stream")
            message = {"role": "assistant", "content": "".join([piece async for piece in pieces])}
        except RequestError as error:
            headers = {"Retry-After": str(RETRY_AFTER_SECONDS)} if error.status == 429 else None
            return JSONResponse(error.body, error.status, headers)
        choice = {"index": 0, "message": message, "finish_reason": _get_finish_reason(reply)}
        return JSONResponse(
            header | {"object": "chat.completion", "choices": [choice], "usage": _build_usage(prompt, reply)}
        )

    async def _read_body(self, request: Request) -> CompletionRequest:
        # A page of another site can send other content types without a CORS preflight.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise RequestError(415, "Content-Type must be application/json")
        content, max_bytes = bytearray(), MAX_REQUEST_BYTES_PER_TOKEN * self._engine.context
        async for chunk in request.stream():
            content += chunk
            if len(content) > max_bytes:
                raise self._build_length_error(f"over {max_bytes} bytes")
        try:
            return CompletionRequest.model_validate_json(content)
        except ValidationError as error:
            detail = error.errors()[0]
            param = str(detail["loc"][0]) if detail["loc"] else None
            message = f"{param or 'the body'} is invalid or not supported: {detail['msg']}"
            raise RequestError(400, message, param) from None

    def _encode_prompt(self, messages: list[Message]) -> list[int]:
        normalize = self._model_metadata.normalize_text
        system_texts = [message.text for message in messages if message.role in ("system", "developer")]
        system = normalize("\n\n".join(system_texts) or self._model_metadata.system_prompt)
        # Several templates require alternating roles. As on the page, the model's replies stay as they are.
        turns = [message for message in messages if message.role in ("user", "assistant")]
        chat = []
        for role, group in groupby(turns, key=lambda message: message.role):
            text = "\n\n".join(message.text for message in group)
            chat.append({"role": str(role), "content": normalize(text) if role == "user" else text})
        if not chat or chat[-1]["role"] != "user":
            raise RequestError(400, "the last message must have the role user", "messages")
        if system and self._prompter.supports_system_prompt:
            chat.insert(0, {"role": "system", "content": system})
        elif system and self._model_metadata.kind == "assistant":
            chat[0]["content"] = f"{system}\n\n{chat[0]['content']}"
        try:
            prompt = self._prompter.encode_messages(chat)
        except (TemplateError, ValueError) as error:
            raise RequestError(400, f"the chat template rejects the messages: {error}", "messages") from None
        if len(prompt) >= self._engine.context:
            raise self._build_length_error(f"{len(prompt)} tokens")
        return prompt

    def _build_length_error(self, length: str) -> RequestError:
        message = f"the maximum context length is {self._engine.context} tokens; the messages have {length}"
        return RequestError(400, message, "messages", "context_length_exceeded")

    def _submit_prompt(self, prompt: list[int], sampling: Sampling) -> Reply:
        try:
            return self._engine.submit(prompt, sampling, one_line=self._model_metadata.one_line)
        except BusyError:
            raise RequestError(429, "the queue is full; retry later", code="rate_limit_exceeded") from None


async def _stream_text(request: Request, reply: Reply, sampling: Sampling) -> AsyncIterator[str]:
    """Yield the new text of `reply` until it ends. It is stopped if the client of `request` disconnects."""
    future, offset = asyncio.wrap_future(reply.future), 0
    # The last characters may be the start of a stop string.
    withheld_count = max(map(len, sampling.stop), default=1) - 1
    try:
        while not (await asyncio.wait([future], timeout=POLL_SECONDS))[0]:
            if await request.is_disconnected():
                raise RequestError(499, "the client disconnected")
            text = reply.text
            if (end := len(text) - withheld_count) > offset:
                yield text[offset:end]
                offset = end
        if future.cancelled() or future.exception() or future.result() == "stopped":
            raise RequestError(500, "the model failed or was shut down")
        if rest := reply.text[offset:]:
            yield rest
    finally:
        reply.stop()


async def _stream_events(
    header: dict[str, Any], pieces: AsyncIterator[str], reply: Reply, usage_prompt: list[int] | None
) -> AsyncIterator[str]:
    """Yield the server-sent events of `reply`. With `usage_prompt`, the last one has the token counts."""

    def format_chunk(delta: dict[str, str], finish_reason: str | None = None) -> str:
        return _format_event(
            header | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}
        )

    header = header | {"object": "chat.completion.chunk"}
    try:
        yield format_chunk({"role": "assistant", "content": ""})
        async for piece in pieces:
            yield format_chunk({"content": piece})
        yield format_chunk({}, _get_finish_reason(reply))
        if usage_prompt:
            yield _format_event(header | {"choices": [], "usage": _build_usage(usage_prompt, reply)})
        yield "data: [DONE]\n\n"
    except RequestError as error:
        yield _format_event(error.body)
    finally:
        reply.stop()


def _format_event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _get_finish_reason(reply: Reply) -> str:
    return "length" if reply.future.result() == "length" else "stop"


def _build_usage(prompt: list[int], reply: Reply) -> dict[str, Any]:
    return {
        "prompt_tokens": len(prompt),
        "completion_tokens": reply.token_count,
        "total_tokens": len(prompt) + reply.token_count,
    }

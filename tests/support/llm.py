"""A loopback OpenAI-style server whose answers a test decides. It speaks the Batch API too."""

import asyncio
import json
import math
import time
from dataclasses import dataclass, field
from threading import Thread

from aiohttp import web


@dataclass
class Answer:
    """`content` is the model's text, an object to send as JSON text, or for an error its message."""

    content: object = ""
    status: int = 200
    finish: str = "stop"
    refusal: str | None = None
    error: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    usage: tuple = (100, 50)
    delay: float = 0
    hang_up: bool = False
    extra: dict = field(default_factory=dict)
    """More fields of a completion."""
    raw: object = None
    """The complete response body, if it is not in OpenAI's form."""

    def build_body(self):
        if self.raw is not None:
            return self.raw
        if self.status != 200:
            return {"error": {"message": self.content, **self.error}}
        text = self.content if isinstance(self.content, str) else json.dumps(self.content, ensure_ascii=False)
        message = {"role": "assistant", "content": text, "refusal": self.refusal}
        tokens_in, tokens_out = self.usage
        return {
            "id": "chat",
            "object": "chat.completion",
            "created": 0,
            "model": "loopback",
            "choices": [{"index": 0, "message": message, "finish_reason": self.finish}],
            "usage": {
                "prompt_tokens": tokens_in,
                "completion_tokens": tokens_out,
                "total_tokens": tokens_in + tokens_out,
            },
            **self.extra,
        }


def count_prompt_tokens(body):
    return sum(len(message["content"].encode()) for message in body["messages"]) // 4


def emulate_vllm(answer, context_length):
    """Wrap `answer` in vLLM's checks of the context length."""

    def respond(body):
        max_tokens, prompt_tokens = (
            body.get("max_tokens") or body["max_completion_tokens"],
            count_prompt_tokens(body),
        )
        if max_tokens > context_length:
            message = f"max_tokens={max_tokens} cannot be greater than max_model_len={context_length}."
        elif max_tokens + prompt_tokens > context_length:
            message = (
                f"This model's maximum context length is {context_length} tokens. However, you requested "
                f"{max_tokens} output tokens and your prompt contains at least {prompt_tokens} input tokens."
            )
        else:
            return answer(body)
        return Answer(message, 400, error={"type": "BadRequestError", "code": 400})

    return respond


def emulate_ollama(answer, context_length=4096):
    """Wrap `answer` in Ollama's silent truncation of a long prompt to half of the context."""

    def respond(body):
        tokens = count_prompt_tokens(body)
        tokens = context_length // 2 + 2 if tokens > context_length else tokens
        return Answer(answer(body), usage=(tokens, 5), extra={"system_fingerprint": "fp_ollama"})

    return respond


def emulate_anthropic(answer):
    """Wrap `answer` in Anthropic's rejection of numeric bounds in a schema."""

    def respond(body):
        schema = json.dumps(body.get("response_format"))
        if '"minimum"' in schema or '"maximum"' in schema:
            return Answer("For 'integer' type, properties maximum, minimum are not supported", 400)
        return answer(body)

    return respond


GEMINI_INVALID_KEY = Answer(
    status=400,
    raw=[
        {
            "error": {
                "code": 400,
                "message": "API key not valid. Please pass a valid API key.",
                "status": "INVALID_ARGUMENT",
            }
        }
    ],
)


def forward_as_openrouter(error, status=None):
    """Return a provider's `error` answer as OpenRouter forwards it, which may be with `status` 200."""
    metadata = {"raw": json.dumps(error.build_body()), "provider_name": "Provider"}
    body = {"error": {"message": "Provider returned error", "code": error.status, "metadata": metadata}}
    return Answer(status=status or error.status, raw=body)


class LlmServer:
    """`answer(body)` returns an `Answer`, or just its content."""

    def __init__(self, answer):
        self.answer = answer
        self.bodies = []
        self.headers = []
        self.times = []
        self.in_flight = self.max_in_flight = 0
        self.files, self.batches = {}, {}
        self.batches_wait = False
        self.batch_expires_after = None
        self.max_enqueued_tokens = math.inf

    def __enter__(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_post("/v1/chat/completions", self._complete_chat)
        app.router.add_post("/v1/files", self._upload_file)
        app.router.add_get("/v1/files/{id}/content", self._download_file)
        app.router.add_post("/v1/batches", self._create_batch)
        app.router.add_get("/v1/batches", self._list_batches)
        app.router.add_get("/v1/batches/{id}", self._get_batch)
        self._loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05, handler_cancellation=True)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        self._thread = Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _answer(self, body):
        self.bodies.append(body)
        self.times.append(time.monotonic())
        answer = self.answer(body)
        return answer if isinstance(answer, Answer) else Answer(answer)

    async def _complete_chat(self, request):
        self.headers.append(request.headers.copy())
        answer = self._answer(await request.json())
        self.in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        await asyncio.sleep(answer.delay)
        self.in_flight -= 1
        if answer.hang_up:
            request.transport.abort()
        return web.json_response(answer.build_body(), status=answer.status, headers=answer.headers)

    def _store_file(self, text):
        name = f"file-{len(self.files)}"
        self.files[name] = text
        return name

    async def _upload_file(self, request):
        return web.json_response(
            {"id": self._store_file((await request.post())["file"].file.read().decode())}
        )

    async def _download_file(self, request):
        if request.match_info["id"] not in self.files:
            return web.json_response({"error": {"message": "No such file"}}, status=404)
        return web.Response(text=self.files[request.match_info["id"]])

    async def _create_batch(self, request):
        name = f"batch-{len(self.batches)}"
        self.batches[name] = batch = {"id": name, "status": "in_progress", **await request.json()}
        enqueued = [job for job in self.batches.values() if job["status"] == "in_progress"]
        response = web.json_response(batch)
        lines = (line for job in enqueued for line in self._read_lines(job))
        if sum(count_prompt_tokens(line["body"]) for line in lines) > self.max_enqueued_tokens:
            error = {"code": "token_limit_exceeded", "message": "Enqueued token limit reached."}
            batch.update(status="failed", errors={"object": "list", "data": [error]})
        return response

    def _read_lines(self, batch):
        return [json.loads(line) for line in self.files[batch["input_file_id"]].split("\n") if line]

    async def _list_batches(self, _):
        return web.json_response({"data": list(self.batches.values()), "has_more": False})

    async def _get_batch(self, request):
        batch = self.batches[request.match_info["id"]]
        if batch["status"] == "in_progress" and not self.batches_wait:
            lines = self._read_lines(batch)
            served, self.batch_expires_after = lines[: self.batch_expires_after], None
            results = {"output_file_id": [], "error_file_id": []}
            for line in reversed(served):
                answer = self._answer(line["body"])
                response = {"status_code": answer.status, "body": answer.build_body()}
                file = "output_file_id" if answer.status == 200 else "error_file_id"
                results[file].append(json.dumps({"custom_id": line["custom_id"], "response": response}))
            batch.update(
                {file: self._store_file("\n".join(found)) for file, found in results.items() if found}
            )
            batch["status"] = "completed" if served == lines else "expired"
        return web.json_response(batch)

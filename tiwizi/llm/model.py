"""A served model: its endpoint, its price, and the API key that may be sent to it."""

import os
import re
from pathlib import PureWindowsPath
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, NonNegativeFloat, PlainSerializer, model_validator

from tiwizi.errors import TiwiziError
from tiwizi.recipes import Recipe, is_public_dump
from tiwizi.utils.files import hash_text

OPENAI_URL = "https://api.openai.com/v1"
LOOPBACK_HOSTS = {"localhost", "127.0.0.1", "::1"}
BATCH_DISCOUNT = 0.5


def _validate_url(url: str) -> str:
    # No message repeats the value, which may hold a secret.
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected an HTTP(S) URL such as http://localhost:8080/v1")
    if parts.username or parts.password or parts.query:
        raise ValueError(
            "the URL must contain no credentials or query: name the key's variable in 'api_key_env'"
        )
    return url.rstrip("/").removesuffix("/chat/completions")


def _validate_variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("give the name of an environment variable, such as OPENAI_API_KEY, not the key")
    return name


def _validate_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    for key in parameters.keys() & {"max_tokens", "max_completion_tokens", "n"}:
        raise ValueError(f"'{key}' in parameters would bypass the budget: set the model's max_tokens instead")
    return parameters


def strip_directories(name: str) -> str:
    """Return `name` without local directories. vLLM and llama-server name a model by its path."""
    path = PureWindowsPath(name)  # Accepts both separators.
    return path.name if path.root or name.startswith((".", "~")) or path.suffix == ".gguf" else name


ModelName = Annotated[
    str, PlainSerializer(lambda name, info: strip_directories(name) if is_public_dump(info) else name)
]
Parameters = Annotated[
    dict[str, Any],
    AfterValidator(_validate_parameters),
    PlainSerializer(lambda parameters, info: {} if is_public_dump(info) else parameters),
]
BaseUrl = Annotated[str, AfterValidator(_validate_url)]
KeyVariable = Annotated[str, AfterValidator(_validate_variable_name)]


class Model(Recipe):
    """A model `name` at `base_url`. The string forms `NAME` and `NAME@URL` are accepted too."""

    name: ModelName = Field(min_length=1)
    """The model's name at its endpoint."""
    # Excluded from dumps: a manifest is published, and the URL may be private.
    base_url: BaseUrl | None = Field(default=None, exclude=True)
    """The OpenAI-compatible endpoint; by default, OPENAI_BASE_URL or OpenAI's."""
    api_key_env: KeyVariable | None = Field(default=None, exclude=True)
    """The name of the environment variable that contains the API key."""
    price: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    """US dollars per million input tokens, and per million output tokens."""
    max_tokens: int = Field(default=4096, ge=16)
    """The maximum number of output tokens per call."""
    temperature: float | None = Field(default=None, ge=0, le=2)
    """Overrides the temperature of each request."""
    batch: bool = False
    """Use the Batch API, which costs half and takes up to a day."""
    parameters: Parameters = {}
    """Extra body fields, such as `reasoning_effort`. No manifest records them."""

    @model_validator(mode="before")
    @classmethod
    def _parse_string(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        name, *url = re.split(r"@(?=\w+://)", value, maxsplit=1)
        return {"name": name, "base_url": url[0] if url else None}

    def with_endpoint(self, base_url: str | None, api_key_env: str | None = None) -> Self:
        """Return a copy that uses `base_url` and `api_key_env`, unless this model has a different URL."""
        if self.base_url not in (None, base_url):
            return self
        return self.model_copy(update={"base_url": base_url, "api_key_env": self.api_key_env or api_key_env})

    @property
    def label(self) -> str:
        """The name shown in rows and cards."""
        return strip_directories(self.name)

    @property
    def url(self) -> str:
        return self.base_url or _get_default_url()

    @property
    def deployment_id(self) -> str:
        """Identifies the model at its endpoint in the response cache, without revealing the URL."""
        return f"{self.name} {hash_text(self.url)[:8]}"

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc.rpartition("@")[2]

    @property
    def key_variable(self) -> str | None:
        """The environment variable of the API key. An unknown host gets only that of `api_key_env`."""
        host = urlsplit(self.url).hostname
        if self.api_key_env:
            return self.api_key_env
        if host == "router.huggingface.co":
            return "HF_TOKEN"
        trusted_hosts = {
            *LOOPBACK_HOSTS,
            urlsplit(OPENAI_URL).hostname,
            urlsplit(_get_default_url()).hostname,
        }
        return "OPENAI_API_KEY" if host in trusted_hosts else None

    def get_api_key(self) -> str | None:
        variable = self.key_variable
        key = os.environ.get(variable or "", "").strip()
        if not key and (self.api_key_env or self.url == OPENAI_URL or variable == "HF_TOKEN"):
            raise TiwiziError(f"{self.name} at {self.host} needs a key: set {variable}, or give --base-url")
        if not (key.isascii() and key.isprintable()):
            raise TiwiziError(f"{variable} contains a non-ASCII or control character: copy the key again")
        return key or None

    def compute_cost(self, tokens_in: float, tokens_out: float) -> float | None:
        if self.price is None:
            return None
        dollars = (tokens_in * self.price[0] + tokens_out * self.price[1]) / 1e6
        return dollars * BATCH_DISCOUNT if self.batch else dollars


def _get_default_url() -> str:
    return os.environ.get("OPENAI_BASE_URL", "").rstrip("/") or OPENAI_URL

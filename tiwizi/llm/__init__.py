"""The client for OpenAI-compatible endpoints. It caches every reply, so that no request is billed twice."""

from tiwizi.llm.client import Client
from tiwizi.llm.errors import RunAbortedError
from tiwizi.llm.messages import Reply, Request, quote_as_json
from tiwizi.llm.model import Model

__all__ = ["Client", "Model", "Reply", "Request", "RunAbortedError", "quote_as_json"]

"""`/v1/embeddings`. Each text of a request is one call of its model."""

import base64
import struct
from typing import Annotated, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from edgefleet_agent.api.admission import Admission
from edgefleet_agent.api.open_ai.models import Models
from edgefleet_agent.api.open_ai.protocol import MAX_JSON_BYTES, parse
from edgefleet_agent.api.routes import json_reply
from edgefleet_agent.serving.call import NotServingError, Reply
from edgefleet_agent.serving.wire import File
from edgefleet_common.errors import InputError

MAX_TEXTS = 2048  # As at OpenAI.
_EXAMPLE = '{"model": "NAME", "input": ["a text", "another"]}, with texts and not tokens.'


class _Asked(msgspec.Struct):
    model: str
    input: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_TEXTS)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


class Embeddings:
    def __init__(self, models: Models, admission: Admission) -> None:
        self._models, self._admission = models, admission

    async def create(self, request: Request) -> Response:
        async with self._admission.read(request, MAX_JSON_BYTES) as body:
            asked = parse(body, _Asked, _EXAMPLE)
            texts = [asked.input] if isinstance(asked.input, str) else asked.input
            replies = [await self._embed(asked, text, request) for text in texts]
        if len({it.installed for it in replies}) > 1:  # Their vectors could not be compared.
            raise NotServingError(f"{asked.model} changed its release meanwhile. Try again.")
        tokens = sum(it.answer.tokens for it in replies)
        data = [
            {"object": "embedding", "index": index, "embedding": _vector(asked, it)}
            for index, it in enumerate(replies)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        about = {"model": asked.model, "version": replies[0].installed.version}
        return json_reply({"object": "list", "data": data, **about, "usage": usage})

    async def _embed(self, asked: _Asked, text: str, request: Request) -> Reply:
        with self._admission.receiving(asked.model) as call:
            self._models.require(asked.model, "embedding", "text")
            data = bytearray(msgspec.json.encode({"text": text}))
            reply = await self._admission.ask_with(asked.model, call, request, File(), data)
            if reply.answer.key != "embedding":
                raise InputError(f"{asked.model} gives no embedding. See /v1/models.")
            if asked.dimensions not in (None, size := bytes(reply.body).count(b",") + 1):
                raise InputError(f"{asked.model} gives {size} dimensions, and no other number.")
            return reply


def _vector(asked: _Asked, reply: Reply) -> msgspec.Raw | str:
    if asked.encoding_format != "base64":
        return msgspec.Raw(reply.body)
    values = msgspec.json.decode(reply.body, type=list[float])
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()

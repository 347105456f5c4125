"""`/v1/chat/completions`. The worker reads the chat, and this module only frames its answer."""

import asyncio
import secrets
import time
from contextlib import suppress
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from edgefleet_agent.api.admission import Admission, Body
from edgefleet_agent.api.open_ai.models import Models
from edgefleet_agent.api.open_ai.protocol import MAX_JSON_BYTES, error_fields, parse
from edgefleet_agent.api.routes import json_reply
from edgefleet_agent.serving.call import Call, NotServingError, Reply, outcome_of
from edgefleet_agent.serving.wire import Chat
from edgefleet_common.errors import EdgefleetError
from edgefleet_targets.chat.request import EXAMPLE
from edgefleet_targets.chat.spec import CHAT, GENERATION, Usage

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Asked(msgspec.Struct):
    model: str
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class ChatCompletion(Response):
    """Does all its work as it is sent, so that an error before the first token has its status."""

    def __init__(self, models: Models, admission: Admission, request: Request) -> None:
        self._models, self._admission, self._request = models, admission, request
        self._id, self._created = f"chatcmpl-{secrets.token_hex(12)}", int(time.time())
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._admission.read(self._request, MAX_JSON_BYTES) as body:
            self._asked = asked = parse(body, _Asked, EXAMPLE)
            with self._admission.receiving(asked.model) as call:
                self._models.require(asked.model, GENERATION, CHAT)
                if asked.stream:
                    return await self._stream(call, body, send)
                reply, usage = await self._ask(call, body)
        message = {"role": "assistant", "content": str(reply.body, "utf-8"), "refusal": None}
        whole = self._document("chat.completion", reply, {"message": message}, usage)
        return await json_reply(whole | {"usage": _counts(usage)})(scope, receive, send)

    async def _ask(self, call: Call, body: Body) -> tuple[Reply, Usage]:
        name, chat = self._asked.model, Chat(streams=bool(self._asked.stream))
        reply = await self._admission.ask_with(name, call, self._request, chat, body)
        if (usage := reply.answer.usage) is None or usage.ending == "cancelled":
            raise NotServingError(f"{name} was stopped during its answer.")
        return reply, usage

    async def _stream(self, call: Call, body: Body, send: Send) -> None:
        pieces: asyncio.Queue[Reply | None] = asyncio.Queue()  # A context's worth at most.
        loop = asyncio.get_running_loop()

        def deliver(piece: Reply) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        call.on_result = deliver
        asking = asyncio.ensure_future(self._ask(call, body))
        asking.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while piece := await pieces.get():
                await self._send(send, self._text(piece))
            ending = self._ending(*asking.result())
        except EdgefleetError as error:
            if not self._has_begun:
                raise
            call.outcome = outcome_of(error)
            ending = _event({"error": error_fields(500, error.code, str(error))})
        except BaseException:
            call.is_gone = True
            raise
        await self._send(send, ending, is_last=True)

    async def _send(self, send: Send, events: bytes, *, is_last: bool = False) -> None:
        if not self._has_begun:
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": events, "more_body": not is_last})

    def _text(self, reply: Reply) -> bytes:
        delta = {} if self._has_begun else {"role": "assistant"}
        delta["content"] = str(reply.body, "utf-8")
        return _event(self._document("chat.completion.chunk", reply, {"delta": delta}))

    def _ending(self, reply: Reply, usage: Usage) -> bytes:
        chunk = partial(self._document, "chat.completion.chunk", reply, {"delta": {}}, usage)
        events = [self._text(reply)] if reply.body or not self._has_begun else []
        events.append(_event(chunk()))
        if (options := self._asked.stream_options) and options.include_usage:
            events.append(_event(chunk() | {"choices": [], "usage": _counts(usage)}))
        return b"".join(events) + b"data: [DONE]\n\n"

    def _document(
        self, kind: str, reply: Reply, content: dict[str, object], usage: Usage | None = None
    ) -> dict[str, object]:
        reason = usage and ("stop" if usage.ending in ("finished", "stop_sequence") else "length")
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._asked.model,
            "version": reply.installed.version,
            "system_fingerprint": reply.installed.manifest[:12],
            "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": reason}],
        }


def _counts(usage: Usage) -> dict[str, object]:
    """Leaves out the cached tokens, which would tell a caller how another's prompt began."""
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.tokens,
        "total_tokens": usage.prompt_tokens + usage.tokens,
    }


def _event(document: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(document)

"""Answers a chat in a worker. Its text goes to the caller, and only its figures go further."""

import socket
import time
from contextlib import AbstractContextManager
from typing import Protocol

import msgspec
from msgspec.structs import replace

from edgefleet_agent.serving.wire import Answer, Chat, Partial, send
from edgefleet_common.errors import InputError
from edgefleet_targets.chat.pipeline import ChatPipeline
from edgefleet_targets.inputs.chat import TOKENS
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.programs import CancelledError, Stream
from edgefleet_targets.tensors import Tensors

_PIECE = Partial(Answer(0, 0))


class Reading(Protocol):
    def __call__(self, link: socket.socket, /) -> AbstractContextManager[None]: ...


def answer_chat(
    model: Pipeline,
    chat: Chat,
    data: memoryview,
    link: socket.socket,
    stream: Stream,
    reading: Reading,
) -> tuple[Answer, bytes]:
    """The reply's bytes are the text that no `Partial` has carried."""
    if not isinstance(model, ChatPipeline):
        raise InputError("This model takes no chat. See /v1/models.")
    start, waiting = time.perf_counter(), list[str]()

    def advance() -> None:
        if chat.streams and waiting:
            stream.check()
            send(link, _PIECE, "".join(waiting).encode())
            waiting.clear()
        else:
            stream.advance()

    with reading(link):  # A crash meanwhile is the fault of the chat, or of its JSON schema.
        prepared = model.prepare(request := model.input.decode(data))  # type: ignore[arg-type]
        model.check_schema(request, stream.advance)
    prepare_ms, predictions = 1000 * (time.perf_counter() - start), None

    def on_outputs(outputs: Tensors) -> None:
        nonlocal predictions
        predictions = msgspec.json.encode(model.task.decode(outputs, None))

    prompt = prepared.tensors[TOKENS].tolist()
    listing = on_outputs if chat.with_predictions else None
    _, usage = model.generate(request, prompt, waiting.append, advance, listing)
    if listing and predictions is None:  # A shadow would have nothing to be compared with.
        raise CancelledError("The request was cancelled.")
    computed = max(usage.prompt_tokens - usage.cached_tokens, 1)
    each = usage.writing_ms / (usage.tokens - 1) if usage.tokens > 1 else None
    answer = Answer(
        prepare_ms,
        each or usage.first_token_ms / computed,  # Limits and gates are for one token.
        predictions=predictions,
        samples=max(usage.tokens, 1),
        usage=replace(usage, first_token_ms=usage.first_token_ms + prepare_ms),
    )
    return answer, "".join(waiting).encode()

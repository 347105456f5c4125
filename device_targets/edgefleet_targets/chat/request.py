"""A chat as OpenAI's API writes it. Fields that change nothing in the answer are ignored."""

import codecs
from typing import Annotated, Any, Literal

import msgspec

from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_targets.chat.schemas import for_llama_cpp
from edgefleet_targets.chat.spec import Sampling

MAX_SCHEMA_BYTES = 64 * 1024
EXAMPLE = '{"model": "NAME", "messages": [{"role": "user", "content": "Hello"}]}'

_Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]
_Tokens = Annotated[int, msgspec.Meta(ge=1)]
_Stop = Annotated[str, msgspec.Meta(min_length=1, max_length=1000)]
_TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Part(msgspec.Struct, frozen=True):
    type: str
    text: str = ""


class Message(msgspec.Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | tuple[_Part, ...] | None

    @property
    def text(self) -> str:
        if not isinstance(self.content, tuple):
            return self.content or ""
        if any(it.type != "text" for it in self.content):
            raise InputError("This model takes only text in a message.")
        return "\n".join(it.text for it in self.content)


class _Schema(msgspec.Struct, frozen=True):
    schema: dict[str, Any] = {}


class _Format(msgspec.Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema = _Schema()


class ChatRequest(Sampling, frozen=True, kw_only=True, omit_defaults=True):
    messages: Annotated[tuple[Message, ...], msgspec.Meta(min_length=1, max_length=2000)]
    answer_so_far: str = ""  # Not OpenAI's. The model goes on from it.
    chat_template_kwargs: dict[str, str | bool | int] | None = None  # Nor this, but a usual one.
    max_tokens: _Tokens | None = None
    max_completion_tokens: _Tokens | None = None
    stop: _Stop | Annotated[tuple[_Stop, ...], msgspec.Meta(max_length=16)] | None = None
    seed: int | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[_TokenId, Annotated[float, msgspec.Meta(ge=-100, le=100)]] | None = None
    response_format: _Format | None = None
    n: int | None = None
    logprobs: bool | None = None
    tools: tuple[Any, ...] | None = None
    functions: tuple[Any, ...] | None = None

    @property
    def schema(self) -> dict[str, Any] | None:
        if (wanted := self.response_format) is None or wanted.type == "text":
            return None
        return wanted.json_schema.schema or {"type": "object"}

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop or ()


def read_chat(given: object) -> ChatRequest:
    """Takes a request's body, or a text as the user's one message."""
    if isinstance(given, ChatRequest):
        return given
    if isinstance(given, str):
        return ChatRequest(messages=(Message("user", given),))
    try:
        if isinstance(given, bytes | bytearray | memoryview):
            body = bytes(given).removeprefix(codecs.BOM_UTF8)
            request = msgspec.json.decode(body, type=ChatRequest)
        else:
            request = msgspec.convert(given, ChatRequest, str_keys=True)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{error}. This model takes a chat, such as {EXAMPLE}") from error
    _refuse_unsupported(request)
    return request


def _refuse_unsupported(request: ChatRequest) -> None:
    if request.tools or request.functions:
        raise InputError("This agent calls no tools. Ask for JSON with response_format instead.")
    if request.n not in (None, 1):
        raise InputError("n must be 1. Send a request for each answer.")
    if request.logprobs:
        raise InputError("logprobs is not supported. /predict gives those of the next token.")
    if len(msgspec.json.encode(request.schema)) > MAX_SCHEMA_BYTES:
        raise TooLargeError(f"The JSON schema is past the limit of {MAX_SCHEMA_BYTES >> 10} KiB.")
    try:
        for_llama_cpp(request.schema)
    except RecursionError as error:
        raise InputError("The JSON schema is nested too deeply.") from error

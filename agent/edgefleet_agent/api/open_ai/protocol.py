"""What OpenAI's routes share: their JSON bodies, and the form of their errors."""

import codecs
from typing import TypeVar

import msgspec

from edgefleet_agent.serving.call import UnknownModelError
from edgefleet_common.errors import InputError

T = TypeVar("T")

MAX_JSON_BYTES = 2 * 2**20
_PATHS = ("/v1/audio/", "/v1/chat/", "/v1/embeddings")
_CODES = {UnknownModelError.code: "model_not_found"}


def parse(body: bytes | bytearray | memoryview, kind: type[T], example: str) -> T:
    try:
        return msgspec.json.decode(bytes(body).removeprefix(codecs.BOM_UTF8), type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{error}. Send JSON such as {example}") from error


def has_own_errors(path: str) -> bool:
    return path.startswith(_PATHS)


def error_fields(status: int, code: str, message: str) -> dict[str, str | None]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"message": message, "type": kind, "param": None, "code": _CODES.get(code, code)}

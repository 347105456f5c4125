"""Messages between the supervisor and a worker: a MessagePack header, then raw bytes."""

import socket
import struct

import msgspec

from device_targets.pipeline import Execution

_LENGTHS = struct.Struct("!II")


class Load(msgspec.Struct, frozen=True, tag=True):
    release: str
    target: str
    on_cpu: bool
    threads: int
    check_answers: bool
    measure: bool


class Loaded(msgspec.Struct, frozen=True, tag=True):
    execution: Execution
    milliseconds: float | None  # For one inference, if it was measured.


class Predict(msgspec.Struct, frozen=True, tag=True):
    """The input follows."""


class Answer(msgspec.Struct, frozen=True, tag=True):
    """The predictions follow, as JSON."""

    milliseconds: float  # In the model alone. A large file's decoding is not the model's fault.


class Refusal(msgspec.Struct, frozen=True, tag=True):
    code: str
    message: str


Message = Load | Loaded | Predict | Answer | Refusal
_DECODER: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def send(link: socket.socket, message: Message, payload: bytes = b"") -> None:
    header = msgspec.msgpack.encode(message)
    link.sendall(b"".join([_LENGTHS.pack(len(header), len(payload)), header, payload]))


def receive(link: socket.socket) -> tuple[Message, bytes]:
    """Raises EOFError once the other end has gone."""
    header_length, payload_length = _LENGTHS.unpack(_exactly(link, _LENGTHS.size))
    body = memoryview(_exactly(link, header_length + payload_length))
    return _DECODER.decode(body[:header_length]), bytes(body[header_length:])


def _exactly(link: socket.socket, size: int) -> bytearray:
    buffer = bytearray(size)
    unfilled = memoryview(buffer)
    while unfilled:
        if not (count := link.recv_into(unfilled)):
            raise EOFError
        unfilled = unfilled[count:]
    return buffer

"""Messages between the agent and its child processes: a MessagePack header, then raw bytes.

A worker gets `Load`, and answers `Started` and then `Loaded`. After that:

- `Feed` gets any number of `Stage` and `Partial`, and then one `Answer` or `Refusal`.
- `Open` and `End` get no reply.
- `Cancel` gets none either, but the `Feed` in hand soon gets its `Refusal`.
- `BeginComparison`, `Compare` and `Probe` get an `Answer` or a `Refusal`, perhaps after `Stage`.

A single request is one `Feed`, which opens and ends a session of its own. A worker with several
`lanes` is given that many links after `Loaded`, and each goes on like the first.

A camera's process gets `OpenCamera`. `NextFrame` then gets `Captured` or a `Refusal`, and `Picture`
an `Answer`. Bytes that lie in `SharedMemory` are not sent: its file descriptor is.
"""

import errno
import mmap
import os
import socket
import struct
import weakref
from collections.abc import Sequence
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from edgefleet_ota.messages import Problem
from edgefleet_targets.chat.spec import Usage
from edgefleet_targets.pipeline_spec import Execution, ImageSpec
from edgefleet_targets.rows.spec import RowsSpec, Usual
from edgefleet_targets.sound.spec import AudioSpec
from edgefleet_targets.tasks import Signals, Task, Tuning
from edgefleet_targets.tracking.scene import Overlay
from edgefleet_targets.tracking.tracker import Box

_LENGTHS = struct.Struct("!II?")  # Of the header and the bytes, and whether those are shared.
_SMALL_BYTES = 16 * 1024  # Below this, copying a payload costs less than a second write.

T = TypeVar("T")
MOST_WINDOWS = 20  # Of a camera's sound, in a second.

Payload = bytes | bytearray | memoryview


class Load(msgspec.Struct, frozen=True, tag=True):
    release: str
    target: str
    on_cpu: bool
    threads: int
    check_answers: bool
    measure: bool
    allow_code: bool = False
    unsealed: str | None = None  # The folder in memory for its models, which may still be filling.


class Contract(msgspec.Struct, frozen=True):
    """What a model's callers rely on."""

    signature: bytes  # The source model's inputs and outputs, as the v2 protocol shows them.
    task: str
    input_kind: str
    labels: tuple[str, ...]
    image: ImageSpec | None
    audio: AudioSpec | None = None
    rows: RowsSpec | None = None
    values: tuple[Usual, ...] = ()  # Of a regression.


class Loaded(msgspec.Struct, frozen=True, tag=True):
    execution: Execution
    milliseconds: float | None  # For one inference, if it was measured.
    contract: Contract
    usual_seconds: float = 0  # For one of its known inputs.
    can_cancel: bool = False  # Its program has steps. A lone model's run cannot be stopped.
    can_tune: bool = False  # Its task has classes, and so thresholds.
    may_rewrite: bool = False  # A step may give other labels and boxes than the contract's.
    has_tiles: bool = False
    has_boxes: bool = True
    is_one_class: bool = False
    boxes_cover_all: bool = False
    lanes: int = 1  # How many requests it takes at once.
    runtime_process: int | None = None  # Its id, where the runtime is a process of its own.


class Started(msgspec.Struct, frozen=True, tag=True):
    """The worker runs. A death before this says nothing about its model."""


_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


class RawFrame(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    """A request for predictions. The frame's bytes follow."""

    format: str
    width: _Size
    height: _Size
    stride: _Size | None = None
    yuv: str = "bt601"


class File(msgspec.Struct, frozen=True, tag=True):
    """A request for predictions. A picture, a sound or arrays follow as a file, or JSON."""


class Infer(msgspec.Struct, frozen=True, tag=True):
    """A request of the v2 protocol. Its HTTP body follows."""

    header_length: int | None
    model: str
    with_predictions: bool = False  # For a shadow to compare itself with.


class Chat(msgspec.Struct, frozen=True, tag=True):
    """A request for a generator's whole answer. As a `File`, it would get only the next token."""

    streams: bool = False
    with_predictions: bool = False


class Transcribe(msgspec.Struct, frozen=True, tag=True):
    """As `File`, with what the caller knows of the speech."""

    language: str | None = None
    prompt: str | None = None


Request = RawFrame | File | Infer | Chat | Transcribe


def with_predictions(request: Request) -> Request:
    """The same request, with a reply that a shadow can be compared with."""
    if isinstance(request, Infer | Chat):
        return msgspec.structs.replace(request, with_predictions=True)
    return request


def for_comparing(request: Request) -> Request:
    """Releases are compared on a chat's next token, so neither need write an answer."""
    return File() if isinstance(request, Chat) else request


class BeginComparison(msgspec.Struct, frozen=True, tag=True):
    """Shows a candidate the artifact that it would replace, before any `Compare`."""

    release: str
    target: str
    judge: bool  # Whether to look for faults, or only to measure agreement.
    vouched: bool  # Labels have judged its settings.
    every_input: bool  # Repeats and near ties count too.
    accept_size: bool = False


class Compare(msgspec.Struct, frozen=True, tag=True):
    """Asks a shadow how far it agrees with the predictions that answered a request."""

    request: Request
    predictions: bytes


class Probe(msgspec.Struct, frozen=True, tag=True):
    """Asks a worker whether it still gives its next known answer."""


Question = Request | BeginComparison | Compare | Probe


class Open(msgspec.Struct, frozen=True, tag=True):
    """Begins a session that lasts for many inputs."""

    session: int


class Feed(msgspec.Struct, frozen=True, tag=True):
    """Gives a session one input, whose bytes follow."""

    request: Request
    session: int | None = None  # Without one, the input has a session to itself.
    stream: bool = False  # Whether to send the results before the last.
    tuning: Tuning | None = None


class Cancel(msgspec.Struct, frozen=True, tag=True):
    """Stops the work on the input in hand. Its session stays open."""


class End(msgspec.Struct, frozen=True, tag=True):
    """Ends a session, and frees its state."""

    session: int


class Stage(msgspec.Struct, frozen=True, tag=True):
    """Says whether the worker is reading an input. A crash meanwhile is the fault of the input."""

    reading: bool
    advanced: bool = False  # It has done more of a long input, and so is not late.


class Answer(msgspec.Struct, frozen=True, tag=True):
    """The predictions or the embedding follow as JSON, or the body of a v2 reply."""

    prepare_ms: float
    model_ms: float  # A large file's decoding is not the model's fault.
    signals: Signals = Signals()
    looks: tuple[float, ...] | None = None
    header_length: int | None = None
    predictions: bytes | None = None  # For a shadow, where the body is something else.
    agreement: float | None = None
    labels: tuple[str, str] | None = None  # The old release's one class, and its own.
    in_doubt: bool = False  # The comparison needs more inputs.
    fault: Problem | None = None  # What the comparison has shown to be wrong with it.
    samples: int = 1  # In its batch, or its windows. `model_ms` is for one of them.
    key: str = Task.reply_key  # Of the body, in a reply of /v1.
    sureness: float | None = None
    is_novel: bool = False  # Its input is unlike the builder's data.
    is_one_class: bool = False
    tokens: int = 0  # Of a text.
    usage: Usage | None = None  # Of a chat, whose text follows.


class Partial(msgspec.Struct, frozen=True, tag=True):
    """A result that is not its input's last. Its JSON follows."""

    answer: Answer


class Refusal(msgspec.Struct, frozen=True, tag=True):
    code: str
    message: str
    # Where the model failed on a request: why, in words that hold nothing of the input,
    summary: str = "Its runtime raised an error."
    still_works: bool = False  # and whether it still answers a known input.


class Listening(NamedTuple):
    """How a camera's sound is cut into windows. Lengths are in samples."""

    rate: int = 16_000
    length: int = 16_000
    step: int = 16_000

    @classmethod
    def of(cls, audio: AudioSpec, max_fps: float | None) -> "Listening":
        """`max_fps` is in place of the model's overlap."""
        rate = audio.sample_rate
        step = round(rate / max_fps) if max_fps else audio.step
        return cls(rate, audio.length, max(step, rate // MOST_WINDOWS))


class OpenCamera(msgspec.Struct, frozen=True, tag=True):
    source: str
    options: dict[str, str]
    decoders: tuple[str, ...] = ()  # The board's, to try before software.
    listening: Listening | None = None  # Each frame is then a window of sound, as a WAV file.


class NextFrame(msgspec.Struct, frozen=True, tag=True):
    """Asks a camera's process for its newest frame."""

    period: float  # The least time until the next is asked for.
    tracked: Sequence[Box] | None  # With these, the bytes are wanted only if something has moved.
    may_overwrite: bool  # Nobody holds the last frame's bytes any more.
    fine: bool = False  # Even a small thing's movement counts.


class Captured(msgspec.Struct, frozen=True, tag=True):
    """A camera's frame, with when it was taken. Its bytes follow if it `has_moved`."""

    frame: RawFrame | File
    time: float
    monotonic: float
    decoder: str
    has_moved: bool

    @property
    def size(self) -> tuple[int, int] | None:
        """Its width and height, unless it is sound."""
        return (self.frame.width, self.frame.height) if isinstance(self.frame, RawFrame) else None


class Picture(msgspec.Struct, frozen=True, tag=True):
    """Asks a camera's process for the last frame that it gave, as a JPEG."""

    overlay: Overlay


ToWorker = Load | Open | Feed | Cancel | End | BeginComparison | Compare | Probe
FromWorker = Started | Loaded | Stage | Partial | Answer | Refusal
Message = ToWorker | FromWorker | OpenCamera | NextFrame | Captured | Picture
_DECODER: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class SharedMemory(mmap.mmap):
    """Bytes that several processes see. They are freed when the last lets go of them."""

    descriptor: int

    @classmethod
    def create(cls, size: int) -> "SharedMemory":
        return cls.adopt(os.memfd_create("frame"), size, is_new=True)

    @classmethod
    def adopt(cls, descriptor: int, size: int, *, is_new: bool = False) -> "SharedMemory":
        try:
            if is_new:
                os.ftruncate(descriptor, size)
            memory = cls(descriptor, size, access=mmap.ACCESS_WRITE if is_new else mmap.ACCESS_READ)
        except BaseException:
            os.close(descriptor)
            raise
        memory.descriptor = descriptor
        weakref.finalize(memory, os.close, descriptor)
        return memory


def shared_memory_of(payload: Payload) -> SharedMemory | None:
    owner = payload.obj if isinstance(payload, memoryview) else None
    return owner if isinstance(owner, SharedMemory) else None


def pair() -> tuple[socket.socket, socket.socket]:
    """Makes two linked sockets with room for a frame, so that its sender need not wait."""
    links = socket.socketpair()
    for link in links:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * 2**20)
    return links


def send(link: socket.socket, message: msgspec.Struct, payload: Payload = b"") -> None:
    header, shared = msgspec.msgpack.encode(message), shared_memory_of(payload)
    head = _LENGTHS.pack(len(header), len(payload), shared is not None) + header
    if shared is not None:
        link.sendall(head[socket.send_fds(link, [head], [shared.descriptor]) :])
        return
    for piece in (head + payload,) if len(payload) < _SMALL_BYTES else (head, payload):
        link.sendall(piece)


def receive(link: socket.socket) -> tuple[Message, memoryview]:
    return receive_with(link, _DECODER)


def receive_with(
    link: socket.socket, decoder: "msgspec.msgpack.Decoder[T]"
) -> tuple[T, memoryview]:
    """Raises EOFError once the other end has gone."""
    head, descriptors, _, _ = socket.recv_fds(link, _LENGTHS.size, 1)
    head += _exactly(link, _LENGTHS.size - len(head))
    header_length, payload_length, is_shared = _LENGTHS.unpack(head)
    if is_shared and not descriptors:  # The kernel had no room for it.
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    if is_shared:
        payload = memoryview(SharedMemory.adopt(descriptors[0], payload_length))
        return decoder.decode(_exactly(link, header_length)), payload
    body = _exactly(link, header_length + payload_length)
    return decoder.decode(body[:header_length]), body[header_length:]


def _exactly(link: socket.socket, size: int) -> memoryview:
    unfilled = buffer = memoryview(bytearray(size))
    while unfilled:
        if not (count := link.recv_into(unfilled)):
            raise EOFError
        unfilled = unfilled[count:]
    return buffer

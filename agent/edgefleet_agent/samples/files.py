"""Turns an answered input into the file that a sample holds, unless it is a near-duplicate."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from edgefleet_agent.samples.inspector import Inspector, Look, Looked
from edgefleet_agent.serving.call import Served
from edgefleet_agent.serving.wire import Chat, Infer, Transcribe
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.samples import MAX_INPUT_BYTES
from edgefleet_ota.summary import look_bin

PICTURES = "pictures"
# By where in a file they stand. An input has already been read, so it is one of these.
_SIGNS = (
    (0, b"RIFF", ".wav"), (0, b"fLaC", ".flac"), (0, b"OggS", ".ogg"), (4, b"ftyp", ".m4a"),
    (0, b"ID3", ".mp3"), (0, b"\xff", ".mp3"), (0, b"\x93NUMPY", ".npy"), (0, b"PK\3\4", ".npz"),
    (0, b"FORM", ".aiff"), (0, b"riff", ".w64"), (0, b"\x1aE\xdf\xa3", ".webm"),
)  # fmt: skip


class NotKeptError(EdgefleetError):
    code = "not_kept"


class SampleFile(NamedTuple):
    data: bytes
    suffix: str
    fingerprint: bytes


def as_file(served: Served, kind: str, inspector: Inspector, others: Sequence[bytes]) -> SampleFile:
    """`others` are the fingerprints of the samples that it may repeat."""
    request = served.request
    assert not isinstance(request, Infer | Chat | Transcribe)
    if kind == PICTURES:
        looked, jpeg = inspector.ask(Look(request, b"".join(others)), Looked, served.data)
        file = SampleFile(jpeg or bytes(served.data), looked.suffix, looked.fingerprint)
        is_duplicate = looked.is_duplicate
    else:
        # A stream repeats itself as a fixed camera does. A caller's inputs each stand alone.
        looks = served.reply.answer.looks if served.camera else None
        data = bytes(served.data)
        file = SampleFile(data, _suffix(data), bytes(map(look_bin, looks or ())))
        is_duplicate = bool(looks) and file.fingerprint in others
    if is_duplicate:
        raise NotKeptError("An input that is nearly the same is already kept.")
    if len(file.data) > MAX_INPUT_BYTES:
        raise NotKeptError(f"It is past the limit of {MAX_INPUT_BYTES >> 20} MiB.")
    return file


def _suffix(data: bytes) -> str:
    if data.removeprefix(codecs.BOM_UTF8).lstrip()[:1] in (b"{", b"["):
        return ".json"
    return next((it for at, sign, it in _SIGNS if data.startswith(sign, at)), ".bin")

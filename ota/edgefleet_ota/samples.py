"""Samples: inputs that a device has kept, and how they travel to the server.

A sample is one MessagePack document, which goes up as a file does, or as a line after a field
report. A later label is the same document with a higher revision and no data. The server keeps the
highest revision of each id, so anything may be repeated.
"""

from typing import Annotated

import msgspec

from edgefleet_ota.errors import MalformedError, UnsupportedError
from edgefleet_ota.formats import FORMAT, Count, Name
from edgefleet_ota.messages import Word
from edgefleet_ota.settings.capture import Windows
from edgefleet_ota.transfer.upload import Piece, Stored
from edgefleet_targets.tasks import Prediction

MAX_INPUT_BYTES = 16 * 2**20
MAX_SAMPLE_BYTES = MAX_INPUT_BYTES + 4 * 2**20  # With its answers and its truth.
MAX_PREDICTIONS = 1000

SampleId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
Suffix = Annotated[str, msgspec.Meta(pattern=r"\A\.[a-z0-9]{1,5}\Z")]
Answer = Annotated[tuple[Prediction, ...], msgspec.Meta(max_length=MAX_PREDICTIONS)]
Age = Annotated[float, msgspec.Meta(ge=0)]  # Seconds. A device's clock is not to be trusted.


class OtherAnswer(msgspec.Struct, frozen=True):
    """What a release that disagreed said of the same input."""

    version: Name
    predictions: Answer


class Sample(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    id: SampleId  # The end of its prediction's id.
    revision: Count = 0  # It rises with each label.
    model: Name
    version: Name  # That answered.
    task: Word
    input_kind: Word
    rule: Word
    camera: Name | None = None
    predictions: Answer  # The release's own, whatever thresholds the site has set.
    sureness: float | None = None
    other: OtherAnswer | None = None
    # Empty for an empty scene. Where the task has boxes, a label without one only says that its
    # class is present.
    truth: Answer | None = None
    labelled_by: Word = ""  # As the application says.
    suffix: Suffix  # Of the input as a file.
    limits: tuple[Word, ...] = ()  # What was done to hide parts of it: "regions", "blur".
    data: Annotated[bytes, msgspec.Meta(max_length=MAX_INPUT_BYTES)] | None = None


class SamplePiece(msgspec.Struct, frozen=True):
    """Part of an encoded sample. The first has no data, and only asks how much the server has.

    A device sends one sample at a time. The server, whose clock is right, minds the windows.
    """

    piece: Piece
    model: Name
    age: Age  # Of the sample.
    windows: Windows = ()
    timezone: Word = "UTC"
    format: int = FORMAT


class SampleReply(msgspec.Struct, frozen=True):
    """The whole size means that the sample is safely stored, or was erased and is not wanted.

    After a refusal the device keeps the sample, and asks again later.
    """

    stored: Stored
    day: Count  # Since 1970 in UTC, for limits of bytes a day.
    send_data: bool = False  # It was only a label, for a sample that the server has lost.
    format: int = FORMAT


def parse_sample_piece(payload: bytes) -> SamplePiece:
    """A piece travels as MessagePack, and its reply as JSON."""
    try:
        return msgspec.msgpack.decode(payload, type=SamplePiece)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(f"A piece of a sample is malformed: {error}.") from error


def parse_sample(data: bytes) -> Sample:
    try:
        sample = msgspec.msgpack.decode(data, type=Sample)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(f"The sample is malformed: {error}.") from error
    if sample.format > FORMAT:
        raise UnsupportedError(f"The sample has format {sample.format}. Upgrade Edgefleet.")
    return sample

"""Text as a model's input: its tokens, by the tokenizer in its release."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edgefleet_common.errors import InputError, ModelError, TooLargeError, UnavailableError
from edgefleet_targets.inputs import Input, Port, Prepared
from edgefleet_targets.pipeline_spec import PipelineSpec, TextSpec
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tensors import Tensors

MAX_CHARACTERS = 100_000  # All of a text is tokenised before its end is cut off.
_USAGE = 'This model takes text. Send JSON: {"text": "..."}'


class _Request(msgspec.Struct):
    text: str


def encode_text(text: str) -> bytes:
    """Encodes a text as a request carries it, and as a known answer keeps it."""
    return msgspec.json.encode(_Request(text))


def load_tokenizer(path: Path) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise UnavailableError("A model of text needs Edgefleet's extra `text`.") from error
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # It raises nothing narrower.
        raise ModelError(f"{path.name} is not a tokenizer that can be read: {error}.") from error


class TextInput(Input):
    def __init__(self, spec: PipelineSpec, ports: Sequence[Port], tokenizer: Path | None) -> None:
        super().__init__(spec, ports, tokenizer)
        if spec.text is None or tokenizer is None:
            raise ModelError("A model of text needs a tokenizer.")
        self._text = spec.text
        self._tokenizer = load_tokenizer(tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(spec.text.max_length)
        self._limits = {"ids": self._tokenizer.get_vocab_size(), "mask": 2, "types": 2}

    def decode(self, given: Any, pixel_format: str = "rgb") -> str:
        """Takes a string, or a request's body."""
        if isinstance(given, bytes | bytearray | memoryview):
            try:
                given = msgspec.json.decode(given, type=_Request).text
            except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
                raise InputError(f"{_USAGE} ({error}).") from error
        if not isinstance(given, str):
            raise InputError(_USAGE)
        if len(given) > MAX_CHARACTERS:
            raise TooLargeError(f"The text is past the limit of {MAX_CHARACTERS:,} characters.")
        return given

    def prepare(self, decoded: str) -> Prepared:
        try:
            encoding = self._tokenizer.encode(decoded)
        except TypeError as error:
            raise InputError("The text is not valid Unicode.") from error
        if not encoding.ids:
            raise InputError("The text holds nothing that this model's tokenizer reads.")
        rows = {"ids": encoding.ids, "mask": encoding.attention_mask, "types": encoding.type_ids}
        return self.adopt({name: np.array([rows[role]]) for name, role in self._text.roles.items()})

    def adopt(
        self, inputs: Tensors, geometry: Geometry | None = None, tokens: int | None = None
    ) -> Prepared:
        tokens = tokens or next(iter(inputs.values())).shape[-1]
        padded = pad(inputs, self._text, self.ports[0].artifact.shape[-1])
        return super().adopt(padded, geometry, tokens)

    def check(self, batch: Tensors) -> None:
        """Refuses wrong tokens, because a runtime's error at them would count against the model."""
        if len({value.shape for value in batch.values()}) > 1:
            raise InputError("The inputs must all have one shape.")
        for name, role in self._text.roles.items():
            if batch[name].shape[-1] > self._text.max_length:
                raise InputError(f"This model takes at most {self._text.max_length} tokens.")
            if batch[name].min() < 0 or batch[name].max() >= self._limits[role]:
                raise InputError(f"{name!r} takes numbers from 0 to {self._limits[role] - 1}.")


def pad(inputs: Tensors, spec: TextSpec, length: int) -> Tensors:
    """Pads each input to `length`, where it is shorter."""
    return {
        name: np.pad(
            value,
            [(0, 0)] * (value.ndim - 1) + [(0, max(0, length - value.shape[-1]))],
            constant_values=spec.pad_id if spec.roles[name] == "ids" else 0,
        )
        for name, value in inputs.items()
    }

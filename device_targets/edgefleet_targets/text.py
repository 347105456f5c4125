"""From a text to a model's tokens, by the tokenizer in its release."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edgefleet_common.errors import InputError, ModelError, TooLargeError, UnavailableError
from edgefleet_targets.pipeline_spec import TextSpec
from edgefleet_targets.tensors import Tensors

MAX_CHARACTERS = 100_000  # All of a text is tokenised before its end is cut off.
_USAGE = 'This model takes text. Send JSON: {"text": "..."}'


class _Request(msgspec.Struct):
    text: str


def encode_text(text: str) -> bytes:
    """As a request carries it, and a known answer keeps it."""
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


class TextEncoder:
    def __init__(self, spec: TextSpec, file: Path) -> None:
        self._spec = spec
        self._tokenizer = load_tokenizer(file)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(spec.max_length)
        self._limits = {"ids": self._tokenizer.get_vocab_size(), "mask": 2, "types": 2}

    def __call__(self, given: object) -> Tensors:
        """Of a string, or of a request's body. One row, without padding."""
        try:
            encoding = self._tokenizer.encode(_text_of(given))
        except TypeError as error:
            raise InputError("The text is not valid Unicode.") from error
        if not encoding.ids:
            raise InputError("The text holds nothing that this model's tokenizer reads.")
        rows = {"ids": encoding.ids, "mask": encoding.attention_mask, "types": encoding.type_ids}
        return {name: np.array([rows[role]]) for name, role in self._spec.roles.items()}

    def check(self, inputs: Tensors) -> None:
        """A runtime's error at a caller's own tokens would count against the model."""
        if len({value.shape for value in inputs.values()}) > 1:
            raise InputError("The inputs must all have one shape.")
        for name, role in self._spec.roles.items():
            if inputs[name].shape[-1] > self._spec.max_length:
                raise InputError(f"This model takes at most {self._spec.max_length} tokens.")
            if inputs[name].min() < 0 or inputs[name].max() >= self._limits[role]:
                raise InputError(f"{name!r} takes numbers from 0 to {self._limits[role] - 1}.")


def pad(inputs: Tensors, spec: TextSpec, length: int) -> Tensors:
    """To `length`, where they are shorter."""
    return {
        name: np.pad(
            value,
            [(0, 0)] * (value.ndim - 1) + [(0, max(0, length - value.shape[-1]))],
            constant_values=spec.pad_id if spec.roles[name] == "ids" else 0,
        )
        for name, value in inputs.items()
    }


def _text_of(given: object) -> str:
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

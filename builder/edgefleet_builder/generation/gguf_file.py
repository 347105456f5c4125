"""What a GGUF file says of its model."""

from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np

from edgefleet_common.errors import InputError
from edgefleet_ota.manifest import TensorSpan

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "uint16"}


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    context: int  # The longest that it was trained for.
    cache_bytes: int  # For each token.
    vocabulary: int
    template: str | None
    end_tokens: tuple[int, ...]
    controls: dict[int, str]  # The tokens that are not text.
    spans: tuple[TensorSpan, ...]
    types: dict[str, str]  # Of each matrix.
    weights: int

    @property
    def is_quantised(self) -> bool:
        return any(it not in FLOATS for it in self.types.values())


def open_file(path: Path) -> gguf.GGUFReader:
    try:
        return gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OSError) as error:
        raise InputError(f"{path.name} is not a whole GGUF file: {error}.") from error


def read_facts(path: Path) -> Facts:
    file = open_file(path)

    def value(key: str) -> Any:
        return field.contents() if (field := file.get_field(key)) else None

    def own(key: str) -> Any:
        return value(f"{value('general.architecture')}.{key}")

    if (value("split.count") or 1) > 1:
        raise InputError(f"{path.name} is one of several parts. Join them with llama-gguf-split.")
    tokens, kinds = value("tokenizer.ggml.tokens"), value("tokenizer.ggml.token_type") or ()
    if not (tokens and own("block_count") and own("context_length")):
        raise InputError(f"{path.name} is not a language model with its tokenizer.")
    heads = own("attention.head_count") or 1
    size = own("embedding_length") // max(1, int(np.max(heads)))
    width = (own("attention.key_length") or size) + (own("attention.value_length") or size)
    groups = np.broadcast_to(own("attention.head_count_kv") or heads, own("block_count"))
    ends = (value(f"tokenizer.ggml.{it}_token_id") for it in ("eos", "eot", "eom"))
    return Facts(
        context=own("context_length"),
        cache_bytes=2 * width * int(groups.sum()),
        vocabulary=len(tokens),
        template=value("tokenizer.chat_template"),
        end_tokens=tuple(it for it in ends if it is not None),
        controls={at: tokens[at] for at, it in enumerate(kinds) if it == gguf.TokenType.CONTROL},
        spans=tuple(map(_span, file.tensors)),
        types={it.name: it.tensor_type.name for it in file.tensors if len(it.shape) > 1},
        weights=sum(int(it.n_elements) for it in file.tensors),
    )


def _span(tensor: gguf.ReaderTensor) -> TensorSpan:
    """A quantised tensor counts as bytes, which a fine-tune moves by small steps."""
    kind = FLOATS.get(tensor.tensor_type.name, "uint8")
    length = int(tensor.n_bytes)
    count = length // np.dtype(kind).itemsize
    return TensorSpan(tensor.name, int(tensor.data_offset), length, kind, (count,))

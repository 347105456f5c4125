"""Converts a Transformers checkpoint to GGUF in FP16, without PyTorch."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 - With it, NumPy reads BF16.
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from edgefleet_builder.generation.vocabulary import Json, optional, write_vocabulary
from edgefleet_common.errors import InputError

FAMILIES = {  # By `model_type`.
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma": gguf.MODEL_ARCH.GEMMA,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "phi3": gguf.MODEL_ARCH.PHI3,
}
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
ADVICE = "Convert it with llama.cpp's own script, and give the GGUF file."


def check_family(config: Json, name: str) -> None:
    if config.get("quantization_config"):
        raise InputError(f"The weights of {name} are already quantised. Give the float checkpoint.")
    if (kind := config.get("model_type")) not in FAMILIES:
        raise InputError(f"{name} is of the type {kind}, not {', '.join(FAMILIES)}. {ADVICE}")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, (config := optional(folder / "config.json"))
        check_family(config, folder.name)
        try:
            self.family, self.heads = FAMILIES[config["model_type"]], config["num_attention_heads"]
            self.groups = config.get("num_key_value_heads") or self.heads
            self.head_size = config.get("head_dim") or config["hidden_size"] // self.heads
            self._names = gguf.get_tensor_name_map(self.family, config["num_hidden_layers"])
            rope: Json = config.get("rope_parameters") or config.get("rope_scaling") or {}
            self._rope = config | rope.get("full_attention", rope)
        except (AttributeError, KeyError, TypeError, ZeroDivisionError) as error:
            raise InputError(f"{folder}/config.json is not understood: {error!r}.") from error

    @property
    def files(self) -> list[Path]:
        shards = optional(self.folder / "model.safetensors.index.json").get("weight_map", {})
        names = sorted({Path(it).name for it in shards.values()}) or ["model.safetensors"]
        return [self.folder / it for it in names]

    @property
    def short_context(self) -> int:
        """Up to this length, a model with two ways of placing tokens uses the first. Or else 0."""
        has_two = "long_factor" in self._rope
        return int(self._rope["original_max_position_embeddings"]) if has_two else 0

    def name_of(self, name: str) -> str | None:
        if name == "lm_head.weight":  # Some families have no name for it, as theirs is tied.
            return HEAD
        return self._names.get_name(name, try_suffixes=(".weight", ".bias"))

    def reordered(self, name: str, rows: NDArray[Any]) -> NDArray[Any]:
        """Llama's rotations pair neighbouring rows in GGUF, and halves of a head elsewhere."""
        heads = {"attn_q": self.heads, "attn_k": self.groups}.get(name.split(".")[-2])
        if self.family != gguf.MODEL_ARCH.LLAMA or not heads:
            return rows
        return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    def convert(self, path: Path, *, is_short: bool) -> None:
        """`is_short` says that no chat will be longer than `short_context`."""
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[self.family], use_temp_file=True)
        try:
            self._describe(writer)
            for name, value in self._rope_tensors(writer, is_short):
                writer.add_tensor(name, np.asarray(value, np.float32))
            for name, value in self._tensors():
                writer.add_tensor(name, value)
            write_vocabulary(writer, self.folder, self.config["vocab_size"])
        except (AttributeError, KeyError, TypeError, SafetensorError) as error:
            raise InputError(f"The checkpoint {self.folder} is not understood: {error}.") from error
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def _tensors(self) -> Iterator[tuple[str, NDArray[Any]]]:
        is_gemma = self.config["model_type"].startswith("gemma")
        for file in self.files:
            with safe_open(file, "np") as tensors:
                for own in sorted(tensors.keys()):
                    is_tied = own == "lm_head.weight" and self.is_tied
                    if is_tied or own.endswith(".inv_freq"):
                        continue
                    if (name := self.name_of(own)) is None:
                        raise InputError(f"llama.cpp has no place for the tensor {own}. {ADVICE}")
                    value = self.reordered(name, tensors.get_tensor(own).astype(np.float32))
                    value += is_gemma and name.endswith("norm.weight")
                    if not np.abs(value).max() <= np.finfo(np.float16).max:
                        raise InputError(f"The tensor {own} holds NaN, or is past FP16's range.")
                    yield name, value.astype(np.float16) if value.ndim == 2 else value

    @property
    def is_tied(self) -> bool:
        return bool(self.config.get("tie_word_embeddings", "gemma" in self.config["model_type"]))

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        writer.add_vocab_size(config["vocab_size"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.groups)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
        writer.add_rope_freq_base(self._rope.get("rope_theta", 10_000))
        rotated = self._rope.get("partial_rotary_factor", 1) * self.head_size
        writer.add_rope_dimension_count(int(rotated))
        if config["model_type"] in ("gemma2", "gemma3_text", "phi3"):
            writer.add_sliding_window(config.get("sliding_window") or 0)
        if cap := config.get("attn_logit_softcapping"):
            writer.add_attn_logit_softcapping(cap)
        if cap := config.get("final_logit_softcapping"):
            writer.add_final_logit_softcapping(cap)

    def _rope_tensors(self, writer: gguf.GGUFWriter, is_short: bool) -> Iterator[tuple[str, Any]]:
        """Describes how the model stretches its positions for long chats, if it does."""
        rope = self._rope
        trained = rope.get("original_max_position_embeddings", 0)
        match kind := rope.get("rope_type") or rope.get("type") or "default":
            case "linear":
                writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
                writer.add_rope_scaling_factor(rope["factor"])
            case "llama3":
                steps = np.arange(0, self.head_size, 2) / self.head_size
                turns = trained / (2 * math.pi * rope["rope_theta"] ** steps)
                low, high = rope["low_freq_factor"], rope["high_freq_factor"]
                kept = ((turns - low) / (high - low)).clip(0, 1)
                yield "rope_freqs.weight", 1 / ((1 - kept) / rope["factor"] + kept)
            case "longrope" | "su":
                stretch = max(1, rope["max_position_embeddings"] / trained)
                writer.add_rope_scaling_orig_ctx_len(trained)
                writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(stretch, trained)))
                # llama.cpp chooses by the size of its whole cache, and not by the chat's.
                yield (
                    "rope_factors_long.weight",
                    rope["short_factor" if is_short else "long_factor"],
                )
                yield "rope_factors_short.weight", rope["short_factor"]
            case _ if kind != "default":
                raise InputError(f"Its rope scaling, {kind}, cannot be converted. {ADVICE}")

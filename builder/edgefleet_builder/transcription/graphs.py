"""Whisper as two graphs. The encoder gives the keys and values that the decoder attends to.

They are written here and not exported, so that the decoder has a cache, and holds its largest
matrix once: the tokens' embedding is also its last layer.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from onnx import TensorProto

from edgefleet_builder.transcription.checkpoint import FRAMES_A_POSITION, Config
from edgefleet_builder.transcription.layers import Graph, Storage
from edgefleet_targets.speech.network import FEATURES, MASK, PAST, POSITIONS, PRESENT, TOKENS
from edgefleet_targets.tasks.transcription import LOGITS

Weights = Mapping[str, NDArray[Any]]

BY_HEAD, KEYS_BY_HEAD = [1, 0, 2], [1, 2, 0]  # From positions, heads and their channels.


def write_encoder(config: Config, weights: Weights, storage: Storage, path: Path) -> None:
    graph, length = Graph(weights, storage), config.max_source_positions
    x = graph.input(FEATURES, [1, config.num_mel_bins, FRAMES_A_POSITION * length])
    for name, stride in (("encoder.conv1", 1), ("encoder.conv2", FRAMES_A_POSITION)):
        kernel, bias = graph.floats(f"{name}.weight"), graph.floats(f"{name}.bias")
        x = graph.gelu(graph.node("Conv", x, kernel, bias, pads=[1, 1], strides=[stride]))
    x = graph.node("Transpose", graph.node("Squeeze", x, [0]))
    x = graph.node("Add", x, graph.floats("encoder.embed_positions.weight"))
    attention = _Attention(graph, config.encoder_attention_heads, config.d_model)
    for layer in range(config.encoder_layers):
        name = f"encoder.layers.{layer}.self_attn"
        normal = graph.norm(x, f"{name}_layer_norm")
        x = graph.node("Add", x, attention(normal, name, *attention.keys_and_values(normal, name)))
        x = _feed_forward(graph, x, f"encoder.layers.{layer}")
    x = graph.norm(x, "encoder.layer_norm")
    attention = _Attention(graph, config.decoder_attention_heads, config.d_model)
    for layer in range(config.decoder_layers):
        both = attention.keys_and_values(x, f"decoder.layers.{layer}.encoder_attn")
        for value, (kind, shape) in zip(both, attention.shapes(length).items(), strict=True):
            graph.output(f"sound.{layer}.{kind}", value, shape)
    graph.save(path)


def write_decoder(config: Config, weights: Weights, storage: Storage, path: Path) -> None:
    graph = Graph(weights, storage)
    tokens, positions = (graph.input(it, ["new"], TensorProto.INT64) for it in (TOKENS, POSITIONS))
    mask = graph.input(MASK, ["new", "all"])
    places = graph.node("Gather", graph.floats("decoder.embed_positions.weight"), positions)
    x = graph.node("Add", graph.rows(tokens, "decoder.embed_tokens"), places)
    attention = _Attention(graph, config.decoder_attention_heads, config.d_model)
    for layer in range(config.decoder_layers):
        name = f"decoder.layers.{layer}.self_attn"
        normal, both = graph.norm(x, f"{name}_layer_norm"), []
        new = attention.keys_and_values(normal, name)
        for value, (kind, shape) in zip(new, attention.shapes("past").items(), strict=True):
            past = graph.input(f"{PAST}{layer}.{kind}", shape)
            both.append(graph.node("Concat", past, value, axis=shape.index("past")))
            graph.output(f"{PRESENT}{layer}.{kind}", both[-1], attention.shapes("all")[kind])
        x = graph.node("Add", x, attention(normal, name, both[0], both[1], mask))
        name = f"decoder.layers.{layer}.encoder_attn"
        shapes = attention.shapes(config.max_source_positions)
        keys, values = (graph.input(f"sound.{layer}.{kind}", it) for kind, it in shapes.items())
        x = graph.node("Add", x, attention(graph.norm(x, f"{name}_layer_norm"), name, keys, values))
        x = _feed_forward(graph, x, f"decoder.layers.{layer}")
    last = graph.norm(graph.node("Gather", x, [-1]), "decoder.layer_norm")
    head = "proj_out" if "proj_out.weight" in weights else "decoder.embed_tokens"
    graph.output(LOGITS, graph.linear(last, head), [1, config.vocab_size])
    graph.save(path)


class _Attention:
    def __init__(self, graph: Graph, heads: int, width: int) -> None:
        self._graph, self._heads, self._channels = graph, heads, width // heads

    def __call__(self, x: str, name: str, keys: str, values: str, mask: str = "") -> str:
        graph = self._graph
        queries = graph.node("Mul", graph.linear(x, f"{name}.q_proj"), self._channels**-0.5)
        scores = graph.node("MatMul", self._split(queries, BY_HEAD), keys)
        shares = graph.node("Softmax", graph.node("Add", scores, mask) if mask else scores)
        mixed = graph.node("Transpose", graph.node("MatMul", shares, values), perm=BY_HEAD)
        return graph.linear(graph.node("Reshape", mixed, [0, -1]), f"{name}.out_proj")

    def keys_and_values(self, x: str, name: str) -> tuple[str, str]:
        keys, values = (self._graph.linear(x, f"{name}.{it}_proj") for it in "kv")
        return self._split(keys, KEYS_BY_HEAD), self._split(values, BY_HEAD)

    def shapes(self, length: int | str) -> dict[str, list[int | str]]:
        heads, channels = self._heads, self._channels
        return {"keys": [heads, channels, length], "values": [heads, length, channels]}

    def _split(self, x: str, order: list[int]) -> str:
        by_head = self._graph.node("Reshape", x, [-1, self._heads, self._channels])
        return self._graph.node("Transpose", by_head, perm=order)


def _feed_forward(graph: Graph, x: str, name: str) -> str:
    wide = graph.gelu(graph.linear(graph.norm(x, f"{name}.final_layer_norm"), f"{name}.fc1"))
    return graph.node("Add", x, graph.linear(wide, f"{name}.fc2"))

"""A small transformer that really works: it tells whether a report is calm or alarming."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.builder.models import Graph, write_spec

LABELS = ["calm", "alarm"]
WORDS = (["fine", "steady", "normal", "quiet"], ["smoke", "leak", "hot", "broken"])
FILLERS = [f"part{number}" for number in range(200)]
VOCABULARY = ["[UNK]", "[CLS]", "[PAD]", *WORDS[0], *WORDS[1], *FILLERS]
WIDTH = 64


def sentence(index):
    """Of the class `index % 2`."""
    random = np.random.RandomState(index)
    words = [*random.choice(FILLERS, random.randint(1, 9)), *random.choice(WORDS[index % 2], 2)]
    return " ".join(random.permutation(words))


def write_tokenizer(path):
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(VOCABULARY)}, "[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A", special_tokens=[("[CLS]", 1)]
    )
    tokenizer.enable_padding(pad_id=2, length=40)  # Published files often ask for some.
    tokenizer.save(str(path))


def transformer(task, length="length", positions=None):
    g = Graph(2)
    table = g.random.standard_normal((len(VOCABULARY), WIDTH)) / 2
    table[:, 0] = [-4 * (word in WORDS[0]) + 4 * (word in WORDS[1]) for word in VOCABULARY]
    x = g.add("Gather", "embed", g.constant(table, "table"), "input_ids")
    if positions:
        count = g.add("Shape", "count", "input_ids", start=1)
        x = g.add("Add", "placed", x, g.add("Slice", "places", table[:positions] / 99, [0], count))
    q, k = (g.add("MatMul", name, x, g.weights(WIDTH, WIDTH) / 4) for name in "qk")
    v = g.add("MatMul", "v", x, np.eye(WIDTH) + g.weights(WIDTH, WIDTH) / 20)
    mask = g.add("Cast", "mask", "attention_mask", to=TensorProto.FLOAT)
    barrier = g.add("Mul", "barrier", g.add("Sub", "padding", mask, 1.0), 1e4)
    scores = g.add("MatMul", "scores", q, g.add("Transpose", "k.T", k, perm=[0, 2, 1]))
    scores = g.add("Add", "masked", scores, g.add("Unsqueeze", "row", barrier, [1]))
    x = g.add("Add", "mixed", x, g.add("MatMul", "attend", g.add("Softmax", "shares", scores), v))
    if task == "embedding":
        name, shape = g.add("MatMul", "states", x, g.weights(WIDTH, WIDTH)), [length, WIDTH]
    else:
        head = np.outer([-3, 3], np.eye(WIDTH)[0])
        first = g.add("Gather", "first", x, 0, axis=1)
        name, shape = g.add("Gemm", "logits", first, head, np.zeros(2), transB=1), [2]
    tokens = {"input_ids": ["batch", length], "attention_mask": ["batch", length]}
    model = g.model(tokens, {name: ["batch", *shape]})
    for value in model.graph.input:
        value.type.tensor_type.elem_type = TensorProto.INT64
    return model


def text_project(folder: Path, task, length="length", **changes):
    onnx.save(transformer(task, length), folder / "model.onnx")
    write_tokenizer(folder / "tokenizer.json")
    (folder / "labels.txt").write_text("\n".join(LABELS))
    (folder / "calibration.txt").write_text("\n".join(map(sentence, range(100, 140))))
    rows = (f"{sentence(index)},{LABELS[index % 2]}\n" for index in range(80))
    (folder / "evaluation.csv").write_text("text,label\n" + "".join(rows))
    table = {
        "labels": "labels.txt",
        "text": {"max_length": 16},
        "data": {"calibration": "calibration.txt", "evaluation": "evaluation.csv"},
        "budget": {"max_drop": 5},
    }
    return write_spec(folder / "model.toml", task=task, **table | changes)

"""Inputs that hold nothing of the user's. The same model always gets the same ones."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from builder.data.samples import Dataset, Sample
from device_targets.arrays import encode_arrays
from device_targets.pipeline import PipelineSpec
from device_targets.tensors import TensorInfo
from device_targets.text import encode_text, load_tokenizer

SIDE = 256


def synthetic_dataset(spec: PipelineSpec, count: int, tokenizer: Path | None) -> Dataset:
    make: Callable[[int], bytes]
    if tokenizer:
        make, suffix = partial(_words, load_tokenizer(tokenizer)), "json"
    else:
        make, suffix = (
            (_picture, "png") if spec.image else (partial(_tensors, spec.sample_inputs), "npz")
        )
    samples = [Sample(f"synthetic-{seed}.{suffix}", partial(make, seed)) for seed in range(count)]
    return Dataset(Path("synthetic inputs"), samples)


def _words(tokenizer: Any, seed: int) -> bytes:
    random = np.random.RandomState(seed)
    ids = random.randint(tokenizer.get_vocab_size(), size=random.randint(6, 24))
    return encode_text(tokenizer.decode(ids.tolist()))


def _picture(seed: int) -> bytes:
    """Bold shapes in strong colours, in which models see balls, kites, flags and signs."""
    random = np.random.RandomState(seed)  # NumPy keeps this generator's numbers fixed for good.

    def colour() -> tuple[int, ...]:
        return tuple(int(255 * level) for level in random.beta(0.5, 0.5, 3))

    picture = Image.new("RGB", (SIDE, SIDE), colour())
    draw = ImageDraw.Draw(picture)
    palette = [colour() for _ in range(3)]
    for _ in range(random.randint(1, 5)):
        x, y = (int(at) for at in random.randint(SIDE // 4, SIDE * 3 // 4, 2))
        radius, rings, corners = (random.randint(*r) for r in ((30, 110), (1, 7), (3, 13)))
        turn = random.randint(360)
        for ring in range(rings):
            size, fill = radius * (rings - ring) / rings, palette[ring % 3]
            if corners > 8:
                draw.ellipse((x - size, y - size, x + size, y + size), fill)
            else:
                draw.regular_polygon((x, y, size), corners, turn, fill)
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def _tensors(inputs: tuple[TensorInfo, ...], seed: int) -> bytes:
    random = np.random.RandomState(seed)
    tensors = {}
    for info in inputs:
        noise = random.standard_normal(info.least_shape) * random.uniform(0.2, 2)
        if info.quantisation:
            tensors[info.name] = info.from_real(noise * 32 * info.quantisation.scale)
        elif np.dtype(info.dtype).kind == "f":
            tensors[info.name] = noise.round(2).astype(info.dtype)
        else:  # Perhaps an index or a mask, for which only these two are surely valid.
            tensors[info.name] = np.asarray(noise > 0, info.dtype)
    return encode_arrays(tensors)

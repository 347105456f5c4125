"""Draws lit objects and patterns, in which models see balls, eggs, signs and fabrics.

Models are unsure about flat shapes and noise, and quantisation changes an unsure answer.
"""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import RandomState  # NumPy keeps this generator's numbers fixed for good.
from numpy.typing import NDArray
from PIL import Image

LONGEST_SIDE = 256
JPEG_QUALITY = 75

Plane = NDArray[Any]


def draw_picture(size: tuple[int, int], seeds: Sequence[int]) -> bytes:
    """Draws a picture. The first seed gives the background, and each further one an object."""
    height, width = (max(1, side * LONGEST_SIDE // max(*size, LONGEST_SIDE)) for side in size)
    unit = np.sqrt(height * width)
    y, x = ((np.indices((height, width)).T - [height / 2, width / 2]).T / unit).astype(np.float32)
    random = RandomState(seeds[0])
    clouds, theme = _clouds(random, height, width), _colour(random)
    ground = _pattern(random, x, y, clouds) if random.rand() < 0.2 else _colour(random) / 2 + 60
    pixels = ground * (1 + 0.15 * clouds)
    for seed in seeds[1:]:
        pixels = _add_object(RandomState(seed), pixels, x, y, clouds, theme)
    return smallest_file(Image.fromarray(pixels.clip(0, 255).astype(np.uint8).transpose(1, 2, 0)))


def smallest_file(picture: Image.Image) -> bytes:
    """Encodes a picture as JPEG or PNG. Only pixels are written, so no metadata leaves."""
    jpeg, png = io.BytesIO(), io.BytesIO()
    picture.save(jpeg, "JPEG", quality=JPEG_QUALITY, optimize=True)
    if max(picture.size) > LONGEST_SIDE / 4:  # A JPEG's header alone outweighs a tiny PNG.
        return jpeg.getvalue()
    picture.save(png, "PNG")
    return min(png.getvalue(), jpeg.getvalue(), key=len)


def _add_object(
    random: RandomState, pixels: Plane, x: Plane, y: Plane, clouds: Plane, theme: Plane
) -> Plane:
    """Adds a ball or a rounded block, with its shadow."""
    left, top = random.uniform(-0.3, 0.3, 2).tolist()
    radius, stretch = random.uniform(0.08, 0.34), (1, 1, 1, 0.5, 2)[random.randint(5)]
    u, v = (x - left) / radius, (y - top) / (radius * stretch)
    reach = u * u + v * v if random.rand() < 0.8 else np.square(u * u * u) + np.square(v * v * v)
    light = (0.75 * np.sqrt(np.maximum(1 - reach, 0)) - 0.4 * u - 0.5 * v).clip(0, 1)
    kind = random.rand()
    paint = theme if kind < 0.5 else _colour(random)
    if kind > 0.8:
        paint = _pattern(random, u / 3, v / 3, clouds)
    surface = paint * (0.35 + 0.65 * light) + 90 * np.exp(30 * (light - 1))
    shadow = 1 - 0.5 / (1 + np.square(np.square((u - 0.3) ** 2 + (v - 0.5) ** 2)))
    cover = ((1 - reach) * 85 * radius).clip(0, 1)
    painted: Plane = pixels * (shadow * (1 - cover)) + surface * cover
    return painted


def _pattern(random: RandomState, x: Plane, y: Plane, clouds: Plane) -> Plane:
    """Draws stripes, checks or a honeycomb, in two colours."""
    count, turn, pace = random.randint(1, 4), random.uniform(0, 3), random.uniform(20, 90)
    angles = turn + np.pi * np.arange(count) / count * (2 if count == 3 else 1)
    bend = (0, 0.01, 0.03)[random.randint(3)] * clouds
    waves = [np.cos(pace * (x * float(np.cos(a)) + y * float(np.sin(a)) + bend)) for a in angles]
    share = np.clip(0.5 + 2 * (sum(waves) / count - random.uniform(-0.4, 0.4)), 0, 1)
    mixed: Plane = share * _colour(random) + (1 - share) * _colour(random)
    return mixed


def _clouds(random: RandomState, height: int, width: int) -> Plane:
    """Draws uneven light, with a deviation of about 1."""
    total = np.zeros((height, width), np.float32)
    for cells in (2, 4, 8, 16, 48):
        coarse = Image.fromarray(random.uniform(-2.3, 2.3, (cells, cells)).astype(np.float32))
        total += np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC)) / cells**0.6
    return total


def _colour(random: RandomState) -> Plane:
    return (255 * random.beta(0.8, 0.8, (3, 1, 1))).astype(np.float32)

"""Draws people as jointed dolls, in which models of poses find keypoints."""

from collections.abc import Sequence

import numpy as np
from numpy.random import RandomState
from PIL import Image, ImageDraw

from edgefleet_builder.known_answers.pictures import LONGEST_SIDE, draw_picture, smallest_file

FINENESS = 3  # It is drawn this much larger, so that its edges come out smooth.
SKINS = ((241, 194, 165), (224, 172, 135), (198, 134, 96), (141, 92, 60))

Colour = tuple[int, ...]


def draw_figure(size: tuple[int, int], seeds: Sequence[int]) -> bytes:
    """Draws one doll. The first seed gives the background, and the others the doll.

    Some seeds give lit objects instead, for models of other things than people.
    """
    if seeds[0] % 3 == 0:
        return draw_picture(size, seeds)
    height, width = (max(1, side * LONGEST_SIDE // max(*size, LONGEST_SIDE)) for side in size)
    scene, random = RandomState(seeds[0]), RandomState(seeds[1:])
    ground = (scene.uniform(30, 225, 3) + scene.uniform(-30, 30, (3, 3, 3))).astype(np.uint8)
    picture = Image.fromarray(ground).resize((width * FINENESS, height * FINENESS))
    tall = min(picture.height, 1.5 * picture.width) * random.uniform(0.6, 0.92)
    centre = complex(random.uniform(0.35, 0.65) * picture.width, picture.height / 2)
    _Doll(picture, centre, tall * np.exp(1j * random.uniform(-0.15, 0.15))).draw(random)
    return smallest_file(picture.resize((width, height), Image.Resampling.LANCZOS))


class _Doll:
    """Places are complex numbers, from its hips and in units of its height."""

    def __init__(self, picture: Image.Image, hips: complex, unit: complex) -> None:
        self._pen, self._hips, self._unit = ImageDraw.Draw(picture), hips, unit

    def draw(self, random: RandomState) -> None:
        skin = SKINS[random.randint(len(SKINS))]
        shirt, trousers, hair = (tuple(random.randint(most, size=3)) for most in (256, 130, 50))
        for side in (1, -1):
            hip, spread = side * 0.05, random.uniform(0, 0.45)
            knee = hip + 0.24j * np.exp(-1j * side * spread)
            ankle = knee + 0.23j * np.exp(-1j * side * (spread - random.uniform(0, 0.4)))
            self._limb(hip, knee, 0.05, 0.036, trousers)
            self._limb(knee, ankle, 0.036, 0.025, trousers)
            self._limb(ankle + 0.015j, ankle + side * 0.04 + 0.03j, 0.022, 0.018, hair)
        self._limb(-0.38j, -0.3j, 0.024, 0.028, skin)
        for side in (1, -1):
            self._limb(side * 0.04 - 0.26j, side * 0.03 - 0.05j, 0.06, 0.058, shirt)
        for side in (1, -1):
            shoulder, lift = side * 0.1 - 0.28j, random.uniform(0.15, 1.9)
            elbow = shoulder + 0.16j * np.exp(-1j * side * lift)
            wrist = elbow + 0.14j * np.exp(-1j * side * (lift + random.uniform(-0.5, 1.3)))
            self._limb(elbow, wrist, 0.025, 0.017, skin)
            self._limb(wrist, wrist + (wrist - elbow) / 4, 0.02, 0.018, skin)
            self._limb(shoulder, elbow, 0.036, 0.028, shirt)
        self._limb(-0.435j, -0.41j, 0.056, 0.054, hair)
        self._limb(-0.415j, -0.38j, 0.047, 0.04, skin)
        for side in (1, -1):
            self._limb(side * 0.016 - 0.412j, side * 0.024 - 0.412j, 0.006, 0.006, hair)
        self._limb(-0.405j, -0.388j, 0.003, 0.007, tuple(it * 3 // 4 for it in skin))
        self._limb(-0.012 - 0.367j, 0.012 - 0.367j, 0.005, 0.005, (150, 60, 60))

    def _limb(self, start: complex, end: complex, first: float, last: float, paint: Colour) -> None:
        """Draws a rounded cone between two radii, lighter along its middle."""
        for share, light in ((1, 0.8), (0.8, 0.92), (0.5, 1)):
            for step in np.linspace(0, 1, 24):
                at = self._hips + self._unit * (start + (end - start) * step)
                radius = share * abs(self._unit) * (first + (last - first) * step)
                box = at.real - radius, at.imag - radius, at.real + radius, at.imag + radius
                self._pen.ellipse(box, tuple(int(it * light) for it in paint))

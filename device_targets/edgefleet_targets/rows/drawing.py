"""Draws readings: a lane for each column, with a band behind it for its usual range."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from edgefleet_targets.drawing import COLOURS
from edgefleet_targets.rows.spec import USUAL_DEVIATIONS, Usual

WIDTH, NAMES, MARGIN, CAPTION = 640, 170, 8, 28
MOST_LANES, LETTERS = 16, 14
BACKGROUND, LANE, BAND, FLAG = "#14181d", "#20262e", "#33414f", "#6b2430"


def draw_readings(
    names: Sequence[str],
    table: NDArray[Any],
    usual: Sequence[Usual | None] = (),
    flagged: Sequence[int] = (),
) -> Image.Image:
    """One row becomes a gauge for each column, and more become lines. NaN is left out.

    The `flagged` rows are marked in red.
    """
    names, is_gauge = names[:MOST_LANES], len(table) == 1
    height = 26 if is_gauge else 64
    image = Image.new("RGB", (WIDTH, height * len(names) + MARGIN + CAPTION), BACKGROUND)
    pen, left, right = ImageDraw.Draw(image), NAMES, WIDTH - MARGIN
    across = np.linspace(left, right, len(table))
    for lane, name in enumerate(names):
        values, colour = table[:, lane], COLOURS[lane % len(COLOURS)]
        top, bottom = MARGIN + lane * height, MARGIN + (lane + 1) * height - 6
        known, band = np.isfinite(values), _band(usual[lane] if lane < len(usual) else None)
        low, high = min([*band, values[known].min()]), max([*band, values[known].max()])
        ends = (
            (low - (high - low) / 10, high + (high - low) / 10)
            if high > low
            else (low - 1, low + 1)
        )
        places = np.interp([*band, *values], ends, (left, right) if is_gauge else (bottom, top))
        edges, places = places[: len(band)].tolist(), places[len(band) :]
        pen.rectangle((left, top, right, bottom), LANE)
        if edges:
            a, b = sorted(edges)
            pen.rectangle((a, top, b, bottom) if is_gauge else (left, a, right, b), BAND)
        if is_gauge:
            pen.rectangle((places[0] - 2, top, places[0] + 2, bottom), colour)
            text = f"{_short(name, 13)}  {_number(values[0])}"
        else:
            for x in set(across[list(flagged)].round().tolist()):
                pen.line((x, top, x, bottom), FLAG, 3)
            pen.line(np.column_stack([across, places])[known].ravel().tolist(), colour)
            least, most = values[known].min(), values[known].max()
            text = f"{_short(name, 20)}\n{_number(least)} to {_number(most)}"
        pen.text((MARGIN, top + 2), text, colour, font_size=LETTERS)
    return image


def _band(usual: Usual | None) -> list[float]:
    if usual is None:
        return []
    return [usual.centre + side * USUAL_DEVIATIONS * usual.spread for side in (-1, 1)]


def _number(value: float) -> str:
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e8 else f"{value:.4g}"


def _short(name: str, most: int) -> str:
    name = " ".join(name.split())
    return name if len(name) <= most else f"{name[: most - 2]}.."

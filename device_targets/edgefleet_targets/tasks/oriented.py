"""Arithmetic on oriented boxes. Each is four corners of x and y, in order around it.

Overlap is ProbIoU, by which Ultralytics suppresses and scores: each box stands for the Gaussian
with its centre and spread, and the overlap is 1 less the Hellinger distance between two.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_targets.tasks.boxes import Floats

EPSILON = 1e-7
SUPPRESSED_AT_ONCE = 256
_SIGNS = np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)], np.float32) / 2


def from_angles(centres: Floats, sizes: Floats, angles: Floats) -> Floats:
    """Angles are in radians, clockwise as a picture is seen."""
    cos, sin = np.cos(angles), np.sin(angles)
    sides = np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2) * sizes[:, :, None]
    corners: Floats = centres[:, None] + _SIGNS @ sides
    return corners


def upright_boxes(points: Floats) -> Floats:
    """The x1, y1, x2, y2 around each set of points."""
    return np.concatenate([points.min(axis=-2), points.max(axis=-2)], axis=-1)


def smallest_box(points: Floats) -> Floats:
    """The rectangle of least area around some points. One of its sides lies along their hull."""
    hull = _hull(points)
    edges = np.roll(hull, -1, axis=0) - hull
    angles = np.arctan2(edges[:, 1], edges[:, 0])
    axes = np.stack([np.cos(angles), np.sin(angles), -np.sin(angles), np.cos(angles)], axis=1)
    along = axes.reshape(-1, 2, 2) @ hull.T
    low, high = along.min(axis=2), along.max(axis=2)
    best = int((high - low).prod(axis=1).argmin())
    centre = (low + high)[best] / 2 @ axes[best].reshape(2, 2)
    corners: Floats = from_angles(centre[None], (high - low)[best, None], angles[best, None])[0]
    return corners


def overlap(a: Floats, b: Floats) -> Floats:
    """The overlap of each box with its counterpart. The axes before the corners broadcast."""
    return _gaussian_overlap(_gaussians(a), _gaussians(b))


def closeness(a: Floats, b: Floats) -> Floats:
    """Like `overlap`, and also low for a square that is turned, whose Gaussian stays the same."""
    gaps = np.linalg.norm(a[..., :, None, :] - b[..., None, :, :], axis=-1).min(axis=-1)
    diagonal = np.linalg.norm(a[..., 0, :] - a[..., 2, :], axis=-1)
    return np.asarray(np.minimum(overlap(a, b), 1 - gaps.mean(axis=-1) / (diagonal + 1)).clip(0))


def suppress(corners: Floats, classes: NDArray[Any], threshold: float, limit: int) -> list[int]:
    """Drops each box that a better one of its class overlaps, even if that one is dropped too.

    The boxes come best first. Only pairs that lie near enough to overlap so much are measured.
    """
    x, y, xx, yy, _ = shapes = _gaussians(corners)
    reach = -4 * math.log(max(1 - (1 - threshold) ** 2, EPSILON))
    kept: list[int] = []
    for start in range(0, len(corners), SUPPRESSED_AT_ONCE):
        now, end = slice(start, start + SUPPRESSED_AT_ONCE), start + SUPPRESSED_AT_ONCE
        is_near = np.square(x[now, None] - x[:end]) <= reach * (xx[now, None] + xx[:end])
        later, better = np.nonzero(
            np.tril(is_near & (classes[now, None] == classes[:end]), start - 1)
        )
        later += start
        near = np.square(y[later] - y[better]) <= reach * (yy[later] + yy[better])
        later, better = later[near], better[near]
        is_kept = np.ones(len(is_near), bool)
        is_beaten = _gaussian_overlap(shapes[:, better], shapes[:, later]) > threshold
        is_kept[later[is_beaten] - start] = False
        kept += (start + np.flatnonzero(is_kept)).tolist()
        if len(kept) >= limit:
            break
    return kept[:limit]


def _gaussians(corners: Floats) -> Floats:
    """The centre's x and y, their variances, and their covariance, along the first axis."""
    x, y = np.moveaxis(np.asarray(corners, np.float64), (-1, -2), (0, 1))
    ux, uy, vx, vy = x[1] - x[0], y[1] - y[0], x[2] - x[1], y[2] - y[1]
    spread = (ux * ux + vx * vx) / 12, (uy * uy + vy * vy) / 12, (ux * uy + vx * vy) / 12
    return np.stack([(x[0] + x[2]) / 2, (y[0] + y[2]) / 2, *spread])


def _gaussian_overlap(a: Floats, b: Floats) -> Floats:
    dx, dy, xx, yy, xy = a[0] - b[0], a[1] - b[1], a[2] + b[2], a[3] + b[3], a[4] + b[4]
    joint = np.maximum(xx * yy - xy * xy, 0)
    own = np.sqrt(np.maximum(a[2] * a[3] - a[4] ** 2, 0) * np.maximum(b[2] * b[3] - b[4] ** 2, 0))
    apart = (xx * dy * dy + yy * dx * dx - 2 * xy * dx * dy) / (4 * joint + EPSILON)
    bhattacharyya = apart + np.log(joint / (4 * own + EPSILON) + EPSILON) / 2
    return np.asarray(1 - np.sqrt(-np.expm1(-np.maximum(bhattacharyya, 0))))


def _hull(points: Floats) -> Floats:
    """The convex hull, by Andrew's monotone chain."""
    ordered = [complex(*it) for it in sorted(points.tolist())]
    hull: list[complex] = []
    for side in (ordered, ordered[::-1]):
        chain: list[complex] = []
        for it in side:
            while (
                len(chain) > 1
                and ((chain[-1] - chain[-2]).conjugate() * (it - chain[-2])).imag <= 0
            ):
                chain.pop()
            chain.append(it)
        hull += chain[:-1] or chain
    return np.array([(it.real, it.imag) for it in hull])

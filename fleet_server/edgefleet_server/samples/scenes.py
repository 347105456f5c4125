"""Gives each new sample a scene, and so a split that never changes.

A picture joins the scene of the stored one that is most like it, from any device. Other inputs
share a scene only if their bytes are the same.
"""

from typing import Any

import numpy as np
from sqlmodel import col, select

from edgefleet_server.domain.sketches import Sketches, centred
from edgefleet_server.fleet import Work
from edgefleet_server.store.tables.samples import SampleContent, StoredSample
from edgefleet_targets.likeness import duplicates, same_scene

SPLITS = {"train": 0.70, "validation": 0.85, "test": 1.0}  # Where each one's share of scenes ends.
CANDIDATES = 200
READ_AT_ONCE = 5000

_JOINED = col(SampleContent.number) == col(StoredSample.number)


def split_of(scene: str) -> str:
    place = int(scene, 16) / 16 ** len(scene)
    return next(name for name, end in SPLITS.items() if place <= end)


def scene_of(
    work: Work, sketches: Sketches, model: str, sha256: str, fingerprint: bytes | None
) -> str:
    """Finds a new sample's scene. Call it within `SampleFiles.changing`."""
    twins = select(SampleContent.number).where(SampleContent.sha256 == sha256)
    same = select(StoredSample.model, StoredSample.scene).where(col(StoredSample.number).in_(twins))
    if scene := dict(work.db.exec(same.distinct()).all()).get(model):
        return scene
    if fingerprint and (near := _candidates(work, sketches, model, fingerprint)):
        others = b"".join(it.fingerprint for it in near)
        if (alike := same_scene(fingerprint, others)).any():
            rows, own = centred(others), centred(fingerprint)[0]
            likeness = rows @ own / (np.linalg.norm(rows, axis=1) * np.linalg.norm(own) + 1e-6)
            rank = likeness + 4 * alike + 4 * duplicates(fingerprint, others)
            return str(near[int(rank.argmax())].scene)
    return sha256[:16]


def _candidates(work: Work, sketches: Sketches, model: str, fingerprint: bytes) -> list[Any]:
    query: Any = select(StoredSample.number, SampleContent.fingerprint, StoredSample.scene).where(
        _JOINED, col(SampleContent.fingerprint).is_not(None)
    )
    newer = query.where(StoredSample.model == model).order_by(col(StoredSample.number))
    while rows := work.db.exec(
        newer.where(StoredSample.number > sketches.through).limit(READ_AT_ONCE)
    ).all():
        sketches.add([it.number for it in rows], b"".join(it.fingerprint for it in rows))
    while True:
        numbers = sketches.nearest(fingerprint, CANDIDATES)
        rows = work.db.exec(query.where(col(StoredSample.number).in_(numbers))).all()
        if len(rows) == len(numbers):
            return list(rows)
        # Some were deleted, perhaps by another replica.
        stored = work.db.exec(select(StoredSample.number).where(StoredSample.model == model))
        sketches.keep_only(stored.all())

"""Gives each new sample a scene, and so a split that never changes.

A picture joins the scene of the stored one that is most like it, from any device, and another input
that of its copy. Failing that, what one camera or microphone took at one moment is a scene.
"""

import numpy as np
from sqlmodel import col, select

from edgefleet_ota.formats import digest_of
from edgefleet_ota.samples import Sample
from edgefleet_server.domain.sketches import Sketches, centred
from edgefleet_server.fleet import Work
from edgefleet_server.samples import contents
from edgefleet_server.store.tables.samples import SealedSample, StoredSample
from edgefleet_targets.likeness import duplicates, same_scene

SPLITS = {"train": 0.70, "validation": 0.85, "test": 1.0}  # Where each one's share of scenes ends.
CANDIDATES = 200
READ_AT_ONCE = 5000
CAMERA_SECONDS, MICROPHONE_SECONDS = (
    10,
    60,
)  # Of a moment. Windows of sound may be long, and overlap.


def split_of(scene: str) -> str:
    place = int(scene, 16) / 16 ** len(scene)
    return next(name for name, end in SPLITS.items() if place <= end)


def moment_of(device: str, sample: Sample, taken: float) -> str | None:
    """None for a caller's inputs, which each stand alone."""
    seconds = MICROPHONE_SECONDS if sample.input_kind == "sound" else CAMERA_SECONDS
    return sample.camera and digest_of(f"{device} {sample.camera} {taken // seconds}".encode())[:16]


def scene_of(
    work: Work, sketches: Sketches, model: str, sha256: str, fingerprint: bytes | None
) -> str | None:
    """Finds the scene of a stored sample that is like it. Call it within `SampleFiles.changing`."""
    twins = select(SealedSample.number).where(SealedSample.sha256 == sha256)
    same = select(StoredSample.model, StoredSample.scene).where(col(StoredSample.number).in_(twins))
    if scene := dict(work.db.exec(same.distinct()).all()).get(model):
        return scene
    if fingerprint and (near := _candidates(work, sketches, model, fingerprint)):
        _, scenes, prints = zip(*near, strict=True)
        if (alike := same_scene(fingerprint, others := b"".join(prints))).any():
            rows, own = centred(others), centred(fingerprint)[0]
            likeness = rows @ own / (np.linalg.norm(rows, axis=1) * np.linalg.norm(own) + 1e-6)
            rank = likeness + 4 * alike + 4 * duplicates(fingerprint, others)
            return str(scenes[int(rank.argmax())])
    return None


def _candidates(
    work: Work, sketches: Sketches, model: str, fingerprint: bytes
) -> list[tuple[int, str, bytes]]:
    number, of_model = col(StoredSample.number), StoredSample.model == model
    while new := contents.fingerprints(
        work, of_model, number > sketches.through, most=READ_AT_ONCE
    ):
        sketches.add([it[0] for it in new], b"".join(it[2] for it in new))
    while True:
        wanted = sketches.nearest(fingerprint, CANDIDATES)
        found = contents.fingerprints(work, number.in_(wanted), most=CANDIDATES)
        if len(found) == len(wanted):
            return found
        # Some were deleted, perhaps by another replica.
        sketches.keep_only(work.db.exec(select(number).where(of_model)).all())

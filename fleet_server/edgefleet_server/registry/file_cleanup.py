"""Deletes the stored files that no release needs, but never one that is about to be published.

A publisher offers each file first, by uploading it or by asking whether the server has it. The file
is then safe for a day. Offering, publishing and deleting take turns, so that none comes between
another's look and its act. They have a lock of their own for that, because a bucket may be slow.
"""

import time
from contextlib import AbstractContextManager

from sqlmodel import col, delete, select

from edgefleet_common.lock import taking_turns
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.store.bulk import slices
from edgefleet_server.store.tables.registry import Delta, ModelFile, Upload

UPLOAD_SECONDS = 86_400
LOCK_FILE = ".sweeping"


def no_sweep(fleet: Fleet) -> AbstractContextManager[None]:
    """Holds off the deletion of files within a block. Enter it before any write transaction."""
    return taking_turns(fleet.folder / LOCK_FILE)


def note_offer(fleet: Fleet, sha256: str) -> None:
    """Protects a file for a day. Call it before looking for the file, or storing it."""
    with no_sweep(fleet), fleet.write() as work:
        work.db.merge(Upload(sha256=sha256, offered=work.now))


def sweep_files(fleet: Fleet) -> None:
    """Deletes the files that nothing needs.

    It uses transactions of its own, so that only a committed collection can cost a file.
    """
    stored = fleet.blobs.listing()
    with fleet.write() as work:
        listed = select(ModelFile.sha256)
        baseless = (col(Delta.base) != "") & col(Delta.base).not_in(listed)
        work.db.exec(delete(Delta).where(col(Delta.result).not_in(listed) | baseless))
    with fleet.read() as work:
        needed = {*work.db.exec(listed), *work.db.exec(select(Delta.sha256))}
        before = work.time.ago(UPLOAD_SECONDS)
        lapsed = work.db.exec(select(Upload.sha256).where(Upload.offered < before)).all()
    for sha256 in stored.keys() - needed:
        with no_sweep(fleet):
            with fleet.read() as work:
                stray = _is_stray(work, sha256, stored[sha256])
            if stray:
                fleet.blobs.drop(sha256)
    for some in slices(lapsed):
        with fleet.write() as work:
            work.db.exec(
                delete(Upload).where(col(Upload.sha256).in_(some), col(Upload.offered) < before)
            )
    fleet.blobs.trim_cache(stored)
    fleet.blobs.drop_drafts(min(before, time.time() - UPLOAD_SECONDS))  # That clock dates files.


def _is_stray(work: Work, sha256: str, written: float) -> bool:
    upload = work.db.get(Upload, sha256)
    if (upload.offered if upload else written) >= work.time.ago(UPLOAD_SECONDS):
        return False
    uses = (select(it.sha256).where(it.sha256 == sha256) for it in (ModelFile, Delta))
    return not any(work.db.exec(it.limit(1)).first() for it in uses)

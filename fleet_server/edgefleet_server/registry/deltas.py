"""Makes each delta once, when a device first asks for it, and keeps it."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from sqlmodel import select

from edgefleet_ota.delta.layout import Offer
from edgefleet_ota.delta.make import ModelFile, make_delta
from edgefleet_ota.errors import NotFoundError, RejectedError
from edgefleet_ota.formats import decode
from edgefleet_ota.manifest import TensorMap
from edgefleet_server.errors import DamagedError, StoreError
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.store.tables import registry as tables

log = logging.getLogger(__name__)

MAX_WAITING = 64
WORTHWHILE = 0.97  # Past this share of the file, applying a delta costs more than it saves.


class Deltas:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._maker = ThreadPoolExecutor(1, "deltas")
        self._lock = threading.Lock()
        self._waiting: set[tuple[str, str]] = set()
        self._failed: set[tuple[str, str]] = set()

    def offer(self, work: Work, result: str, base: str) -> Offer | None:
        """Returns the delta from `base` to `result`, or None while it is being made.

        A base that is not of the same model counts as none.
        """
        with self._lock:
            models = {row.name for row in _rows(work, result)}
            if not any(row.name in models for row in _rows(work, base)):
                base = ""
            if not models or (result, base) in self._failed:
                raise NotFoundError
            if made := work.db.get(tables.Delta, (result, base)):
                return Offer(made.sha256, made.size)
            if (result, base) not in self._waiting and len(self._waiting) < MAX_WAITING:
                self._waiting.add((result, base))
                self._maker.submit(self._make, result, base)
        return None

    def close(self) -> None:
        self._maker.shutdown(cancel_futures=True)

    def _make(self, result: str, base: str) -> None:
        try:
            ensure_delta(self._fleet, result, base)
        except StoreError as error:  # The next request tries again.
            log.warning("%s", error)
        except Exception:  # The device can still fetch the whole file.
            log.exception("Could not make a delta for %s.", result[:12])
            self._failed.add((result, base))
        finally:
            with self._lock:
                self._waiting.remove((result, base))


def ensure_delta(fleet: Fleet, result: str, base: str) -> Offer:
    with fleet.read() as work:
        base = base if _rows(work, base) else ""
        if made := work.db.get(tables.Delta, (result, base)):
            return Offer(made.sha256, made.size)
        new, old = _model_file(work, result), _model_file(work, base) if base else None
    sha256, size = result, new.size()
    with fleet.blobs.draft() as draft:
        with fleet.blobs.writing(draft) as out:
            make_delta(new, old, out)
        if (shorter := fleet.blobs.size_of_draft(draft)) < WORTHWHILE * size:
            size, sha256 = shorter, fleet.blobs.keep(draft) or ""
    with fleet.write() as work:
        if made := work.db.get(tables.Delta, (result, base)):  # Another replica was quicker.
            return Offer(made.sha256, made.size)
        work.db.add(tables.Delta(result=result, base=base, sha256=sha256, size=size))
    return Offer(sha256, size)


def _rows(work: Work, sha256: str) -> list[tables.ModelFile]:
    return list(work.db.exec(select(tables.ModelFile).where(tables.ModelFile.sha256 == sha256)))


def _model_file(work: Work, sha256: str) -> ModelFile:
    work.blobs.fetch(sha256)
    listed, tensors = _rows(work, sha256)[0].tensor_map, None
    with suppress(RejectedError, DamagedError):  # Without a map, a delta is only larger.
        tensors = decode(
            work.blobs.read(listed) if listed else b"", TensorMap, "tensor map"
        ).tensors
    return ModelFile(work.blobs.folder / sha256, tensors or (), partial(work.blobs.open, sha256))

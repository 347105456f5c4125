"""Records what a disk could hold if the power failed just before or just after each flush.

Data that was never flushed is gone. For names there are two cases: a folder holds the entries of
its last flush, or the file system has already written every rename and deletion by itself.
This tests the order of writes. It cannot show that a real disk keeps its word.
"""

import os
import stat
import threading
from pathlib import Path


class PowerCuts:
    def __init__(self, folder, monkeypatch):
        self._folder = folder
        self._flushed = {}  # By inode: a file's bytes, or a folder's names.
        self._pins = {}  # Open, so that no inode is used twice.
        self._lock = threading.Lock()
        self.images = []
        for path in (folder, *folder.rglob("*")):
            self._note(path)
        real = os.fsync

        def fsync(descriptor):
            path = Path(f"/proc/self/fd/{descriptor}").readlink()
            real(descriptor)
            if path.is_relative_to(folder):
                with self._lock:
                    self._cut()
                    self._note(path)
                    self._cut()

        monkeypatch.setattr(os, "fsync", fsync)

    def close(self):
        for descriptor in self._pins.values():
            os.close(descriptor)

    def _note(self, path):
        if path.is_dir() or path.is_file():
            self._flushed[self._inode(path)] = (
                self._list(path) if path.is_dir() else path.read_bytes()
            )

    def _inode(self, path):
        descriptor = os.open(path, os.O_PATH)
        inode = os.fstat(descriptor).st_ino
        if self._pins.setdefault(inode, descriptor) != descriptor:
            os.close(descriptor)
        return inode

    def _list(self, folder):
        entries = {}
        for path in folder.glob("*"):
            try:
                if not stat.S_ISSOCK(mode := path.stat().st_mode):
                    entries[path.name] = self._inode(path), stat.S_ISDIR(mode)
            except FileNotFoundError:
                continue
        return entries

    def _cut(self):
        for eager in (False, True):
            image = dict(self._walk(Path(), self._inode(self._folder), eager))
            if image not in self.images:
                self.images.append(image)

    def _walk(self, path, inode, eager):
        entries = self._list(self._folder / path) if eager else self._flushed.get(inode, {})
        for name, (child, is_folder) in entries.items():
            if is_folder:
                yield from self._walk(path / name, child, eager)
            else:
                yield path / name, self._flushed.get(child, b"")


def unpack(image, folder):
    for path, data in image.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    return folder

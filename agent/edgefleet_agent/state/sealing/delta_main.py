"""Applies a delta where a model is sealed, with no plain byte on the disk and in constant memory.

Its arguments are SIZE SHA256 FORM FOLDER [OLD]. Standard input has the key and then the delta, and
the file goes to standard output, sealed if FORM says so.

A delta writes here and there, and an encrypted file only grows. So the pieces go into a scratch
file in FOLDER as they come, under a key that is then forgotten, and are read back in order.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, cast

from edgefleet_agent.state.sealing.files import checked, writing
from edgefleet_common.encryption import decrypting, encrypting, new_key, read_header
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.delta.apply import apply_delta


class _Pieces:
    """Takes writes at any offset, and appends them to a stream."""

    def __init__(self, out: BinaryIO) -> None:
        self._out, self._offset, self._written = out, 0, 0
        self._pieces: list[tuple[int, int, int]] = []

    def seek(self, offset: int) -> None:
        self._offset = offset

    def write(self, data: memoryview) -> None:
        self._pieces.append((self._offset, self._written, len(data)))
        self._written += self._out.write(data)

    def in_order(self, stream: BinaryIO) -> Iterator[bytes]:
        for _, place, length in sorted(self._pieces):
            stream.seek(place)
            yield stream.read(length)


def main(size: str, sha256: str, form: str, folder: str, old: str | None = None) -> None:
    key, scratch_key = sys.stdin.buffer.read(len(new_key())), new_key()
    with ExitStack() as stack:
        base: BinaryIO | None = stack.enter_context(Path(old).open("rb")) if old else None
        if base and read_header(base) is not None:
            base = decrypting(base, key)
        scratch = stack.enter_context(tempfile.TemporaryFile(dir=folder))
        with encrypting(scratch, scratch_key) as stream:
            pieces = _Pieces(stream)
            apply_delta(sys.stdin.buffer, base, cast(BinaryIO, pieces), int(size))
        with writing(sys.stdout.buffer, key if form == "sealed" else None, sha256) as out:
            out.writelines(checked(pieces.in_order(decrypting(scratch, scratch_key)), sha256))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    os.nice(10)
    try:
        main(*sys.argv[1:])
    except (EdgefleetError, OSError) as error:
        sys.exit(str(error))

"""Gives each matrix its type with llama-quantize, and predicts the harm that each type does."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.generation.convert import EMBEDDING, HEAD
from edgefleet_builder.generation.gguf_file import open_file
from edgefleet_builder.generation.scoring import cores, run_program
from edgefleet_builder.generation.source import ChatSource
from edgefleet_builder.progress import Progress
from edgefleet_ota.formats import digest_of

# The types for rows whose length that number divides, best first.
LADDERS = {
    256: ("Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K"),
    32: ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"),
    1: ("F16",) * 5,
}
IMPORTANCE = "importance.gguf"  # The file records this name, so it is the same everywhere.
ROWS_AT_ONCE = 4096

Types = Mapping[str, str]


class Option(NamedTuple):
    type: str
    bytes: int
    harm: float  # The KL divergence that it is predicted to add.


class Quantiser:
    def __init__(self, source: ChatSource, weights: Path, folder: Path) -> None:
        self._source, self._folder = source, folder
        self._matrices = {it.name: it for it in open_file(source.path).tensors if len(it.shape) > 1}
        self._factors = _read_factors(source, weights)
        writer = gguf.GGUFWriter(folder / IMPORTANCE, "")
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", ["calibration"])
        writer.add_uint32("imatrix.chunk_count", 1)
        writer.add_uint32("imatrix.chunk_size", 1)
        for name, (_, columns) in self._factors.items():
            # A column that the text never used may still matter to another.
            scaled = columns / max(columns.mean(), 1e-30) + 0.05
            writer.add_tensor(f"{name}.in_sum2", scaled[None].astype(np.float32))
            writer.add_tensor(f"{name}.counts", np.ones((1, 1), np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def rung(self, place: int) -> dict[str, str]:
        return {
            name: next(types[place] for n, types in LADDERS.items() if it.shape[0] % n == 0)
            for name, it in self._matrices.items()
        }

    def digests(self) -> dict[str, str]:
        return {name: digest_of(it.data.tobytes())[:12] for name, it in self._matrices.items()}

    def write(self, types: Types, path: Path) -> None:
        if set(types.values()) == {"F16"}:
            shutil.copyfile(self._source.path, path)
            return
        lines = (f"^{name.replace('.', '[.]')}$={kind.lower()}" for name, kind in types.items())
        (self._folder / "types.txt").write_text("\n".join(lines))
        options = ["--imatrix", IMPORTANCE, "--tensor-type-file", "types.txt"]
        # Q4_0 only names the file's kind, as every matrix is listed.
        arguments = [*options, self._source.path, path, "Q4_0", cores()]
        run_program("llama-quantize", arguments, self._folder)

    def options(self, progress: Progress) -> dict[str, list[Option]]:
        """Quantises every matrix to each type of its ladder, and weighs the errors."""
        found: dict[str, list[Option]] = {name: [] for name in self._matrices}
        for place in progress.track(range(len(LADDERS[1])), "weighing each tensor's errors"):
            self.write(self.rung(place), path := self._folder / "rung.gguf")
            for it in open_file(path).tensors:
                if it.name in found:
                    found[it.name] += [Option(it.tensor_type.name, int(it.n_bytes), self._harm(it))]
            path.unlink()
        return found

    def _harm(self, tensor: gguf.ReaderTensor) -> float:
        (rows, columns), exact = self._factors[tensor.name], self._matrices[tensor.name].data
        total = 0.0
        for at in range(0, len(exact), ROWS_AT_ONCE):
            some = slice(at, at + ROWS_AT_ONCE)
            errors = gguf.dequantize(tensor.data[some], tensor.tensor_type) - exact[some]
            total += float(rows[some] @ np.square(errors) @ columns)
        return total / 2


def _read_factors(source: ChatSource, path: Path) -> dict[str, tuple[NDArray[Any], NDArray[Any]]]:
    checkpoint, found = source.checkpoint, {}
    assert checkpoint is not None
    with np.load(path) as arrays:
        for own in sorted({key.partition("/")[0] for key in arrays}):
            name = checkpoint.name_of(own) or own
            rows = checkpoint.reordered(name, arrays[f"{own}/rows"])
            found[name] = rows, arrays[f"{own}/columns"]
    if HEAD not in source.facts.types:  # One matrix does both jobs, and matters most as the head.
        found[EMBEDDING] = found.pop(HEAD)
    return found

"""Scores a model on a text against its source, with llama.cpp's own llama-perplexity."""

import math
import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.errors import RefusedError
from edgefleet_builder.tool_environment import run_tool
from edgefleet_targets.runtimes.llama_cpp.programs import SERVER, devices, find_program

WINDOW = 256  # In tokens.
SCORED = WINDOW // 2 - 1  # Those of each window's second half.
# BLAS takes batches of 32 tokens or more, and computes them in float. That would hide the rounding
# of activations, with which a device writes every token.
BELOW_BLAS = 16
MAGIC = b"_logits_"
HEADER_BYTES = len(MAGIC) + 12
TIMEOUT_SECONDS = 6 * 3600


class Score(msgspec.Struct, frozen=True):
    same_top: float  # In points,
    margin: float  # and half of its 95% interval.
    kl_divergence: float
    perplexity: float
    source_perplexity: float
    tokens: int

    @property
    def drop(self) -> float:
        return round(100 - self.same_top, 3)


def margin_of(changed: Sequence[float]) -> float:
    """Half of the 95% interval of a drop, given the points that changed in each window.

    The window is the sample, as some passages are harder than others. A few may be alike by luck,
    so the spread is at least that of independent tokens.
    """
    drop, freedom = statistics.fmean(changed), max(1, len(changed) - 1)
    variance = sum((it - drop) ** 2 for it in changed) / freedom
    student = 1.96 + 2.4 / freedom + 3 / freedom**2  # Student's t, within 3% from four windows on.
    return student * math.sqrt(max(variance, drop * (100 - drop) / SCORED) / len(changed))


class _Saved:
    """A model's probabilities along a text, as llama-perplexity saves them: 2 bytes for each.

    They are read from its file, as it may exit before it has printed its own figures.
    """

    def __init__(
        self, model: Path, text: str, window: int, windows: int, path: Path, batch: int = WINDOW
    ) -> None:
        path.with_suffix(".txt").write_text(text, "utf-8")
        sizes = ["--ctx-size", window, "--batch-size", window, "--chunks", windows]
        sizes += ["--ubatch-size", batch]
        files = ["--model", model, "--file", path.with_suffix(".txt"), "--save-all-logits", path]
        plain = ["--no-escape", "--no-warmup", "--device", "none", "--fit", "off"]
        run_program("llama-perplexity", [*files, *sizes, *plain, "--threads", cores()], path.parent)
        if not path.is_file() or path.stat().st_size <= HEADER_BYTES:
            raise RefusedError(f"A share of the text has under {2 * window} tokens. Give more.")
        _, self._vocabulary, count = np.fromfile(path, "<i4", 3, offset=len(MAGIC)).tolist()
        tokens = np.fromfile(path, "<i4", count * window, offset=HEADER_BYTES)
        self.next_tokens = tokens.reshape(count, window)[:, window // 2 + 1 :]
        self._path, self._start = path, HEADER_BYTES + tokens.nbytes
        levels = self._vocabulary + self._vocabulary % 2
        self._row = np.dtype([("step", "<f4"), ("least", "<f4"), ("levels", "<u2", levels)])
        if path.stat().st_size != self._start + self.next_tokens.size * self._row.itemsize:
            raise RefusedError(f"llama-perplexity's file is not whole. Is {path.parent} full?")

    def windows(self) -> Iterator[NDArray[np.float32]]:
        """Yields the logarithms of the probabilities: a row for each scored token."""
        for number, tokens in enumerate(self.next_tokens):
            at = self._start + number * len(tokens) * self._row.itemsize
            rows = np.fromfile(self._path, self._row, len(tokens), offset=at)
            levels = rows["levels"][:, : self._vocabulary]
            yield levels * rows["step"][:, None] + rows["least"][:, None]

    def perplexity(self) -> float:
        pairs = zip(self.windows(), self.next_tokens, strict=True)
        return float(np.exp(-np.mean([it[range(len(it)), tokens] for it, tokens in pairs])))


class Scorer:
    """Keeps the source's probabilities for one text in `folder`."""

    def __init__(self, source: Path, text: str, windows: int, folder: Path) -> None:
        self._text, self._folder = text, Path(tempfile.mkdtemp(dir=folder))
        self._source = _Saved(source, text, WINDOW, windows, self._folder / "source")
        self._perplexity = self._source.perplexity()
        self._batch = BELOW_BLAS if "BLAS" in devices(find_program(SERVER)) else WINDOW
        self.windows = len(self._source.next_tokens)  # A short text has fewer than were asked for.

    def score(self, model: Path) -> Score:
        own = _Saved(model, self._text, WINDOW, self.windows, self._folder / "model", self._batch)
        changed, divergence, count = [], 0.0, own.next_tokens.size
        for theirs, ours in zip(self._source.windows(), own.windows(), strict=True):
            changed.append(100 * float((theirs.argmax(1) != ours.argmax(1)).mean()))
            is_kept = theirs > theirs.min(1, keepdims=True)  # The file rounds the rarest up.
            divergence += float((np.exp(theirs) * (theirs - ours) * is_kept).sum())
        top, margin = round(100 - statistics.fmean(changed), 3), round(margin_of(changed), 3)
        figures = max(0, divergence / count), own.perplexity(), self._perplexity
        divergence, perplexity, source = (round(it, 5) for it in figures)
        return Score(top, margin, divergence, perplexity, source, count)


def perplexity(model: Path, text: str, window: int) -> float:
    with tempfile.TemporaryDirectory(prefix="edgefleet-") as name:
        return _Saved(model, text, window, 4, Path(name, "model")).perplexity()


def run_program(name: str, arguments: Sequence[object], folder: Path) -> None:
    run_tool([find_program(name), *map(str, arguments)], f"{name} failed", folder, TIMEOUT_SECONDS)


def cores() -> int:
    return len(os.sched_getaffinity(0))

"""Cuts sound into a model's windows, and makes one answer of theirs."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from edgefleet_targets.pipeline_spec import PipelineSpec
from edgefleet_targets.sound.features import Samples
from edgefleet_targets.tasks import require_finite
from edgefleet_targets.tensors import Tensors

TINY = 1e-300


def window_starts(count: int, length: int, step: int) -> list[int]:
    """The last window ends with the clip, so only a clip shorter than one is padded."""
    last = max(0, count - length)
    return [*range(0, last, step), last]


def window_at(samples: Samples, start: int, length: int) -> Samples:
    part = samples[start : start + length]
    return part if part.size == length else np.append(part, np.zeros(length - part.size, "f"))


def sliding(pieces: Iterable[Samples], length: int, step: int) -> Iterator[tuple[int, Samples]]:
    """The same windows, of a stream. Each comes with the number of samples up to its end."""
    held, total, due, given = np.empty(0, np.float32), 0, length, 0
    for piece in pieces:
        held, total = np.concatenate([held[-length:], piece]), total + piece.size
        while due <= total:
            yield due, held[held.size - (total - due) - length :][:length]
            given, due = due, due + step
    if total > given:
        yield total, window_at(held[-length:], 0, length)


def combined(spec: PipelineSpec, windows: Iterable[Tensors]) -> Tensors:
    """The mean or the largest of each output. A classifier's logits count as probabilities."""
    assert spec.audio is not None
    how, output = spec.audio.combine, spec.output
    takes_max = how == "max" or (how == "auto" and output.multi_label)
    total: dict[str, NDArray[np.float64]] = {}
    count, first = 0, spec.outputs[0].name
    are_scores = spec.task == "classification"
    for outputs in windows:
        require_finite(outputs)
        count += 1
        for name, given in outputs.items():
            value = given.astype(np.float64)
            if name == first and are_scores and output.softmax:
                value = _probabilities(value, is_alone=output.multi_label or value.size == 1)
            join = np.maximum if takes_max else np.add
            total[name] = join(total[name], value) if name in total else value
    total = {name: value / (1 if takes_max else count) for name, value in total.items()}
    if are_scores:
        scores = total[first]
        is_alone = output.multi_label or scores.size == 1
        scores = scores if is_alone or not takes_max else scores / max(scores.sum(), TINY)
        if output.softmax:
            scores = np.log(scores + TINY) - (np.log(1 - scores + TINY) if is_alone else 0)
        total[first] = scores
    return {name: value.astype(np.float32) for name, value in total.items()}


def _probabilities(logits: NDArray[np.float64], *, is_alone: bool) -> NDArray[np.float64]:
    others = np.logaddexp(0, logits) if is_alone else np.logaddexp.reduce(logits, axis=None)
    return np.asarray(np.exp(logits - others))

"""What callers rely on, and what else differs between two manifests. No I/O."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from edgefleet_common.units import as_toml
from edgefleet_ota.comparison import Check
from edgefleet_ota.manifest import Manifest
from edgefleet_targets.pipeline_spec import ImageSpec, PipelineSpec
from edgefleet_targets.tasks import TASKS, Task
from edgefleet_targets.tensors import TensorInfo

NAMED_LABELS = 3
LEAST_RESCALING = 0.1  # Of the span of the model's input. Less is a rounded mean or deviation.


@dataclass(frozen=True)
class Side:
    """One artifact in a comparison, of the old release or of the new."""

    manifest: Manifest
    labels: Sequence[str]

    @property
    def pipeline(self) -> PipelineSpec:
        return self.manifest.pipeline

    @property
    def has_task(self) -> bool:
        """Whether its task is installed here. A server may lack a plugin that its devices have."""
        return self.pipeline.task in TASKS.builtin or self.pipeline.task in TASKS.names()

    @property
    def task(self) -> Task:
        return TASKS.find(self.pipeline.task)(self.pipeline.output, self.labels)


def check_contract(old: Side, new: Side) -> list[Check]:
    if breaks := list(_breaks(old, new)):
        return [Check("contract", "fail", it) for it in breaks[:8]]
    notes = ["Its task, input, tensors and label names still suit callers."]
    known = set(old.labels)
    if old.labels and (added := [it for it in new.labels if it not in known]):
        notes.append(f"It adds {_some(added)}.")
    if any(a != b for a, b in zip(old.labels, new.labels, strict=False)):
        notes.append("Its classes are in another order, so their indexes differ.")
    return [Check("contract", "pass", " ".join(notes))]


def is_comparable(old: Side, new: Side) -> bool:
    """Whether both give the same kind of answer to the same kind of input."""
    a, b = old.pipeline, new.pipeline
    return (a.task, a.input_kind) == (b.task, b.input_kind)


def settings_of(pipeline: PipelineSpec) -> dict[str, object]:
    """A pipeline's settings, by their keys in a spec."""
    image = msgspec.structs.asdict(pipeline.image) if pipeline.image else {}
    text = {"max_length": pipeline.text.max_length} if pipeline.text else {}
    output = msgspec.structs.asdict(pipeline.output)
    options = {f"options.{key}": value for key, value in output.pop("options").items()}
    return image | text | output | options


def other_settings(pipeline: PipelineSpec, than: PipelineSpec) -> dict[str, str]:
    """Each setting of `pipeline` that differs, as a line of a spec."""
    theirs = settings_of(than)
    return {
        key: f"{key} = {as_toml(value)}"
        for key, value in settings_of(pipeline).items()
        if key in theirs and value != theirs[key]
    }


def describe_spec(old: Side, new: Side) -> Check:
    was, now = (
        other_settings(old.pipeline, new.pipeline),
        other_settings(new.pipeline, old.pipeline),
    )
    changes = [f"{now[key]} (was {was[key].partition(' = ')[2]})" for key in now]
    changes += ["another tokenizer"] * has_another_tokenizer(old, new)
    same = old.manifest.source_sha256 == new.manifest.source_sha256
    model = "the same source model" if same else "another source model"
    settings = ", ".join(changes) or "the same settings"
    rescaled = not same and scales_pixels_differently(old.pipeline.image, new.pipeline.image)
    note = " Callers of /v2 prepare their own pixels, and must follow." * rescaled
    return Check("spec", "pass", f"It has {model}, with {settings}.{note}")


def has_another_tokenizer(old: Side, new: Side) -> bool:
    a, b = old.manifest.tokenizer, new.manifest.tokenizer
    return bool(a and b and a.sha256 != b.sha256)


def scales_pixels_differently(old: ImageSpec | None, new: ImageSpec | None) -> bool:
    """Whether one colour becomes clearly different numbers, however the scalings are written."""
    if old is None or new is None:
        return False
    if old.color != new.color:
        return True
    return any(
        math.dist(a, b) > LEAST_RESCALING * abs(a[1] - a[0])
        for a, b in zip(_black_and_white(old), _black_and_white(new), strict=True)
    )


def _black_and_white(image: ImageSpec) -> list[tuple[float, float]]:
    means, deviations = (it * (image.channels // len(it)) for it in (image.mean, image.std))
    low, high = image.range
    return [((low - m) / d, (high - m) / d) for m, d in zip(means, deviations, strict=True)]


def _breaks(old: Side, new: Side) -> Iterator[str]:
    a, b = old.pipeline, new.pipeline
    if a.task != b.task:
        yield f"Its task is {b.task}, and was {a.task}."
    if a.input_kind != b.input_kind:
        yield f"It takes {b.input_kind}, not {a.input_kind}."
    yield from _tensor_breaks("input", a.inputs, b.inputs, may_grow=False)
    if (old_names := {it.name for it in a.inputs}) < {it.name for it in b.inputs}:
        extra = next(it for it in b.inputs if it.name not in old_names)
        yield f"It needs the further input {extra}, which callers of /v2 do not send."
    adds_classes = len(new.labels) > len(old.labels) or not old.labels
    may_grow = (new.task.has_classes if new.has_task else bool(new.labels)) and adds_classes
    yield from _tensor_breaks("output", a.outputs, b.outputs, may_grow=may_grow)
    was, now = ([it.name for it in side.outputs] for side in (a, b))
    if set(was) <= set(now) and now[: len(was)] != was:
        yield f"Callers of /v2 get the outputs {', '.join(was[:8])} first, and in that order."
    for name, part in old.manifest.parts.items():
        if (
            name not in new.manifest.parts
            or new.manifest.parts[name].pipeline.task != part.pipeline.task
        ):
            yield f"It no longer has the {part.pipeline.task[:64]} model {name!r}."
    kept = set(new.labels)
    if gone := [it for it in old.labels if it not in kept and not it.isdecimal()]:
        yield f"It no longer has {_some(gone)}."


def _tensor_breaks(
    role: str, old: Sequence[TensorInfo], new: Sequence[TensorInfo], *, may_grow: bool
) -> Iterator[str]:
    by_name = {it.name: it for it in new}
    for was in old:
        if (now := by_name.get(was.name)) is None:
            offered = ", ".join(repr(it.name) for it in new[:8])
            yield f"Callers of /v2 use the {role} {was.name!r}, and it has only {offered}."
        elif was.dtype != now.dtype or not _still_fits(was.shape, now.shape, may_grow):
            yield f"Callers of /v2 use the {role} {was}, which is now {now}."


def _still_fits(was: tuple[int, ...], now: tuple[int, ...], may_grow: bool) -> bool:
    """Whether callers can keep a shape. A size may become open, or grow by added classes."""
    if len(was) != len(now):
        return False
    changed = [(a, b) for a, b in zip(was, now, strict=True) if b not in (a, -1)]
    return not changed or (may_grow and len(changed) == 1 and 0 < changed[0][0] < changed[0][1])


def _some(labels: Sequence[str]) -> str:
    more = f" and {len(labels) - NAMED_LABELS} more" if len(labels) > NAMED_LABELS else ""
    named = ", ".join(repr(it[:60]) for it in labels[:NAMED_LABELS])
    return f"the label{'s' * (len(labels) > 1)} {named}{more}"

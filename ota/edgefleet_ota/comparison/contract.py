"""What callers rely on, and what else differs between two manifests. No I/O."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import msgspec

from edgefleet_common.units import as_toml
from edgefleet_common.wording import quote_some
from edgefleet_ota.comparison import Check
from edgefleet_ota.manifest import Manifest, Part
from edgefleet_targets.pipeline_spec import ImageSpec, PipelineSpec
from edgefleet_targets.programs import CROP, MAIN, PYTHON, StepSpec
from edgefleet_targets.rows.spec import RowsSpec, Usual
from edgefleet_targets.sound.spec import AudioSpec
from edgefleet_targets.tasks import TASKS, Task
from edgefleet_targets.tensors import TensorInfo

NAMED_LABELS = 3
MEASURED = ("options.usual", "options.spread")  # By the build. No spec sets them.
LEAST_RESCALING = 0.1  # Of the span of the model's input. Less is a rounded mean or deviation.


@dataclass(frozen=True)
class Side:
    """One artifact in a comparison, of the old release or of the new. Or one of its parts."""

    manifest: Manifest
    labels: Sequence[str]
    part: str = MAIN
    part_labels: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, manifest: Manifest, labels_of: Callable[[str], Sequence[str]]) -> "Side":
        return cls(manifest, labels_of(MAIN), MAIN, {it: labels_of(it) for it in manifest.parts})

    @property
    def parts(self) -> dict[str, "Side"]:
        return {name: Side(self.manifest, it, name) for name, it in self.part_labels.items()}

    @property
    def model(self) -> Part:
        return self.manifest.all_parts[self.part]

    @property
    def pipeline(self) -> PipelineSpec:
        return self.model.pipeline

    @property
    def has_task(self) -> bool:
        """Whether its task is installed here. A server may lack a plugin that its devices have."""
        return self.pipeline.task in TASKS.builtin or self.pipeline.task in TASKS.names()

    @property
    def task(self) -> Task:
        return TASKS.find(self.pipeline.task)(self.pipeline.output, self.labels)


def check_contract(old: Side, new: Side) -> list[Check]:
    resized = _check_size(old, new)
    if breaks := list(_breaks(old, new)):
        return [*(Check("contract", "fail", it) for it in breaks[:8]), *resized]
    shown = "task, input, tensors" if new.part == MAIN and not resized else "task"
    notes = [f"Its {shown} and label names still suit callers."]
    known = set(old.labels)
    if old.labels and (added := [it for it in new.labels if it not in known]):
        notes.append(f"It adds {_some(added)}.")
    if any(a != b for a, b in zip(old.labels, new.labels, strict=False)):
        notes.append("Its classes are in another order, so their indexes differ.")
    return [Check("contract", "pass", " ".join(notes)), *resized]


def _check_size(old: Side, new: Side) -> list[Check]:
    """Another size of picture breaks only callers of /v2, so it can be accepted by itself."""
    if not _is_resized(old, new):
        return []
    was, now = old.pipeline.inputs[0], new.pipeline.inputs[0]
    said = f"Callers of /v2 use the input {was}, which is now {now}."
    return [Check("size", "fail", f"{said} Cameras and callers who send pictures are unaffected.")]


def _is_resized(old: Side, new: Side) -> bool:
    a, b = old.pipeline, new.pipeline
    if not (new.part == MAIN and a.image and b.image and a.image.size != b.image.size):
        return False
    was, now = a.inputs[0].shape, b.inputs[0].shape
    changes = [(x, y) for x, y in zip(was, now, strict=False) if y not in (x, -1)]
    sides = [(x, y) for x, y in zip(a.image.size, b.image.size, strict=True) if x != y]
    return len(was) == len(now) and changes == sides


def is_comparable(old: Side, new: Side) -> bool:
    """Whether both give the same kind of answer to the same kind of input."""
    a, b = old.pipeline, new.pipeline
    return (a.task, a.input_kind) == (b.task, b.input_kind)


def settings_of(pipeline: PipelineSpec) -> dict[str, object]:
    """A pipeline's settings, by their keys in a spec."""
    image = msgspec.structs.asdict(pipeline.image) if pipeline.image else {}
    audio = msgspec.structs.asdict(pipeline.audio) if pipeline.audio else {}
    text = {"max_length": pipeline.text.max_length} if pipeline.text else {}
    output = msgspec.structs.asdict(pipeline.output)
    options = {f"options.{key}": value for key, value in output.pop("options").items()}
    options = {key: it for key, it in options.items() if key not in MEASURED}
    rows = msgspec.structs.asdict(pipeline.rows) if pipeline.rows else {}
    rows.pop("usual", None)
    speech = {"language": it.language or "detected"} if (it := pipeline.speech) else {}
    return image | audio | rows | text | speech | _chat_settings(pipeline) | output | options


def _chat_settings(pipeline: PipelineSpec) -> dict[str, object]:
    if (chat := pipeline.chat) is None:
        return {}
    sampling = dict.fromkeys(chat.sampling.__struct_fields__, "default") | chat.sampling.given
    return {"context": chat.context, "concurrency": chat.concurrency, **sampling}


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
    if (a := old.pipeline.chat) and (b := new.pipeline.chat):
        changes += ["another template"] * (a.template != b.template)
        changes += ["another system prompt"] * (a.system != b.system)
    if (x := old.pipeline.speech) and (y := new.pipeline.speech):
        changes += ["another prompt"] * (x.prompt != y.prompt)
    same = old.model.source_sha256 == new.model.source_sha256
    model = "the same source model" if same else "another source model"
    settings = ", ".join(changes) or "the same settings"
    rescaled = not same and scales_pixels_differently(old.pipeline.image, new.pipeline.image)
    note = " Callers of /v2 prepare their own pixels, and must follow." * rescaled
    if not same and hears_differently(old.pipeline.audio, new.pipeline.audio):
        note = " Callers of /v2 prepare their own sound, and must follow."
    if shrunk := new.model.shrunk:
        note += f" It was made smaller{' for its own scene' * bool(new.model.scores.scenes)}: "
        note += f"{shrunk.changes[:200]}."
    note = note + _describe_steps(old, new) if new.part == MAIN else ""
    return Check("spec", "pass", f"It has {model}, with {settings}.{note}")


def _describe_steps(old: Side, new: Side) -> str:
    def listed(steps: Sequence[StepSpec]) -> str:
        return "; ".join(map(str, steps))[:500] or "the model alone"

    was, now = old.manifest.steps, new.manifest.steps
    code = " Its Python code differs." * bool(old.manifest.code and has_other_code(old, new))
    if listed(was) != listed(now):
        return f" It runs {listed(now)} (was {listed(was)}).{code}"
    return " Its steps have other options." * (was != now) + code


def has_other_code(old: Side, new: Side) -> bool:
    """Whether their Python steps differ, in their files or in how they are called."""
    was, now = (
        ({it.sha256 for it in side.code}, [it for it in side.steps if it.kind == PYTHON])
        for side in (old.manifest, new.manifest)
    )
    return was != now


def has_another_tokenizer(old: Side, new: Side) -> bool:
    a, b = old.model.tokenizer, new.model.tokenizer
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


def hears_differently(old: AudioSpec | None, new: AudioSpec | None) -> bool:
    """Whether one window of sound becomes other numbers."""
    if old is None or new is None:
        return False
    return msgspec.structs.replace(old, overlap=new.overlap, combine=new.combine) != new


def with_old_audio(new: PipelineSpec, old: PipelineSpec) -> PipelineSpec | None:
    """The new model with the old release's `[audio]`, if that differs and fits its input."""
    fits = new.audio and old.audio and new.audio != old.audio and new.audio.shape == old.audio.shape
    return msgspec.structs.replace(new, audio=old.audio) if fits else None


def _black_and_white(image: ImageSpec) -> list[tuple[float, float]]:
    means, deviations = (it * (image.channels // len(it)) for it in (image.mean, image.std))
    low, high = image.range
    return [((low - m) / d, (high - m) / d) for m, d in zip(means, deviations, strict=True)]


def _breaks(old: Side, new: Side) -> Iterator[str]:
    a, b = old.pipeline, new.pipeline
    if a.task != b.task:
        yield f"Its task is {b.task}, and was {a.task}."
    elif new.has_task and old.task.detail not in (None, new.task.detail):
        yield f"Its answers have {new.task.detail or 'only boxes'}, and had {old.task.detail}."
    if a.input_kind != b.input_kind:
        yield f"It takes {b.input_kind}, not {a.input_kind}."
    if a.rows and b.rows:
        yield from _row_breaks(a.rows, b.rows)
    yield from _writer_breaks(a, b)
    if a.task == b.task and new.has_task:
        yield from new.task.breaks(old.task)
    if new.part == MAIN:  # Callers see no other model's tensors.
        yield from _v2_breaks(old, new)
        yield from _part_breaks(old.manifest, new.manifest)
        if has_other_code(old, new):
            yield from _field_breaks(old.manifest, new.manifest)
    kept = set(new.labels)
    if gone := [it for it in old.labels if it not in kept and not it.isdecimal()]:
        yield f"It no longer has {_some(gone)}."


def _writer_breaks(a: PipelineSpec, b: PipelineSpec) -> Iterator[str]:
    if a.chat and b.chat and b.chat.context < a.chat.context:
        yield f"Its context is {b.chat.context:,} tokens, and was {a.chat.context:,}."
    if a.speech and b.speech and (lost := a.speech.languages - b.speech.languages):
        yield f"It lacks the languages {_some(sorted(lost))}."


def _row_breaks(old: RowsSpec, new: RowsSpec) -> Iterator[str]:
    if added := [it for it in new.columns if it not in old.columns]:
        yield f"It needs {quote_some(added)}, which callers do not send."
    elif old.columns != new.columns:
        yield f"It takes the columns {quote_some(new.columns)}, and took {quote_some(old.columns)}."
    if old.window != new.window:
        yield f"It takes {new.window} rows at a time, and took {old.window}."
    if old.columns == new.columns and any(map(Usual.is_unlike, old.scalings, new.scalings)):
        yield "Its mean and std are unlike the old ones, which callers of /v2 apply themselves."
    yield from columns_in_other_units(old, new)


def columns_in_other_units(old: RowsSpec, new: RowsSpec) -> Iterator[str]:
    before = dict(zip(old.columns, old.usual, strict=False))
    for name, now in zip(new.columns, new.usual, strict=False):
        if name in before and before[name].is_unlike(now):
            yield (
                f"Its column {name[:60]!r} usually runs from {now}, and ran from {before[name]}. "
                "Check its units."
            )


def scales_rows_differently(old: RowsSpec | None, new: RowsSpec | None) -> bool:
    """Whether one reading becomes a clearly different number, or reaches another place."""
    if old is None or new is None or old.columns != new.columns:
        return False
    return old.layout != new.layout or any(
        max(abs(a.centre - b.centre), abs(a.spread - b.spread)) > LEAST_RESCALING * a.spread
        for a, b in zip(old.scalings, new.scalings, strict=True)
    )


def _v2_breaks(old: Side, new: Side) -> Iterator[str]:
    a, b = old.pipeline, new.pipeline
    resized = _is_resized(old, new)
    yield from _tensor_breaks("input", a.inputs, b.inputs, may_grow=False, resized=resized)
    if (old_names := {it.name for it in a.inputs}) < {it.name for it in b.inputs}:
        extra = next(it for it in b.inputs if it.name not in old_names)
        yield f"It needs the further input {extra}, which callers of /v2 do not send."
    adds_classes = len(new.labels) > len(old.labels) or not old.labels
    has_classes = new.task.has_classes if new.has_task else bool(new.labels)
    # The outputs' sizes may follow the input's. An embedding's or a tensor's reach every caller.
    follow = resized and has_classes and len(new.labels) >= len(old.labels)
    may_grow = has_classes and adds_classes
    yield from _tensor_breaks("output", a.outputs, b.outputs, may_grow=may_grow, resized=follow)
    was, now = ([it.name for it in side.outputs] for side in (a, b))
    if set(was) <= set(now) and now[: len(was)] != was:
        yield f"Callers of /v2 get the outputs {', '.join(was[:8])} first, and in that order."


def _part_breaks(old: Manifest, new: Manifest) -> Iterator[str]:
    for name, part in old.parts.items():
        was, now = _cropped_labels(old, name), _cropped_labels(new, name)
        if name not in new.parts:
            yield f"It no longer has the {part.pipeline.task[:64]} model {name!r}."
        elif now and not (was and was <= now):
            which = _some(sorted(was - now)) if was else "every label"
            yield f"It no longer gives {name!r} for {which}."


def _field_breaks(old: Manifest, new: Manifest) -> Iterator[str]:
    """Names each added field that a class always had in the known answers, and now never has.

    One that only some predictions get may be missing by chance.
    """
    was, now = _fields_by_label(old), _fields_by_label(new)
    gone = {
        name
        for label in was.keys() & now.keys()
        for name in set.intersection(*was[label]) - set.union(*now[label])
    }
    gone = gone.difference(*chain(*now.values()), old.parts.keys() - new.parts.keys())
    for name in sorted(gone):
        yield f"Its predictions no longer have the field {name[:64]!r}."


def _fields_by_label(manifest: Manifest) -> dict[str, list[set[str]]]:
    found: dict[str, list[set[str]]] = {}
    for case in manifest.served_answers.cases:
        for it in case.predictions:
            found.setdefault(it.label, []).append(set(it.extra or ()))
    return found


def _cropped_labels(manifest: Manifest, part: str) -> set[str]:
    """The classes whose boxes a part gets. An empty set stands for all."""
    given = (
        it.options.get("labels") for it in manifest.steps if (it.kind, it.part) == (CROP, part)
    )
    return {str(it) for labels in given if isinstance(labels, list | tuple) for it in labels}


def _tensor_breaks(
    role: str,
    old: Sequence[TensorInfo],
    new: Sequence[TensorInfo],
    *,
    may_grow: bool,
    resized: bool,
) -> Iterator[str]:
    by_name = {it.name: it for it in new}
    for was in old:
        if (now := by_name.get(was.name)) is None:
            offered = ", ".join(repr(it.name) for it in new[:8])
            yield f"Callers of /v2 use the {role} {was.name!r}, and it has only {offered}."
        elif was.dtype != now.dtype or not _still_fits(was.shape, now.shape, may_grow, resized):
            yield f"Callers of /v2 use the {role} {was}, which is now {now}."


def _still_fits(was: tuple[int, ...], now: tuple[int, ...], may_grow: bool, resized: bool) -> bool:
    """Whether callers can keep a shape. A size may become open, or grow by added classes."""
    if len(was) != len(now):
        return False
    if resized:  # `_check_size` reports that.
        return True
    changed = [(a, b) for a, b in zip(was, now, strict=True) if b not in (a, -1)]
    return not changed or (may_grow and len(changed) == 1 and 0 < changed[0][0] < changed[0][1])


def _some(labels: Sequence[str]) -> str:
    return f"the label{'s' * (len(labels) > 1)} {quote_some(labels, NAMED_LABELS)}"

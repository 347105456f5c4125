"""Opens a spec with the models and the Python files that its steps name."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from edgefleet_builder.chains import Chain
from edgefleet_builder.chains.model_data import as_main_sees_it, write_crops
from edgefleet_builder.checks.sanity import check_source
from edgefleet_builder.data import read_dataset
from edgefleet_builder.data.field import Fetch, with_fetched
from edgefleet_builder.data.truths import read_truths
from edgefleet_builder.importing import import_source
from edgefleet_builder.job import Job
from edgefleet_builder.opening import open_spec
from edgefleet_builder.progress import Progress
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_builder.spec import Data, Spec, read_spec
from edgefleet_builder.spec.pictures import image_layout, image_size, size_in_spec
from edgefleet_builder.spec.steps import PartPlan, read_steps
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError, ModelError
from edgefleet_common.toml import suggestion
from edgefleet_targets.programs import CROP, MAIN, TILE, Program, StepSpec
from edgefleet_targets.programs.python import load_code


def open_chain(
    path: Path,
    scratch: Path,
    progress: Progress,
    *,
    allow_pickle: bool = False,
    fetch: Fetch | None = None,
) -> Chain:
    plan = read_steps(spec := read_spec(path), path)
    spec = with_fetched(spec, fetch, scratch)
    whole = open_spec(spec, path, scratch, progress, allow_pickle=allow_pickle)
    if not plan.steps:
        return Chain(whole, {MAIN: whole}, Program({MAIN: whole.reference}))
    _check_full_size(whole, path)
    for step in plan.steps:
        if step.kind in (CROP, TILE) and not whole.reference.task.has_boxes:
            raise InputError(
                f"{path}: the step {step.kind} needs boxes, and this model gives none. Remove the "
                "step, or use a detector or a model of instances."
            )
    kept = whole.new_folder()  # The code that is checked must ship, even if it is edited meanwhile.
    files = {name: shutil.copyfile(file, kept / name) for name, file in plan.code.items()}
    with as_input_error():
        code = {name: load_code(file) for name, file in files.items()}
        models, labelled = {MAIN: as_main_sees_it(whole, plan.steps, code)}, {}

        def program(steps: list[StepSpec]) -> Program:
            return Program({name: it.reference for name, it in models.items()}, steps, code)

        for place, step in enumerate(plan.steps):
            if step.kind != CROP:
                continue
            name, part, earlier = step.part, plan.parts[step.part], program(plan.steps[:place])
            _check_labels(step, earlier, path)
            with naming_part(name):
                step = plan.steps[place] = _with_aspect(step, part, progress, allow_pickle)
            given = _with_crops(part, step, earlier, whole, models[MAIN])
            with naming_part(name):
                folder, within = whole.new_folder(), progress.within(name)
                models[name] = open_spec(
                    given, part.path, folder, within, allow_pickle=allow_pickle
                )
            if given is not part.spec:
                models[name] = _as_erasable(models[name], whole, part)
            if not models[name].reference.spec.image:
                raise InputError(f"{part.path} is not a model of pictures, which `crop` needs.")
            if part.evaluation:
                labelled[name] = _labelled(whole, models[name], part.evaluation, path)
        (source := program(plan.steps)).open().close()  # Each step checks its options.
    return Chain(whole, models, source, files, labelled)


@contextmanager
def as_input_error() -> Iterator[None]:
    """With the source models, a failure is one of the spec or of the user's code."""
    try:
        yield
    except ModelError as error:
        raise InputError(str(error)) from error


@contextmanager
def naming_part(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if name == MAIN:
            raise
        raise InputError(f"The part {name!r}: {error}") from error


def _check_full_size(job: Job, path: Path) -> None:
    if (image := job.reference.spec.image) and image.scaled_jpeg:
        raise InputError(f"{path}: steps need the picture at its full size. Remove scaled_jpeg.")


def _check_labels(step: StepSpec, earlier: Program, path: Path) -> None:
    labels = earlier.main.task.labels
    may_rename = any(it.may_rewrite for it in earlier.steps)
    for label in () if may_rename else step.options["labels"]:
        if label not in labels and (labels or not label.isdecimal()):
            advice = suggestion(label, labels)[:200] if labels else "Give it `labels`."
            raise InputError(f"{path}: the detector has no class {label!r} to crop. {advice}")


def _with_aspect(
    step: StepSpec, part: PartPlan, progress: Progress, allow_pickle: bool
) -> StepSpec:
    """Gives the crops the shape of the part's picture, if it was trained on such crops."""
    spec, path = part.spec, part.path
    if "aspect" in step.options or build_task(spec.task).crop_margin is None:
        return step
    size = size_in_spec(spec, path)
    source = import_source(spec.source, path.parent, progress, size=size, allow_pickle=allow_pickle)
    if not size and (layout := image_layout(source.inputs[0])):
        size = image_size(source.inputs[0], layout)[1:]
    if not size or min(size) < 0:
        return step
    return msgspec.structs.replace(step, options=step.options | {"aspect": size[1] / size[0]})


def _with_crops(part: PartPlan, step: StepSpec, earlier: Program, whole: Job, main: Job) -> Spec:
    """Gives a part that has no calibration data the crops that it will really see."""
    own = part.spec.data
    if own.calibration or not whole.has_data:
        return part.spec
    wanted = {"calibration": whole.calibration}
    if whole.spec.data.evaluation and not own.evaluation:
        wanted["evaluation"] = whole.evaluation
    found = {role: write_crops(whole, it, earlier, step) for role, it in wanted.items() if it}
    if not (any(found.values()) or own.evaluation):
        check_source(main, Evaluator(main).reference.score)  # It may name the cause.
        raise InputError(
            f"The detector finds nothing to crop for {step.part!r} in its data. Add pictures that "
            f"show it, or give {part.path} a [data] table of its own."
        )
    folders = {role: str(it) for role, it in found.items() if it}
    return msgspec.structs.replace(part.spec, data=msgspec.structs.replace(own, **folders))


def _as_erasable(model: Job, whole: Job, part: PartPlan) -> Job:
    """Marks the crops of samples from the field as being from there too."""
    if whole.keeps_answers and not (whole.calibration and whole.calibration.source):
        return model
    if not part.spec.known_answers.synthetic:
        raise InputError(f"Samples from the field cannot be known answers. Correct {part.path}.")
    if part.spec.data.evaluation:
        return model
    return replace(model, evaluation=replace(model.evaluation, source=whole.evaluation.source))


def _labelled(whole: Job, part: Job, written: str, path: Path) -> Job:
    is_pose = part.spec.task == "pose"
    if part.task.truth != "class" and not is_pose:
        raise InputError(f"{path}: a step's `evaluation` needs a classifier or poses as its part.")
    offset = part.spec.data.label_offset
    spec = msgspec.structs.replace(whole.spec, data=Data(evaluation=written, label_offset=offset))
    spec = msgspec.structs.replace(spec, task=part.spec.task) if is_pose else spec
    data = read_dataset(spec, path.parent, "evaluation", whole.new_folder())
    assert data is not None
    if is_pose:
        data = replace(data, used_shape="keypoints")
        _, data = part.task.fit_to_labels(part.reference.spec.output, data, part.labels)
    truths = read_truths(data, spec, part.labels, len(part.labels) or None)
    if not truths.labelled:
        raise InputError(f"{data.path} has no boxes. A step's `evaluation` needs labelled ones.")
    job = replace(whole, evaluation=data, truths=truths, labels=part.labels)
    if is_pose:  # The part's task then says what is right.
        job = replace(job, spec=spec, reference=part.reference)
        job.metric  # noqa: B018 - It refuses another number of keypoints.
    return job

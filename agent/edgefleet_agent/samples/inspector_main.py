"""The inspector's process: fingerprints pictures, hides parts of them, and scores answers."""

import io
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
import numpy as np
from PIL import Image, ImageDraw

from edgefleet_agent.samples.inspector import (
    Contest,
    Contested,
    Hidden,
    Hide,
    Judge,
    Judged,
    Look,
    Looked,
    Question,
    TaskOf,
)
from edgefleet_agent.serving.children import run_as_child
from edgefleet_agent.serving.wire import RawFrame, Refusal, receive_with, send
from edgefleet_agent.sharing import Regions
from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.comparison.agreement import with_new_names
from edgefleet_ota.comparison.scores import rightness
from edgefleet_ota.samples import MAX_PREDICTIONS
from edgefleet_targets import likeness
from edgefleet_targets.preprocess.files import decode_frame
from edgefleet_targets.preprocess.frames import frame_from_buffer
from edgefleet_targets.preprocess.preprocessor import to_rgb
from edgefleet_targets.tasks import TASKS, Prediction, Predictions, Task, label_of
from edgefleet_targets.tasks.truths import has_place, judges_all, read_truth

NICENESS = 10
QUALITY = 92  # High, because models are scored and trained on it.
MARGIN = 0.15  # Of a box's size, that is blurred around it.
CELLS = 4  # Along the longer side of a blurred box. No face can be made from so few.
_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "TIFF": ".tif"}
_QUESTIONS: msgspec.msgpack.Decoder[Question] = msgspec.msgpack.Decoder(Question)

_Reply = tuple[msgspec.Struct, bytes]


def serve(link: socket.socket) -> None:
    os.nice(NICENESS)
    with suppress(OSError):  # So that its waking never interrupts a model.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    while True:
        question, data = receive_with(link, _QUESTIONS)
        try:
            reply = _answer(question, data)
        except InputError as error:
            reply = Refusal(InputError.code, str(error)), b""
        except Exception as error:  # noqa: BLE001 - Its text may quote the input, so it stays here.
            reply = Refusal("failed", f"Looking into it failed: {type(error).__name__}."), b""
        del data
        send(link, *reply)


def _answer(question: Question, data: memoryview) -> _Reply:
    match question:
        case Look():
            return _look(question, data)
        case Hide():
            return _hide(question, data)
        case Judge():
            with _blaming_the_truth():
                return _judge(question, data), b""
        case Contest():
            with _blaming_the_truth():
                return _contest(question), b""


@contextmanager
def _blaming_the_truth() -> Iterator[None]:
    try:
        yield
    except InputError:  # It is a ValueError, and says more.
        raise
    except (ValueError, TypeError, LookupError, AssertionError, ModelError) as error:
        raise InputError("The truth does not fit this model's answers.") from error


def _look(look: Look, data: memoryview) -> _Reply:
    if isinstance(raw := look.request, RawFrame):
        frame = frame_from_buffer(data, raw.format, raw.width, raw.height, raw.stride)
        frame, form = frame._replace(yuv=raw.yuv), "JPEG"
    else:
        frame = decode_frame(data, lambda *size: min(size) / (4 * likeness.SIDE))
        form = Image.open(io.BytesIO(data)).format or ""
    own = likeness.fingerprint(frame)
    is_duplicate = bool(likeness.duplicates(own, look.others).any())
    looked = Looked(own, is_duplicate, _SUFFIXES.get(form, f".{form.lower()}"))
    needs_file = isinstance(raw, RawFrame) and not is_duplicate
    return looked, _jpeg(Image.fromarray(to_rgb(frame))) if needs_file else b""


def _hide(hide: Hide, data: memoryview) -> _Reply:
    """The new file has none of the old one's metadata, which may hold a small copy of it."""
    image = Image.fromarray(to_rgb(decode_frame(data)))
    for regions in hide.regions:  # First, or a blur would draw in colours from outside.
        _paint_outside(image, regions)
    for box in hide.boxes:
        margin = MARGIN * np.subtract(box[2:], box[:2]) + 1
        corners = np.concatenate([box[:2] - margin, box[2:] + margin]).round()
        left, top, right, bottom = map(int, corners.clip(0, image.size * 2))
        if right > left and bottom > top:
            size = right - left, bottom - top
            cells = [max(1, round(CELLS * it / max(size))) for it in size]
            coarse = image.resize(cells, Image.Resampling.BOX, (left, top, right, bottom))
            image.paste(coarse.resize(size, Image.Resampling.BILINEAR), (left, top))
    for regions in hide.regions if hide.boxes else ():
        _paint_outside(image, regions)
    return Hidden((image.height, image.width)), _jpeg(image)


def _paint_outside(image: Image.Image, regions: Regions) -> None:
    outside = Image.new("1", image.size, 1)
    for polygon in regions:
        points = [(x * image.width - 0.5, y * image.height - 0.5) for x, y in polygon]
        ImageDraw.Draw(outside).polygon(points, 0)
    image.paste("black", mask=outside)


def _jpeg(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=QUALITY)
    return file.getvalue()


def _judge(judge: Judge, data: memoryview) -> Judged:
    task = _task(judge.task)
    truth = tuple(read_truth(task, msgspec.json.decode(data)))
    if len(truth) > MAX_PREDICTIONS:
        raise InputError(f"A truth holds at most {MAX_PREDICTIONS:,} objects.")
    if judge.answer is not None:
        answer = _predictions(judge.answer)
        for true, said in zip(truth, answer, strict=False):
            if said.values and (count := len(said.values)) != len(true.values or ()):
                raise InputError(f"The answer has {count} values, so the truth needs as many.")
        return Judged(truth, rightness(task, truth, answer))
    rightness(task, truth, truth)  # So that no truth is kept that cannot be scored.
    if (first := judge.first_class) is None:  # It found nothing, if it looks for things at all.
        return Judged(truth, rightness(task, truth, ()) if task.has_classes else None, False)
    if not task.has_classes:  # The first class is then all of a verdict, or nothing of values.
        return Judged(
            truth, None if not truth or truth[0].values else float(truth[0].index == first)
        )
    is_named = {it.label for it in truth} == {label_of(first, task.labels)}
    if task.is_one_class or not truth:
        return Judged(truth, float(is_named), task.is_one_class)
    is_enough = is_named and not (task.labels_name_the_output or has_place(truth[0]))
    return Judged(truth, 1.0 if is_enough else None, False)


def _contest(contest: Contest) -> Contested:
    old, new = map(_task, contest.tasks)
    was, now = map(_predictions, contest.answers)
    # It may have been posted while a release without names served.
    truth = [
        msgspec.structs.replace(it, label=label_of(it.index, new.labels))
        if it.label == str(it.index) and it.label not in new.labels and new.has_classes
        else it
        for it in contest.truth
    ]
    was = with_new_names(old, new, was)
    old = old if old.has_classes else new  # Or else each would measure in its own units.
    served, stricter = (
        (rightness(old, truth, was, least), rightness(new, truth, now, least))
        for least in (0, max(old.threshold, new.threshold) * (old.threshold != new.threshold))
    )
    is_whole = judges_all(new, truth, (*was, *now))
    return Contested((old.threshold, new.threshold), served, stricter, is_whole)


def _task(task: TaskOf) -> Task:
    return TASKS.find(task.name)(task.output, task.labels)


def _predictions(encoded: bytes) -> Predictions:
    return msgspec.json.decode(encoded, type=list[Prediction])


if __name__ == "__main__":
    run_as_child(serve)

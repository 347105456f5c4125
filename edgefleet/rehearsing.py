"""Runs a camera's rules over a video file, as a device would, and draws the result."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from edgefleet.pipeline import Pipeline
from edgefleet_agent.cameras.motion import Motion
from edgefleet_agent.cameras.pictures import drawn
from edgefleet_agent.cameras.pixels import as_frame
from edgefleet_agent.config import Config, load_config
from edgefleet_common.durable import AnyPath, replacing
from edgefleet_common.errors import InputError, UnavailableError
from edgefleet_common.toml import suggestion
from edgefleet_ota.settings.values import Camera, plain
from edgefleet_targets.programs import Stream
from edgefleet_targets.tasks import Tuning, combined
from edgefleet_targets.tracking.scene import Scene

_TICKS = 1000  # A second, in the video that is written.


def watch(
    release: AnyPath,
    video: AnyPath,
    config: AnyPath,
    camera: str | None = None,
    *,
    out: AnyPath | None = None,
    fps: float | None = None,
    target: str | None = None,
    allow_code: bool = False,
    progress: Callable[[float], None] = lambda seconds: None,
) -> dict[str, Any]:
    """Returns `frames`, how many the model saw (`inferred`), `events` and each rule's `counts`.

    Times are seconds into the file. It takes every frame, or with `fps` at most so many a second.
    `out` gets an annotated MP4.
    """
    settings = load_config(Path(config), {})
    name, rules, tuning = _camera(settings, config, camera)
    program = (
        pipeline := Pipeline.open(release, target, threads=settings.threads, allow_code=allow_code)
    ).program
    if not (program.main.spec.image and program.main.task.has_classes):
        raise InputError(f"{pipeline.manifest.name} does not name things in pictures.")
    misfit = rules.misfit(program.main.task.labels, has_boxes=program.main.task.has_boxes)
    if misfit and not any(it.may_rewrite for it in program.steps):
        raise InputError(misfit)
    if out and Path(out).exists() and Path(video).exists() and Path(out).samefile(video):
        raise InputError(f"{out} is the video itself. Give --out another name.")
    scene, motion, events, frames, inferred = Scene(), Motion(), list[dict[str, object]](), 0, 0
    with ExitStack() as stack:
        session = stack.enter_context(closing(program.open()))
        writer = stack.enter_context(closing(_Writer(stack, Path(out)))) if out else None
        for seconds, decoded in _frames(Path(video), fps):
            frame, at_rest = as_frame(decoded), scene.at_rest(rules, seconds)
            if motion.has_moved(frame, at_rest, fine=program.has_tiles):
                (item := program.read(frame)).tuning = tuning
                listed = plain(program.main.task.reply(session.feed(item, Stream())))
                _, found = scene.update(rules, listed, (frame.width, frame.height), seconds)
                inferred += 1
            else:
                found = scene.hold(seconds)
            events += [
                {"id": len(events) + n, **it.document(name)} for n, it in enumerate(found, 1)
            ]
            if writer:
                writer.add(drawn(frame, scene.overlay(), max(frame.width, frame.height)), seconds)
            frames += 1
            progress(seconds)
    return {"frames": frames, "inferred": inferred, "events": events, "counts": scene.describe()}


def _camera(config: Config, file: AnyPath, name: str | None) -> tuple[str, Camera, Tuning | None]:
    if not config.cameras:
        raise InputError(f"{file} has no camera. Add [cameras.NAME], as in agent.toml.")
    if (
        name := name or (min(config.cameras) if len(config.cameras) == 1 else "")
    ) not in config.cameras:
        raise InputError(
            f"Name a camera of {file} with --camera. {suggestion(name, config.cameras)}"
        )
    camera = config.cameras[name]
    return name, camera, combined(config.models.get(camera.model), camera)


def _frames(video: Path, fps: float | None) -> Iterator[tuple[float, Any]]:
    av, due, seconds, before = _av(), 0.0, 0.0, None
    try:
        with video.open("rb") as file, av.open(file) as container:
            if not container.streams.video:
                raise InputError(f"{video} holds no video.")
            rate = float(container.streams.video[0].guessed_rate or 25)
            for count, frame in enumerate(container.decode(video=0)):
                stamp = count / rate if frame.time is None else frame.time
                if before is not None:  # In joined recordings, the stamps begin again.
                    seconds += stamp - before if stamp > before else 1 / rate
                before = stamp
                if seconds >= due - 1e-6:
                    due = max(due + 1 / fps, seconds) if fps else 0
                    yield round(seconds, 6), frame
    except (OSError, av.FFmpegError) as error:
        raise InputError(f"Cannot read {video} as a video: {error.strerror}.") from error


class _Writer:
    def __init__(self, stack: ExitStack, path: Path) -> None:
        self._container = _av().open(stack.enter_context(replacing(path)), "w", "mp4")
        self._stream: Any = None
        self._last_tick = -1

    def add(self, image: Image.Image, seconds: float) -> None:
        if self._stream is None:
            self._stream = stream = self._container.add_stream(
                "h264", options={"preset": "veryfast"}
            )
            stream.width, stream.height = (side - side % 2 for side in image.size)
            stream.time_base = stream.codec_context.time_base = Fraction(1, _TICKS)
        frame = _av().VideoFrame.from_image(image)
        self._last_tick = frame.pts = max(self._last_tick + 1, round(seconds * _TICKS))
        frame.time_base = Fraction(1, _TICKS)
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        if self._stream:
            self._container.mux(self._stream.encode(None))
        self._container.close()


def _av() -> Any:
    try:
        import av
    except ImportError as error:
        raise UnavailableError(
            "PyAV is not installed. Install Edgefleet's camera extra."
        ) from error
    return av

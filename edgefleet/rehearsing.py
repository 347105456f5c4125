"""Runs a camera's rules over a file of video or sound, as a device would, and draws the result."""

from collections.abc import Callable, Iterable, Iterator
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
from edgefleet_agent.serving.wire import Listening
from edgefleet_common.durable import AnyPath, replacing
from edgefleet_common.errors import InputError, UnavailableError
from edgefleet_common.toml import suggestion
from edgefleet_ota.settings.values import Camera, plain
from edgefleet_targets.programs import Program, Stream
from edgefleet_targets.sound.decoding import Sound, as_sound, audio_frames, checked, resampled
from edgefleet_targets.sound.windows import sliding
from edgefleet_targets.tasks import Tuning, combined
from edgefleet_targets.tracking.rules import Event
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
    spec, given = program.main.spec, "sound" if rules.listens else "pictures"
    if spec.input_kind != given or not program.main.task.has_classes:
        advice = (
            f" Give {name} a rule under `sounds`, or listen = true."
            if spec.audio and not rules.listens
            else ""
        )
        raise InputError(f"{pipeline.manifest.name} does not name things in {given}.{advice}")
    misfit = rules.misfit(program.main.task.labels, has_boxes=program.main.task.has_boxes)
    if misfit and not any(it.may_rewrite for it in program.steps):
        raise InputError(misfit)
    if spec.audio:
        if out:
            raise InputError("--out writes a video. To see a sound, use `edgefleet run --draw`.")
        windows = _windows(Path(video), Listening.of(spec.audio, fps or rules.max_fps))
        return _listen(program, windows, name, rules, tuning, progress)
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
                side = max(frame.width, frame.height)
                writer.add(drawn(frame, scene.overlay(), side, spec.output), seconds)
            frames += 1
            progress(seconds)
    return {"frames": frames, "inferred": inferred, "events": events, "counts": scene.describe()}


def _listen(
    program: Program,
    windows: Iterable[tuple[float, Sound]],
    name: str,
    rules: Camera,
    tuning: Tuning | None,
    progress: Callable[[float], None],
) -> dict[str, Any]:
    scene, found, count = Scene(), list[Event](), 0
    for seconds, sound in windows:
        (item := program.read(sound)).tuning = tuning
        listed = plain(program.main.task.reply(program.answer(item)))
        found += scene.update(rules, listed, (1, 1), seconds)[1]
        count += 1
        progress(seconds)
    events = [{"id": n, **it.document(name)} for n, it in enumerate(found, 1)]
    return {"frames": count, "inferred": count, "events": events, "counts": scene.describe()}


def _windows(path: Path, listening: Listening) -> Iterator[tuple[float, Sound]]:
    """Each window, with the seconds up to its end. The file may have any length."""
    av, (rate, length, step) = _av(), listening
    try:
        with path.open("rb") as file, av.open(file, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InputError(f"{path} holds no sound.")
            pieces = resampled(map(as_sound, audio_frames(container)), rate)
            for end, samples in sliding(pieces, length, step):
                yield end / rate, checked(Sound(samples, rate))
    except (OSError, av.FFmpegError) as error:
        raise InputError(f"Cannot read {path} as sound: {error.strerror}.") from error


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
    return name, camera, combined(config.models.get(camera.model), camera.tuning)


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

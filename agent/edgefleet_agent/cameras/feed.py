"""Takes one camera's frames to its model, and the results to whoever subscribes on the device."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec

from edgefleet_agent.cameras.board_decoders import board_decoders
from edgefleet_agent.cameras.reader import CameraError, DecoderError, Reader, opening
from edgefleet_agent.cameras.watcher import Watched, Watcher
from edgefleet_agent.outputs.store import EventStore
from edgefleet_agent.serving.call import AbandonedError, Call, NotServingError, Reply, Session
from edgefleet_agent.serving.dispatcher import Dispatchers
from edgefleet_agent.serving.pool import POLL_SECONDS
from edgefleet_agent.serving.wire import Captured, Loaded, OpenCamera, RawFrame, Request
from edgefleet_agent.threads import InterruptedWorkError, StopFlag
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.messages import Installed
from edgefleet_ota.mqtt import retry_delay
from edgefleet_ota.settings.values import Camera
from edgefleet_targets.sound.spec import AudioSpec
from edgefleet_targets.tracking.scene import Overlay

log = logging.getLogger(__name__)

STEADY_SECONDS = 60  # A camera that is lost sooner is opened again less and less often.
THREADS = 3  # Each frame that the model is late with keeps one.
SNAPSHOT_SECONDS = 10
MUTE_SECONDS = 60
MUTED = "It gives only silence. Check that its microphone is on, and not muted."


@dataclass
class Setup:
    """One way of setting a camera, and how it has fared."""

    camera: Camera
    since: float = field(default_factory=time.monotonic)
    has_answered: bool = False
    failures: int = 0  # In a row. Waiting for a model to load is none.


class CameraFeed:
    def __init__(
        self,
        name: str,
        camera: Camera,
        dispatchers: Dispatchers,
        store: EventStore,
        stopping: StopFlag,
        on_frame: Callable[[Watched], None],
    ) -> None:
        self.name, self.setup = name, Setup(camera)
        self._dispatchers, self._stopping = dispatchers, stopping
        self._watcher = Watcher(name, store, on_frame)
        self._seen: Captured | None = None
        self._decoders, self._decoder_fault = board_decoders(), ""
        self._snapshots: queue.SimpleQueue[Future[bytes]] = queue.SimpleQueue()
        self.subscribers: frozenset[Callable[[bytes], None]] = frozenset()
        self.ended = threading.Event()
        self._changed = threading.Event()
        self.flowing_since: float | None = None
        self._loss: str | None = None
        self._threads = ThreadPoolExecutor(THREADS, f"camera {name}")
        self._frames = self._inferred = self._failures = 0
        self.problem: str | None = "It is starting."
        self._warning: str | None = None
        self._checked: tuple[Camera, Installed] | None = None
        self._audio: AudioSpec | None = None  # Of its model, when that was last loaded.
        self._silent_since: float | None = None

    @property
    def model(self) -> str:
        return self.setup.camera.model

    @property
    def gives(self) -> str:
        """The kind of input that its model must take."""
        return "sound" if self.setup.camera.listens else "pictures"

    def change(self, camera: Camera) -> None:
        """Takes effect at the next frame. Only another source or options open the camera again."""
        self.setup, self._failures = Setup(camera), 0
        self._changed.set()

    def end(self) -> None:
        self.ended.set()
        self._changed.set()

    def describe(self) -> dict[str, object]:
        """The camera's state, without its source, which may hold a password."""
        seen, silent = self._seen, self._silent_since
        size, is_muted = (
            seen and seen.size,
            seen and silent and seen.monotonic - silent > MUTE_SECONDS,
        )
        return {
            "model": self.model,
            "frames": self._frames,
            "inferred": self._inferred,
            "fps": self._watcher.fps(time.monotonic()),
            "width": size and size[0],
            "height": size and size[1],
            "decoder": seen and seen.decoder + self._decoder_fault,
            "problem": self.problem,
            "warning": self._warning or (MUTED if is_muted else None),
            "rules": self._watcher.scene.describe(),
        }

    def snapshot(self) -> bytes:
        """The newest frame as a JPEG."""
        if self.setup.camera.listens:
            raise InputError(f"{self.name} gives sound, and has no picture.")
        if self.flowing_since:
            self._snapshots.put(picture := Future[bytes]())
            self._changed.set()
            wait([picture], SNAPSHOT_SECONDS)
            if not picture.cancel():
                return picture.result()
        raise NotServingError(f"Camera {self.name} gives no frames. {self.problem or ''}".strip())

    def model_takes(self) -> str | None:
        """The kind of input that its model takes, if that is loaded."""
        active = self._dispatchers.get(self.model).active
        return active.worker.loaded.contract.input_kind if active else None

    def take_loss(self) -> str | None:
        """Why it was lost, if it has been since the last call."""
        loss, self._loss = self._loss, None
        return loss

    def run(self) -> None:
        """Follows the camera until it is lost or changed, and waits before the next try."""
        start = time.monotonic()
        try:
            self._follow()
        except CameraError as error:
            if isinstance(error, DecoderError) and self._decoders:
                self._decoders, self._decoder_fault = (), ", because the board's crashed or hung"
            self.flowing_since = None
            self.problem = self._loss = str(error)
            self._failures = 1 if time.monotonic() - start > STEADY_SECONDS else self._failures + 1
            self._pause(retry_delay(self._failures, 0.25, 15))

    def _follow(self) -> None:
        """Reads and answers frames, as one session."""
        opened, self.flowing_since = self._opening(), None

        def check() -> None:
            self._stopping.check()
            if self.ended.is_set() or self._opening() != opened:
                raise InterruptedWorkError("The camera's settings have changed.")

        self._watcher.note_gap()
        with closing(Session()) as session, closing(Reader(opened, check)) as reader:
            while True:
                self._changed.clear()
                setup, start = self.setup, time.monotonic()
                # Sound comes at its own pace.
                fps = None if opened.listening else setup.camera.max_fps
                period = 1 / fps if fps else 0
                check()
                try:
                    self._take_frame(setup, session, reader, period)
                except CameraError:
                    setup.failures += 1
                    raise
                if self._snapshots.empty():
                    self._pause(start + period - time.monotonic())

    def _opening(self) -> OpenCamera:
        """A model that hears other windows opens the source again."""
        dispatcher = self._dispatchers.all.get(self.model)
        if dispatcher and (active := dispatcher.active):
            self._audio = active.worker.loaded.contract.audio
        return opening(self.setup.camera, self._decoders, self._audio)

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self._changed.wait(min(left, 0.5)):
            self._stopping.check()

    def _take_frame(self, setup: Setup, session: Session, reader: Reader, period: float) -> None:
        camera, watcher = setup.camera, self._watcher
        dispatcher = self._dispatchers.all.get(camera.model)
        active = dispatcher.active if dispatcher else None
        serving = active.installed if active else None
        if active and self._checked != (camera, active.installed):
            self._checked = camera, active.installed
            self._warn_of_misfit(camera, active.worker.loaded)
        fine = bool(active and active.worker.loaded.has_tiles)
        seen, data = reader.next_frame(period, watcher.at_rest(camera, serving), fine=fine)
        self._seen, self.flowing_since = seen, self.flowing_since or time.monotonic()
        if seen.size:
            self._give_snapshots(reader)
        about: dict[str, object] = {"camera": self.name, "frame": self._frames + 1}
        about["time"] = round(seen.time, 3)
        about |= zip(("width", "height"), seen.size or (), strict=False)
        if not seen.has_moved:
            reply, about["repeated"] = watcher.repeat(camera, seen, reader.picture), True
        elif answered := self._answer(setup, session, about, seen.frame, data):
            reply, looks = (
                watcher.watch(camera, seen, answered, reader.picture),
                answered.answer.looks,
            )
            is_silent = not seen.size and looks and not looks[0]
            self._silent_since = (self._silent_since or seen.monotonic) if is_silent else None
        else:
            watcher.note_gap()
            return
        self._frames += 1
        self._publish(camera.model, about, reply)

    def _warn_of_misfit(self, camera: Camera, loaded: Loaded) -> None:
        misfit = camera.misfit(loaded.contract.labels, has_boxes=loaded.has_boxes)
        self._warning = None if loaded.may_rewrite else misfit
        if self._warning:
            log.warning("Camera %s misses what it should count. %s", self.name, self._warning)

    def _give_snapshots(self, reader: Reader) -> None:
        with suppress(queue.Empty):
            while picture := self._snapshots.get_nowait():
                jpeg = None if picture.cancelled() else reader.picture(Overlay())
                if jpeg and picture.set_running_or_notify_cancel():
                    picture.set_result(jpeg)

    def _answer(
        self,
        setup: Setup,
        session: Session,
        about: dict[str, object],
        frame: Request,
        data: memoryview,
    ) -> Reply | None:
        model = setup.camera.model
        publish = partial(self._publish, model, about | {"partial": True})
        call = Call(self.name, session, publish, tuning=setup.camera.tuning)
        try:
            reply = self._ask(model, call, frame, data)
        except EdgefleetError as error:
            self.problem = str(error)
            if not isinstance(error, AbandonedError):
                setup.failures += not isinstance(error, NotServingError)
                self._pause(1)
            return None
        if self.problem:
            given = (
                f"{frame.width}x{frame.height} frames" if isinstance(frame, RawFrame) else "sound"
            )
            log.info("Camera %s gives %s.", self.name, given)
        self._inferred, self.problem = self._inferred + 1, None
        setup.has_answered, setup.failures = True, 0
        return reply

    def _ask(self, model: str, call: Call, frame: Request, data: memoryview) -> Reply:
        """Asks on another thread, so that a frame on which the model hangs delays no other."""
        dispatcher = self._dispatchers.serving(model)
        with dispatcher.counting(call):
            job = self._threads.submit(dispatcher.answer, call, frame, data)
            while not wait([job], POLL_SECONDS).done:
                call.is_gone = self._stopping.is_set()
                heard = call.streamed or call.taken
                if heard and time.monotonic() - heard > dispatcher.late_seconds:
                    call.is_gone = True
                    raise AbandonedError("Its model is late with a frame.")
            return job.result()

    def _publish(self, model: str, about: dict[str, object], reply: Reply) -> None:
        if subscribers := self.subscribers:
            result = msgspec.json.encode(about | reply.document(model))
            for deliver in subscribers:
                deliver(result)

"""Takes one camera's frames to its model, and the results to whoever subscribes on the device."""

import logging
import select
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial

import msgspec

from edgefleet_agent.outputs.store import EventStore
from edgefleet_agent.serving import children, wire
from edgefleet_agent.serving.call import AbandonedError, Call, NotServingError, Reply, Session
from edgefleet_agent.serving.dispatcher import Dispatchers
from edgefleet_agent.serving.pool import POLL_SECONDS
from edgefleet_agent.serving.wire import Captured, NextFrame, RawFrame, Refusal
from edgefleet_agent.threads import InterruptedWorkError, StopFlag
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.mqtt import retry_delay
from edgefleet_ota.settings.values import Camera
from edgefleet_targets.tasks import Task
from edgefleet_targets.tracking.scene import Scene

log = logging.getLogger(__name__)

SILENCE_SECONDS = 30  # A camera that sends nothing for this long is opened again.
STEADY_SECONDS = 60  # A camera that is lost sooner is opened again less and less often.
THREADS = 3  # Each frame that the model is late with keeps one.


class CameraError(EdgefleetError):
    code = "camera_lost"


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
    ) -> None:
        self.name, self.setup = name, Setup(camera)
        self._dispatchers, self._stopping = dispatchers, stopping
        self._store, self._scene = store, Scene()
        self.subscribers: frozenset[Callable[[bytes], None]] = frozenset()
        self.ended = threading.Event()
        self._changed = threading.Event()
        self.flowing_since: float | None = None
        self._loss: str | None = None
        self._threads = ThreadPoolExecutor(THREADS, f"camera {name}")
        self._frames = self._failures = 0
        self.problem: str | None = "It is starting."

    @property
    def model(self) -> str:
        return self.setup.camera.model

    def change(self, camera: Camera) -> None:
        """Takes effect at the next frame. Only another source or options open the camera again."""
        self.setup, self._failures = Setup(camera), 0
        self._changed.set()

    def end(self) -> None:
        self.ended.set()
        self._changed.set()

    def describe(self) -> dict[str, object]:
        """The camera's state, without its source, which may hold a password."""
        return {
            "model": self.model,
            "frames": self._frames,
            "problem": self.problem,
            "rules": self._scene.describe(),
        }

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
            self.flowing_since = None
            self.problem = self._loss = str(error)
            self._failures = 1 if time.monotonic() - start > STEADY_SECONDS else self._failures + 1
            self._pause(retry_delay(self._failures, 0.25, 15))

    def _follow(self) -> None:
        """Reads and answers frames, as one session."""
        session, opened = Session(), _request(self.setup.camera)
        self.flowing_since = None
        link, theirs = wire.pair()
        with theirs:
            process = children.spawn("edgefleet_agent.cameras.reader_main", theirs)
        try:
            link.settimeout(SILENCE_SECONDS)
            while True:
                self._changed.clear()
                setup, start = self.setup, time.monotonic()
                try:
                    frame = self._next_frame(link, opened)
                except CameraError:
                    setup.failures += 1
                    raise
                self._answer(setup, session, *frame)
                if fps := setup.camera.max_fps:
                    self._pause(start + 1 / fps - time.monotonic())
        finally:
            session.close()
            process.kill()
            process.communicate()
            link.close()

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self._changed.wait(min(left, 0.5)):
            self._stopping.check()

    def _next_frame(self, link: socket.socket, opened: NextFrame) -> tuple[Captured, memoryview]:
        def check() -> None:
            self._stopping.check()
            if self.ended.is_set() or _request(self.setup.camera) != opened:
                raise InterruptedWorkError("The camera's settings have changed.")

        deadline = time.monotonic() + SILENCE_SECONDS
        try:
            check()
            wire.send(link, opened)
            while not select.select([link], [], [], 0.5)[0]:
                check()
                if time.monotonic() > deadline:
                    raise CameraError(f"It sent nothing for {SILENCE_SECONDS} s.")
            message, data = wire.receive(link)
        except (OSError, EOFError) as error:
            raise CameraError("Its decoder crashed.") from error
        if isinstance(message, Refusal):
            raise CameraError(message.message)
        assert isinstance(message, Captured)
        return message, data

    def _answer(self, setup: Setup, session: Session, seen: Captured, data: memoryview) -> None:
        frame = seen.frame
        self.flowing_since = self.flowing_since or time.monotonic()
        size, model = {"width": frame.width, "height": frame.height}, setup.camera.model
        about = {
            "camera": self.name,
            "frame": self._frames + 1,
            "time": round(seen.time, 3),
            **size,
        }
        publish = partial(self._publish, model, about | {"partial": True})
        try:
            reply = self._ask(
                model, Call(self.name, session, publish, tuning=setup.camera), frame, data
            )
        except AbandonedError as error:
            self.problem = str(error)
            return
        except EdgefleetError as error:
            self.problem = str(error)
            setup.failures += not isinstance(error, NotServingError)
            self._pause(1)
            return
        if self.problem:
            log.info("Camera %s gives %dx%d frames.", self.name, frame.width, frame.height)
        self._frames, self.problem = self._frames + 1, None
        setup.has_answered, setup.failures = True, 0
        self._publish(model, about, self._watch(setup.camera, seen, reply))

    def _watch(self, camera: Camera, seen: Captured, reply: Reply) -> Reply:
        """Runs the rules and stores their events. The reply gains tracks."""
        has_rules = camera.lines or camera.zones or camera.states
        if reply.answer.key != Task.reply_key or not (has_rules or self.subscribers):
            return reply
        listed, size = msgspec.json.decode(reply.body), (seen.frame.width, seen.frame.height)
        kept, events = self._scene.update(camera, listed, size, seen.monotonic)
        if events:
            late = seen.time - seen.monotonic
            self._store.add(it.document(self.name, late) for it in events)
        return reply._replace(body=memoryview(msgspec.json.encode(kept)))

    def _ask(self, model: str, call: Call, frame: RawFrame, data: memoryview) -> Reply:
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


def _request(camera: Camera) -> NextFrame:
    return NextFrame(camera.source, {key: str(value) for key, value in camera.options.items()})

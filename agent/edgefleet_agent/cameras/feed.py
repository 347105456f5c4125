"""Takes one camera's frames to its model, and the results to whoever subscribes on the device."""

import logging
import select
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import msgspec

from edgefleet_agent.config import Camera
from edgefleet_agent.serving import children, wire
from edgefleet_agent.serving.call import AbandonedError, Call, Reply, Session
from edgefleet_agent.serving.dispatcher import Dispatchers
from edgefleet_agent.serving.pool import POLL_SECONDS
from edgefleet_agent.serving.wire import NextFrame, RawFrame, Refusal
from edgefleet_agent.threads import StopFlag
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.mqtt import retry_delay

log = logging.getLogger(__name__)

SILENCE_SECONDS = 30  # A camera that sends nothing for this long is opened again.
STEADY_SECONDS = 60  # A camera that is lost sooner is opened again less and less often.
THREADS = 3  # Each frame that the model is late with keeps one.


class CameraError(EdgefleetError):
    code = "camera_lost"


class CameraFeed:
    def __init__(
        self, name: str, camera: Camera, dispatchers: Dispatchers, stopping: StopFlag
    ) -> None:
        self.name, self._camera = name, camera
        self._dispatchers, self._stopping = dispatchers, stopping
        self.subscribers: frozenset[Callable[[bytes], None]] = frozenset()
        self.model = camera.model
        self.flowing_since: float | None = None
        self._loss: str | None = None
        self._threads = ThreadPoolExecutor(THREADS, f"camera {name}")
        self._frames = self._failures = 0
        self._problem: str | None = "It is starting."

    def describe(self) -> dict[str, object]:
        """The camera's state, without its source, which may hold a password."""
        return {"model": self._camera.model, "frames": self._frames, "problem": self._problem}

    def model_takes(self) -> str | None:
        """The kind of input that its model takes, if that is loaded."""
        active = self._dispatchers.get(self.model).active
        return active.worker.loaded.contract.input_kind if active else None

    def take_loss(self) -> str | None:
        """Why it was lost, if it has been since the last call."""
        loss, self._loss = self._loss, None
        return loss

    def run(self) -> None:
        while True:
            start = time.monotonic()
            try:
                self._follow()
            except CameraError as error:
                self.flowing_since = None
                self._problem = self._loss = str(error)
            self._failures = 1 if time.monotonic() - start > STEADY_SECONDS else self._failures + 1
            self._stopping.wait(retry_delay(self._failures, 0.25, 15))
            self._stopping.check()

    def _follow(self) -> None:
        """Reads and answers frames, as one session, until the camera is lost."""
        session = Session()
        link, theirs = wire.pair()
        with theirs:
            process = children.spawn("edgefleet_agent.cameras.reader_main", theirs)
        interval = 1 / self._camera.max_fps if self._camera.max_fps else 0
        try:
            link.settimeout(SILENCE_SECONDS)
            while True:
                due = time.monotonic() + interval
                self._answer(session, *self._next_frame(link))
                self._stopping.wait(max(0, due - time.monotonic()))
        except (OSError, EOFError) as error:
            raise CameraError("Its decoder crashed.") from error
        finally:
            session.close()
            process.kill()
            process.communicate()
            link.close()

    def _next_frame(self, link: socket.socket) -> tuple[RawFrame, memoryview]:
        options = {key: str(value) for key, value in self._camera.options.items()}
        wire.send(link, NextFrame(self._camera.source, options))
        deadline = time.monotonic() + SILENCE_SECONDS
        self._stopping.check()
        while not select.select([link], [], [], 0.5)[0]:
            self._stopping.check()
            if time.monotonic() > deadline:
                raise CameraError(f"It sent nothing for {SILENCE_SECONDS} s.")
        message, data = wire.receive(link)
        if isinstance(message, Refusal):
            raise CameraError(message.message)
        assert isinstance(message, RawFrame)
        return message, data

    def _answer(self, session: Session, frame: RawFrame, data: memoryview) -> None:
        self.flowing_since = self.flowing_since or time.monotonic()
        size = {"width": frame.width, "height": frame.height}
        about = {"camera": self.name, "frame": self._frames + 1, **size}
        call = Call(self.name, session, partial(self._publish, about | {"partial": True}))
        try:
            reply = self._ask(call, frame, data)
        except AbandonedError as error:
            self._problem = str(error)
            return
        except EdgefleetError as error:
            self._problem = str(error)
            self._stopping.wait(1)
            return
        if self._problem:
            log.info("Camera %s gives %dx%d frames.", self.name, frame.width, frame.height)
        self._frames, self._problem = self._frames + 1, None
        self._publish(about, reply)

    def _ask(self, call: Call, frame: RawFrame, data: memoryview) -> Reply:
        """Asks on another thread, so that a frame on which the model hangs delays no other."""
        dispatcher = self._dispatchers.serving(self.model)
        with dispatcher.counting(call):
            job = self._threads.submit(dispatcher.answer, call, frame, data)
            while not wait([job], POLL_SECONDS).done:
                call.is_gone = self._stopping.is_set()
                heard = call.streamed or call.taken
                if heard and time.monotonic() - heard > dispatcher.late_seconds:
                    call.is_gone = True
                    raise AbandonedError("Its model is late with a frame.")
            return job.result()

    def _publish(self, about: dict[str, object], reply: Reply) -> None:
        if subscribers := self.subscribers:
            result = msgspec.json.encode(about | reply.document(self.model))
            for deliver in subscribers:
                deliver(result)
